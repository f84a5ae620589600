"""Each kind of fault in small programs, what recoveries leak, the scan, and suspension."""

import os
import time

import numpy as np

from concordia import control
from jit_handlers.device import check, cu
from tools.benchmark.workloads import faults, suspension
from tools.benchmark.workloads.faults import WORD_COUNT
from tools.benchmark.workloads.scan import measure_scan

KINDS = ["misaligned", "trap", "hang", "hang with a full queue", "lost memory"]
RECOVERY_TIMEOUT = 4  # seconds; a hang that is not detected ends by itself after 6


def take_each_kind_of_fault():
    """Keeps a running sum on the GPU. Yields each kind that was not recovered from correctly."""
    fault = faults.TransientFault()
    kernels, device = fault.kernels, fault.kernels.device
    (client,) = control.discover(os.getppid())
    words, actual = device.allocate(8 * WORD_COUNT), np.empty(WORD_COUNT, np.uint64)
    device.clear(words, actual.nbytes)
    for kind in KINDS[:-1]:  # a first launch takes longer than the fault's window
        kernels.launch(kind.split()[0] + "_once", 0, words, stream=device.stream)
    for count, kind in enumerate(KINDS, start=1):
        client.operate(os.getpid(), "checkpoint")
        start_time = time.monotonic()
        kernels.launch("add_indices", words, WORD_COUNT, blocks=64, stream=device.stream)
        if kind == "lost memory":
            client.operate(os.getpid(), "inject-memory-loss")
        else:
            check(cu.cuCtxSynchronize())
            name = kind.split()[0] + "_once"
            kernels.launch(name, fault.get_deadline(), words, stream=device.stream)
        for _ in range(3000 * ("queue" in kind)):
            kernels.launch("add_indices", words, 0, stream=device.stream)
        device.download(actual, words)
        device.synchronize()
        is_equal = (actual == count * np.arange(WORD_COUNT, dtype=np.uint64)).all()
        seconds = time.monotonic() - start_time
        time.sleep(0.1)
        (status,) = (each for each in client.get_status() if each.pid == os.getpid())
        if not (is_equal and seconds < RECOVERY_TIMEOUT and status.recoveries == count):
            yield f"{kind}: equal {is_equal}, {seconds:.1f} s, {status.recoveries} recoveries"


def test_each_kind_of_fault_is_recovered_from(harness):
    # A hang's timeout counts from the next checkpoint that is due.
    assert harness.call(take_each_kind_of_fault, ["--hang-timeout=1s", "--interval=100ms"]) == []


def test_a_kernel_that_always_faults_gets_its_error_and_is_named(harness):
    program = harness.start_function("program", faults.run_faulting_kernel, [])
    program.finish()
    assert "always_faults" in program.read_log()


def test_recoveries_leak_no_memory_thread_or_descriptor(harness):
    growth = harness.call(faults.measure_leaks, faults.LEAK_OPTIONS)
    assert max(growth.values()) < 0.25, growth


def test_the_scan_finds_every_page_with_the_hosts_fingerprint(harness):
    harness.call(measure_scan)


def test_suspend_frees_memory_and_resume_restores_it(harness):
    _, digest = suspension.measure_suspension(harness, 16)
    assert harness.start("plain", suspension.COMMAND).request(16) == digest
