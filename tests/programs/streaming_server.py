"""An OpenAI-compatible server that downloads each token from the fake driver.

Usage: streaming_server.py PORT [BEHAVIOR]. After the first fault, `lose-tokens` omits a token from
each response, `error` streams an error object, and `exit` ends the process. From the start,
`unprotected` allocates managed memory, `reject` answers completions with HTTP 400, and `api-key`
requires the key "secret".
"""

import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.programs.script import Cuda

MODEL = "fake-model"
UNSAFE_TEXT = "[bold]red[/] \x1b[2J"

port, behavior = int(sys.argv[1]), "".join(sys.argv[2:])
cuda = Cuda().start()
token_address = cuda.new("cuMemAlloc", 4)
gpu_lock = threading.Lock()


def has_faulted():
    """With CONCORDIA_STANDBY off, only a recovery maps a second copy of the driver."""
    return "libcuda-standby" in Path("/proc/self/maps").read_text()


def generate_token(index):
    time.sleep(0.005)
    with gpu_lock:
        cuda.cuCtxSetCurrent(cuda.context)
        cuda.cuMemsetD32(token_address, index, 1)
        token = int.from_bytes(cuda.read(token_address, 4), "little")
    assert token == index
    return token


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def start_response(self, status, body=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def send_event(self, **fields):
        self.wfile.write(f"data: {json.dumps(fields)}\n\n".encode())

    def do_GET(self):
        if behavior == "api-key" and self.headers["Authorization"] != "Bearer secret":
            self.start_response(401)
        else:
            self.start_response(200, json.dumps({"data": [{"id": MODEL}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if behavior == "reject" or body["model"] != MODEL:
            self.start_response(400, f"prompt too long {UNSAFE_TEXT}")
            return
        self.start_response(200)
        failure = behavior if behavior and has_faulted() else None
        if failure == "exit":
            print(f"fatal {UNSAFE_TEXT}", file=sys.stderr, flush=True)
            os._exit(3)
        for index in range(failure == "lose-tokens", body["max_tokens"]):
            self.send_event(choices=[{"text": "", "token_ids": [generate_token(index)]}])
        if failure == "error":
            self.send_event(error={"message": "EngineDeadError"})
        self.send_event(choices=[], usage={"completion_tokens": body["max_tokens"]})
        self.wfile.write(b"data: [DONE]\n\n")


if behavior == "unprotected":
    cuda.new("cuMemAllocManaged", 4096, 1)
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
