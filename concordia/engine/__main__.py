"""The engine's process: it serves the supervisor's requests, one at a time. See client.py."""

import os
import select
import socket
import sys
import threading
from typing import assert_never

from concordia.engine import messages
from concordia.engine.engine import Engine
from concordia.engine.messages import InvalidRequestError, Reply, Request
from concordia.log import LogError, LogFull
from interpose.protocol import Descriptor, SharedPage, receive_packet
from jit_handlers.compiler import OperatorRefused
from jit_handlers.device import DriverError

_MAX_REQUEST_BYTES = 160 << 10  # the coverage of 1 TiB is 128 KiB of hexadecimal digits


def _exit_on_disconnect(supervisor: socket.socket) -> None:
    """The main thread may be waiting for a barrier that will never arrive."""
    disconnect_poller = select.poll()
    disconnect_poller.register(supervisor, select.POLLRDHUP)
    disconnect_poller.poll()
    os._exit(0)


def _require_fd(descriptor: Descriptor | None) -> int:
    if descriptor is None:
        raise RuntimeError("the request arrived without its file descriptor")
    return descriptor.fd


def _handle_request(engine: Engine, request: Request, descriptor: Descriptor | None) -> Reply:
    reply = Reply()
    match request:
        case messages.Attach(first_page, size):
            engine.attach(first_page, size, _require_fd(descriptor))
        case messages.Detach(first_page):
            engine.detach(first_page)
        case messages.Prepare(barrier_id, hold, log_limit):
            engine.set_log_limit(log_limit)
            reply.prepare_result = engine.prepare(barrier_id, hold)
        case messages.Precopy(log_limit):
            engine.set_log_limit(log_limit)
            reply.prepare_result = engine.precopy_pages()
        case messages.Commit(barrier_id):
            engine.commit(barrier_id)
        case messages.SetCoverage(hex_mask):
            engine.set_coverage(None if hex_mask is None else int(hex_mask, 16))
        case messages.CompileKVHandler(macros):
            try:
                os.write(_require_fd(descriptor), engine.compile_kv_handler(macros))
            except OperatorRefused as error:
                reply.compile_error = str(error)
        case messages.ExportPageTable():
            engine.export_page_table(_require_fd(descriptor))
        case messages.Restore():
            reply.restored_bytes = engine.restore()
        case messages.ClearLog():
            engine.clear_log()
        case messages.Ping():
            pass
        case _:
            assert_never(request)
    reply.checkpoint = engine.checkpoint
    return reply


def _serve(supervisor: socket.socket, log_fd: int, page_fd: int, budget: int) -> None:
    shared_page = SharedPage(Descriptor(page_fd))
    engine = Engine(log_fd, budget, shared_page)
    request_poller = select.poll()
    request_poller.register(supervisor, select.POLLIN)
    while True:
        engine.compact_log(lambda: bool(request_poller.poll(0)))
        data, descriptor = receive_packet(supervisor, _MAX_REQUEST_BYTES)
        if not data:
            return
        request = messages.decode_request(data)
        try:
            reply = _handle_request(engine, request, descriptor)
        except LogFull:
            if isinstance(request, messages.Prepare):
                shared_page.abandon_barrier(request.barrier_id)
            engine.clear_log()
            reply = Reply(is_log_full=True)
        del descriptor  # closes it now, and not at the next request
        supervisor.send(reply.encode())


def main() -> None:
    socket_fd, log_fd, page_fd, budget = map(int, sys.argv[1:])
    supervisor = socket.socket(fileno=socket_fd)
    threading.Thread(target=_exit_on_disconnect, args=(supervisor,), daemon=True).start()
    try:
        _serve(supervisor, log_fd, page_fd, budget)
    except ConnectionError:
        pass
    except (DriverError, InvalidRequestError, LogError, RuntimeError) as error:
        reason = f"the log is full: {error}" if isinstance(error, LogFull) else str(error)
        is_permanent = isinstance(error, InvalidRequestError | LogError)
        supervisor.send(Reply(error=reason[:1000], is_permanent=is_permanent).encode())
    os._exit(0)  # destroying the context is slower than the driver's clean-up at exit


if __name__ == "__main__":
    main()
