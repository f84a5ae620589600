"""Whole programs under `concordia-run --hooks`."""

import os
import time

import numpy as np
import pytest

from concordia import control
from tools.benchmark.workloads import decoding, hooks
from tools.benchmark.workloads.faults import WORD_COUNT, TransientFault
from tools.benchmark.workloads.gpu import Gpu
from tools.harness import create_python_command


def hang_twice():
    """Fills every SM. The second hang needs the hooks of a new driver instance."""
    fault, gpu = TransientFault(), Gpu()
    (client,) = control.discover(os.getppid())
    for _ in range(2):
        launch, words = fault.kernels.launch, gpu.allocate(8 * WORD_COUNT)
        launch("hang_once", 0, words)  # a first launch takes longer than the fault's window
        launch("add_indices", words, WORD_COUNT, blocks=64)
        client.operate(os.getpid(), "checkpoint")
        launch("hang_once", fault.get_deadline(), words, blocks=8 * gpu.sm_count)
        actual = gpu.read_results(words, WORD_COUNT, np.uint64)
        assert (actual == np.arange(WORD_COUNT, dtype=np.uint64)).all()
        time.sleep(1)  # building the next standby could outlast the window


def test_hooks_end_hangs_that_fill_the_gpu(harness):
    program = harness.start_function("hangs", hang_twice, ["--hooks=all", "--hang-timeout=500ms"])
    program.finish()
    errors = [event["error"] for event in program.read_events("fault")]
    assert errors == ["CUDA_ERROR_LAUNCH_FAILED"] * 2  # a hook's trap, and not an abort kernel


def test_a_pause_stops_every_block_and_keeps_results(harness):
    harness.call(hooks.measure_pauses, ["--hooks=all"])


@pytest.mark.requires("torch", "triton")
def test_hooks_keep_tritons_results(harness):
    command = create_python_command("tests.gpu.programs.triton_kernels")
    programs = [harness.start(level, command, [f"--hooks={level}"]) for level in hooks.LEVELS]
    assert len({program.read_line() for program in programs}) == 1
    for program in programs:
        program.finish()
    for program in programs[1:]:
        hooks.require_hooks(program)


@pytest.mark.requires("torch", "transformers")
def test_hooks_keep_logits_with_graphs_and_across_a_fault(harness):
    decoders = hooks.Decoders(harness)
    decoders.compare_first_tokens()
    decoders.compare_graphs()
    protected = decoders.warm["all"]
    protected.operate("checkpoint")
    protected.inject_fault()
    job = decoding.create_job(hooks.ROUND_COUNT, hooks.STEP_COUNT, "graph")
    assert decoders.baseline.request(job)["digest"] == protected.request(job)["digest"]
    decoding.require_recoveries(protected, 1)
