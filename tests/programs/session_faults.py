"""Runs the session fuzzer on a GPU, with faults before random driver calls. Prints their count.

Usage: session_faults.py SEED
"""

import os
import random
import sys
import tempfile
import time

from concordia import control
from jit_handlers.device import Device, cu
from tests.programs.console import cuda, fault
from tools.fuzz.session import run_random_program

FAULT_RATES = {
    "cuLaunchKernelEx": 0.04,
    "cuMemcpyDtoHAsync": 0.015,
    "cuEventSynchronize": 0.04,
    "cuMemsetD8Async": 0.015,
    "cuMemcpyHtoD": 0.015,  # the program's own writes, between checkpoints
    "cuLinkAddData": 0.2,
    "cuLinkComplete": 0.2,
}

seed, fault_count = int(sys.argv[1]), 0
generator, device = random.Random(seed), Device()
cuda.start()


def wait_until_protected():
    (client,) = control.discover(os.getppid())
    while client.get_status()[0].state == "gap":
        time.sleep(0.005)


def add_faults(function, rate):
    def call(*arguments):
        global fault_count
        if generator.random() < rate:
            fault_count += 1
            wait_until_protected()
            fault(generator.choice(sorted(device._allocations)), 128)
        return function(*arguments)

    return call


for name, rate in FAULT_RATES.items():
    setattr(cu, name, add_faults(getattr(cu, name), rate))
with tempfile.TemporaryDirectory() as directory:
    run_random_program(directory, [device, device], seed)
cuda.cuCtxSynchronize()
print(fault_count)
