"""`concordia pause` and `resume`, and hangs that only hooks can end."""

import os
import select
import signal
import time

import pytest
from typer.testing import CliRunner

import ptx_rewriter
from concordia.commands.main import app
from concordia.errors import RequestRejectedError
from interpose.build import SOURCES
from sass_patch.hooks import Control
from tests.conftest import wait_until
from tests.support.console_sources import MIX_AND_HASH, create_ptx

SETUP = f"""
    cuda.start(); cuda.module = cuda.new("cuModuleLoadData", {create_ptx()})
    a, b = buffer(1000), buffer(1 << 20, 5)
"""
LONG_KERNEL = """
    counter = (ctypes.c_uint32 * 2)(0, 1_000_000)
    cuda.launch("count_up", ctypes.addressof(counter))
"""
IS_COUNTING = "before = counter[0]; time.sleep(0.1); counter[0] > before"
FILL_GPU = "flag = ctypes.c_uint32(); cuda.launch('fill_gpu_once', ctypes.addressof(flag))"


@pytest.fixture
def start_pair(program_pair, tmp_path):
    def start_pair(**environment):
        pair = program_pair(CONCORDIA_HOOKS="all", XDG_CACHE_HOME=str(tmp_path), **environment)
        pair.assert_same_result(SETUP)
        pair.protected.checkpoint()
        return pair

    return start_pair


def test_the_shim_and_both_rewriters_use_the_same_control_values():
    assert ptx_rewriter.Control.__members__ == Control.__members__
    values = ", ".join(f"CONTROL_{each.name} = {each.value}" for each in Control)
    assert f"enum {{ {values} }};" in (SOURCES[0] / "core/hook_state.h").read_text()


def test_a_running_kernel_pauses_and_resumes(start_pair):
    pair = start_pair()
    protected, pid = pair.protected, str(pair.protected.status.pid)
    for fault_count in (1, 2):
        protected.execute(LONG_KERNEL)
        for command, state, is_counting in (
            ("pause", "paused", False),
            ("resume", "protected", True),
        ):
            result = CliRunner().invoke(app, [command, pid])
            assert result.stdout == f"{command.title()}d process {pid}.\n"
            assert protected.status.state == state
            wait_until(lambda is_counting=is_counting: protected(IS_COUNTING) == is_counting)
        protected.execute("counter[1] = 0")
        pair.assert_same_result(f"fault(b, 4000); {MIX_AND_HASH}")
        pair.assert_recovered(fault_count)
    names = [event["event"] for event in protected.events("paused", "unpaused")]
    assert names[-2:] == ["paused", "unpaused"]


def test_a_paused_program_queues_nothing_and_rejects_other_commands(start_pair):
    pair = start_pair()
    pair.protected.operate("pause")
    time.sleep(0.1)
    pair.protected.send(MIX_AND_HASH)
    assert not select.select([pair.protected.child.stdout], [], [], 0.2)[0]
    for operation, device in ("pause", None), ("inject", None), ("suspend", None), ("resume", 1):
        with pytest.raises(RequestRejectedError, match="it is paused"):
            pair.protected.operate(operation, device)
    pair.protected.operate("resume")
    assert pair.protected.result() == pair.baseline(MIX_AND_HASH)


def test_a_pause_succeeds_during_a_blocking_call_and_is_not_a_hang(start_pair):
    pair = start_pair(CONCORDIA_HANG_TIMEOUT="3s")
    pair.protected.execute(LONG_KERNEL)
    pair.protected.execute("""
        waiter = threading.Thread(
            target=lambda: (cuda.cuCtxSetCurrent(cuda.context), cuda.read(a, 4))
        )
        waiter.start(); time.sleep(0.1)
    """)
    pair.protected.operate("pause")
    wait_until(lambda: not pair.protected(IS_COUNTING))
    time.sleep(3.5)
    pair.protected.operate("resume")
    pair.protected.execute("counter[1] = 0; waiter.join()")
    pair.assert_same_result(MIX_AND_HASH)
    assert not pair.protected.events("stalled", "fault")


def test_a_paused_program_resumes_if_its_supervisor_dies(start_pair):
    pair = start_pair()
    pair.protected.execute(LONG_KERNEL)
    pair.protected.operate("pause")
    os.kill(pair.protected.status.supervisor_pid, signal.SIGKILL)
    pair.protected.execute("counter[1] = 0")
    pair.assert_same_result(MIX_AND_HASH)


def test_without_hooks_a_pause_is_rejected_with_the_required_setting(start_program):
    protected = start_program()
    protected.execute(SETUP)
    with pytest.raises(RequestRejectedError, match="CONCORDIA_HOOKS=all"):
        protected.operate("pause")
    assert protected.status.state != "paused"


def test_a_hang_that_fills_the_gpu_is_ended_and_recovered(start_pair):
    pair = start_pair(CONCORDIA_HANG_TIMEOUT="1s")
    pair.protected.execute(FILL_GPU)
    pair.assert_same_result(MIX_AND_HASH)
    pair.assert_recovered(1)
    # The hook's trap.
    assert pair.protected.events("fault")[0]["error"] == "CUDA_ERROR_LAUNCH_FAILED"
    pair.protected.checkpoint()
    pair.protected.execute(FILL_GPU)  # the new instance's word is RUN, and works
    pair.assert_same_result(MIX_AND_HASH)
    pair.assert_recovered(2)
