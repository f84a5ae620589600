"""Outlives its first GPU process, which is `killed`, `refused`, `replaced` or `retried`."""

import os
import signal
import sys
import time

from concordia.adapters.concordia_retry.supervisor import report_event
from tests.programs.console import buffer, contents, cuda

behavior, attempt = sys.argv[1], os.environ["CONCORDIA_ATTEMPT"].partition(":")[2]
print(attempt, flush=True)
if attempt == "1":
    if (engine_pid := os.fork()) == 0:
        cuda.start()
        contents(buffer(1), 1)
        if behavior == "refused":
            cuda.launch("always_fault")
            cuda.status("cuCtxSynchronize")
            time.sleep(50)
        os.kill(os.getpid(), signal.SIGKILL)
    if behavior == "replaced":
        os.waitpid(engine_pid, 0)
        fields = {"exit_code": -9, "request_count": 0, "request_ids": []}
        report_event("server_engine_died", pids=[engine_pid], **fields)
    if behavior == "retried":
        os.waitpid(engine_pid, 0)
        if os.fork() == 0:
            cuda.start()
            contents(buffer(1), 1)
            sys.exit()
        os.wait()
    time.sleep(4 if behavior in ("replaced", "retried") else 50)
    print("done")
