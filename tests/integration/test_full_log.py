"""A log that exceeds CONCORDIA_LOG_BUDGET."""

import json
import os
import random
import subprocess
import sys

import pytest

from concordia.errors import RequestRejectedError
from concordia.log.store import MAX_SEGMENT
from tests.conftest import ROOT, wait_until
from tests.fakes import fake_driver
from tests.support.budgets import (
    LONG_INTERVAL,
    MIB,
    SEEDS,
    SETUP,
)
from tests.support.console_sources import ILLEGAL_ADDRESS


def wait_for_full_log(program):
    wait_until(lambda: "the log is full" in (program.status.reason or ""))
    assert program.status.state == "gap"


@pytest.mark.parametrize("budget_mib", [24, 200])  # the second overflows the staging buffer
def test_protection_returns_once_memory_fits_in_the_log(program_pair, budget_mib):
    pair = program_pair(CONCORDIA_LOG_BUDGET=f"{budget_mib}MiB")
    protected, size = pair.protected, (budget_mib + 16) * MIB
    pair.assert_same_result(SETUP)
    protected.checkpoint()
    for count in 1, 2:
        pair.assert_same_result(f"large = buffer({size // 4}); contents(a, 1000)")
        with pytest.raises(RequestRejectedError, match="the log is full"):
            protected.operate("suspend")
        wait_for_full_log(protected)
        assert protected.status.checkpoint_age is None
        pair.assert_same_result("cuda.launch('mix', a, large, 1000, 1); cuda.cuMemFree(large)")
        protected.wait_until_protected()
        pair.assert_same_result("fault(a, 4000); contents(a, 1000)")
        pair.assert_recovered(count)
    (warning,) = protected.events("low_budget")
    assert warning["budget_bytes"] == budget_mib * MIB < warning["memory_bytes"]
    assert protected.status.state_seconds["gap"]["the log is full"] > 0
    assert not protected.events("engine_restarted")


def test_a_fault_while_the_log_is_full_is_refused(start_program):
    program = start_program(CONCORDIA_LOG_BUDGET="24MiB")
    program.execute(f"{SETUP}; buffer(10 << 20)")
    wait_for_full_log(program)
    assert program("fault(a, 4000); contents(a, 1000)") == ILLEGAL_ADDRESS
    assert "raise CONCORDIA_LOG_BUDGET" in program.wait_for("refused")["reason"]


@pytest.mark.parametrize("size_mib", [16, 160])
def test_memory_that_fits_only_once_replaces_the_last_checkpoint(program_pair, size_mib):
    pair = program_pair(**LONG_INTERVAL, CONCORDIA_LOG_BUDGET=f"{size_mib * 3 // 2}MiB")
    words = size_mib * MIB // 4
    pair.assert_same_result(f"{SETUP}; large = buffer({words})")
    for count in 1, 2:
        pair.protected.checkpoint()
        pair.assert_same_result(f"cuda.launch('mix', large, large, {words}, 1)")
        pair.protected.checkpoint()
        assert len(pair.protected.events("gap")) == count
        pair.assert_same_result(f"fault(large, {4 * words}); contents(large, {words})")
        pair.assert_recovered(count)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_log_that_keeps_filling_never_gives_a_wrong_result(start_program, seed):
    baseline = start_program(protected=False)
    protected = start_program(CONCORDIA_LOG_BUDGET="24MiB", FAKE_SEED=str(seed))
    baseline.execute("fault = lambda *_: None")
    for program in baseline, protected:
        program.execute("cuda.start(); large = buffer(4 << 20)")
    protected.checkpoint()
    generator = random.Random(seed)
    for step in range(40):
        words = generator.choice([1 << 10, 1 << 20, 4 << 20])
        fault = "fault(large, 16 << 20)" if step > 10 and generator.random() < 0.3 else "None"
        work = f"cuda.launch('mix', large, large, {words}, 1); {fault}; contents(large, 4 << 20)"
        if (result := protected(work)) == ILLEGAL_ADDRESS:
            assert "log" in protected.wait_for("refused")["reason"]
            break
        assert result == baseline(work)
    assert "the log is full" in protected.wait_for("gap")["reason"]


def test_the_log_is_never_compacted_while_the_program_is_held():
    command = [sys.executable, "-m", "tests.programs.held_compaction"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build())}
    counts = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    assert counts.keys() == {"commits", "released"}
    assert counts["commits"] >= 5


def test_a_job_is_protected_again_after_one_ranks_log_was_full(start_job_pair):
    job, assert_same_result = start_job_pair(CONCORDIA_LOG_BUDGET="32MiB")
    assert_same_result("large = rank and buffer(12 << 20); steps(3); state()")
    wait_until(lambda: "the log is full" in (job.find_status(1)[1].reason or ""))
    assert_same_result("steps(20); rank and cuda.cuMemFree(large); state()")
    job.wait_until_protected()
    assert_same_result("steps(3); rank or fault(x, 4 * WORDS); steps(3); state()")
    job.assert_recovered(1)


def test_processes_share_the_budget(start_program):
    program = start_program(CONCORDIA_LOG_BUDGET=f"{64 * MAX_SEGMENT}b")
    program.execute("cuda.start(); large = buffer(40 << 20)")
    program.checkpoint()
    child_source = "from tests.programs.console import *; cuda.start(); buffer(30 << 20); input()"
    program.execute(f"""
        import subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", {child_source!r}], stdin=subprocess.PIPE)
    """)
    gap = program.wait_for("gap")
    assert gap["pid"] == program("child.pid")
    assert "the log is full" in gap["reason"]
    assert program.status.state == "protected"
    program.execute("cuda.cuMemFree(large); buffer(8)")
    wait_until(lambda: {each.state for each in program.client.get_status()} == {"protected"})
    program.execute("child.communicate(b'\\n'); None")
