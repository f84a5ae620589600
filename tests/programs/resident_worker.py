"""Submits 5,000 increments to a resident worker from two threads, and prints the counter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from concordia import OperatorRefused, Worker
from jit_handlers.device import Device, DriverError, check, cu
from tools.benchmark.workloads.operators import COUNTER_SOURCE
from tools.fuzz.session import Buffer


def submit_tasks(worker):
    return [worker.submit("tally", counter.address) for _ in range(2500)]


device = Device(guest=True)
with device.use_context():
    counter = Buffer(device, (1,), width=8)
    counter.write(0, np.zeros(1, np.uint64))
with Worker() as worker, ThreadPoolExecutor() as threads:
    with pytest.raises(ValueError, match="no operator named 'tally'"):
        worker.submit("tally")
    worker.install("tally", COUNTER_SOURCE % 1)
    producers = [threads.submit(submit_tasks, worker) for _ in range(2)]
    worker.install("tally", COUNTER_SOURCE % 1)
    with pytest.raises(OperatorRefused):
        worker.install("tally", "nonsense")
    tickets = sorted(producers[0].result() + producers[1].result())
    assert tickets == list(range(1, 5001))
    with pytest.raises(ValueError, match="no task has ticket"):
        worker.wait(5001)
    with pytest.raises(ValueError, match="below 2"):
        worker.submit("tally", -1)
worker.wait(5000)
with pytest.raises(ValueError, match="closed"):
    worker.submit("tally")
assert int(check(cu.cuCtxGetCurrent())) == 0
with device.use_context():
    print(counter.read().view(np.uint64)[0])
with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"), Worker() as worker:
    worker.install("tally", COUNTER_SOURCE % 1)
    worker.wait(worker.submit("tally", 8))
