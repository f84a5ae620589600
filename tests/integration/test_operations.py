"""Suspend and resume, lost memory, and the bound on retries."""

import os
import re
import select
import signal
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from concordia.commands.main import app
from concordia.errors import RequestRejectedError
from concordia.liveness import is_running
from concordia.log.store import MAX_SEGMENT
from tests.conftest import wait_until
from tests.support.console_sources import ILLEGAL_ADDRESS, MIX_AND_HASH, NO_CHECKPOINTS
from tests.support.failure_injection import prepare_failure

SETUP = "cuda.start(); a, b = buffer(1000), buffer(1 << 20, 5)"


def count_device_allocations(*pids):
    """The fake's allocations that these processes hold, mapped or as descriptors."""
    texts = [Path(f"/proc/{pid}/maps").read_text() for pid in pids]
    for fd in (fd for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()):
        texts.append(str(fd.resolve()))
    return sum(text.count("fake_driver-memory") for text in texts)


def test_suspend_releases_memory_and_resume_restores_it(program_pair):
    pair = program_pair()
    protected = pair.protected
    pair.assert_same_result(f"{SETUP}; {MIX_AND_HASH}")
    for _ in range(2):
        pids = protected.status.pid, protected.status.supervisor_pid, protected.status.engine_pid
        assert count_device_allocations(*pids)
        protected.operate("suspend")
        assert protected.status.state == "suspended"
        assert not count_device_allocations(*pids)
        protected.send("cuda.new('cuCtxGetDevice'); " + MIX_AND_HASH)
        assert not select.select([protected.child.stdout], [], [], 0.2)[0]
        with pytest.raises(RequestRejectedError, match="it is suspended"):
            protected.operate("inject")
        protected.operate("resume")
        assert protected.result() == pair.baseline(MIX_AND_HASH)
    with pytest.raises(RequestRejectedError, match="not suspended"):
        protected.operate("resume")
    pair.assert_same_result(f"fault(b, 4000); {MIX_AND_HASH}")
    pair.assert_recovered(1)


def test_a_busy_program_is_suspended_during_its_work(program_pair):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    work = f"""
        for step in range(1500): cuda.launch('mix', b, a, 1000, step); time.sleep(0.0005)
        {MIX_AND_HASH}
    """
    pair.protected.send(work)
    for operation in ("suspend", "resume") * 3:
        pair.protected.operate(operation)
    assert pair.protected.result() == pair.baseline(work)


def test_a_suspended_program_is_resumed_after_its_launcher_is_killed(program_pair):
    pair = program_pair()
    protected = pair.protected
    pair.assert_same_result(f"{SETUP}; {MIX_AND_HASH}")
    protected.operate("suspend")
    supervisor_pid = protected.status.supervisor_pid
    assert "commands.run" not in Path(f"/proc/{supervisor_pid}/cmdline").read_text()  # pkill -f
    protected.child.kill()
    protected.child.wait()
    assert CliRunner().invoke(app, ["resume", str(protected.status.pid)]).exit_code == 0
    pair.assert_same_result(f"fault(b, 4000); {MIX_AND_HASH}")
    pair.assert_recovered(1)
    protected.finish()
    wait_until(lambda: not is_running(supervisor_pid))


@pytest.mark.parametrize("has_resume_failed", [False, True])
def test_a_suspended_program_resumes_when_its_supervisor_dies(
    program_pair, tmp_path, has_resume_failed
):
    lost = tmp_path / "lost"
    pair = program_pair(FAKE_LOST=str(lost))
    protected = pair.protected
    pair.assert_same_result(f"{SETUP}; c = buffer(3 << 20, 9); zeros = buffer(1 << 20, 0)")
    for _ in range(3):  # leaves the log fragmented, and the page table out of order
        pair.assert_same_result(f"cuda.launch('mix', c, b, 1 << 20, 7); {MIX_AND_HASH}")
        protected.checkpoint()
    protected.operate("suspend")
    status = protected.status
    if has_resume_failed:
        lost.write_text("0")
        os.kill(status.engine_pid, signal.SIGKILL)
        with pytest.raises(RequestRejectedError):
            protected.operate("resume")
    os.kill(status.supervisor_pid, signal.SIGKILL)
    work = f"{MIX_AND_HASH}, contents(c, 3 << 20), contents(zeros, 1 << 20)"
    protected.send(work)
    if has_resume_failed:
        assert not select.select([protected.child.stdout], [], [], 0.5)[0]
        lost.unlink()
    assert protected.result() == pair.baseline(work)
    assert "concordia-log" not in str(
        [fd.resolve() for fd in Path(f"/proc/{status.pid}/fd").iterdir()]
    )


@pytest.mark.parametrize(
    "environment", [{}, {"CONCORDIA_STANDBY": "false"}, {"FAKE_UNPINNABLE_SIZE": str(MAX_SEGMENT)}]
)
def test_all_memory_can_be_lost(program_pair, environment):
    pair = program_pair(**NO_CHECKPOINTS, **environment)
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    for count in (1, 2):
        pair.assert_same_result(MIX_AND_HASH)
        pair.protected.operate("inject-memory-loss")
        pair.assert_recovered(count)
        assert pair.protected.events("recovered")[-1]["restored_bytes"] >= 4 << 20
    pair.assert_same_result(MIX_AND_HASH)
    assert ("not pinned" in pair.protected.stderr) == ("FAKE_UNPINNABLE_SIZE" in environment)


def test_retries_are_bounded_by_rate(start_program):
    protected = start_program(CONCORDIA_MAX_RECOVERIES="2")
    protected.execute(SETUP)
    results = [protected("fault(); cuda.cuCtxSynchronize()") for _ in range(3)]
    assert results == [None, None, ILLEGAL_ADDRESS]
    assert "more than 2 faults in a minute" in protected.wait_for("refused")["reason"]


@pytest.mark.parametrize("shared_queue_streams", ["0", "2"])
def test_a_hang_is_ended_and_recovered_with_a_timeout(program_pair, shared_queue_streams):
    pair = program_pair(CONCORDIA_HANG_TIMEOUT="1s", FAKE_SHARED_QUEUE_STREAMS=shared_queue_streams)
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    pair.protected.execute(
        "flag = ctypes.c_uint32(); cuda.launch('hang_once', ctypes.addressof(flag))"
    )
    pair.assert_same_result(MIX_AND_HASH)
    pair.assert_recovered(1)
    wait_until(lambda: "ending it" in pair.protected.stderr)


@pytest.mark.parametrize("is_journal_empty", [True, False])
def test_the_replays_deadline_does_not_grow_with_idle_time(start_program, is_journal_empty):
    idle_seconds = 8
    interval = "10ms" if is_journal_empty else "1h"
    program = start_program(CONCORDIA_HANG_TIMEOUT="1s", CONCORDIA_INTERVAL=interval)
    program.execute(SETUP)
    program.checkpoint()
    program.execute(MIX_AND_HASH)
    time.sleep(idle_seconds)
    start_time = time.monotonic()
    program.execute("""
        counter = (ctypes.c_uint32 * 2)(0, 2**32 - 1); other = cuda.new("cuStreamCreate", 1)
        cuda.launch("count_up", ctypes.addressof(counter))
    """)
    assert program("fault(stream=other); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "does not finish" in program.wait_for("refused")["reason"]
    assert time.monotonic() - start_time < idle_seconds


def test_the_replays_deadline_allows_for_a_kernel_that_ran_while_the_host_was_idle(program_pair):
    pair = program_pair(CONCORDIA_HANG_TIMEOUT="1s", **NO_CHECKPOINTS)
    pair.assert_same_result(f"{SETUP}; cuda.cuCtxSynchronize(); time.sleep(0.5)")
    pair.protected.execute("cuda.launch('sleep', 2_000_000); time.sleep(2.5)")
    pair.assert_same_result(f"fault(); {MIX_AND_HASH}")
    pair.assert_recovered(1)


MANY_LAUNCHES = "[cuda.launch('mix', y, x, 8, n) for n in range(3000)]; contents(y, 8)"


@pytest.mark.parametrize("interval", ["10ms", "13s"])
def test_a_hang_is_ended_while_a_launch_waits_for_a_full_queue(program_pair, interval):
    pair = program_pair(CONCORDIA_HANG_TIMEOUT="2s", CONCORDIA_INTERVAL=interval)
    pair.assert_same_result("cuda.start(); x, y = buffer(8), buffer(8)")
    pair.protected.checkpoint()
    pair.protected.execute(
        "flag = ctypes.c_uint32(); cuda.launch('hang_once', ctypes.addressof(flag))"
    )
    pair.assert_same_result(MANY_LAUNCHES)
    pair.assert_recovered(1)
    pair.assert_same_result(
        f"cuda.launch('sleep', 300_000); {MANY_LAUNCHES}; cuda.cuCtxSynchronize()"
    )
    pair.assert_recovered(1)  # the new instance's abort kernels have not been triggered


def test_a_hang_is_ended_while_a_health_probe_waits_for_a_blocked_launch(program_pair, endpoint):
    settings = {"CONCORDIA_HANG_TIMEOUT": "2s", "CONCORDIA_METRICS": str(endpoint.port)}
    pair = program_pair(**settings, **NO_CHECKPOINTS)
    pair.assert_same_result("cuda.start(); x, y = buffer(8), buffer(8)")
    pair.protected.checkpoint()
    hang = "flag = ctypes.c_uint32(); cuda.launch('hang_once', ctypes.addressof(flag))"
    pair.protected.send(f"{hang}; {MANY_LAUNCHES}")
    wait_until(lambda: endpoint.get("/alive") and pair.protected.events("recovered"))
    assert pair.protected.result() == pair.baseline(MANY_LAUNCHES)
    pair.assert_recovered(1)


def test_a_launch_that_a_barrier_blocks_is_not_a_hang(start_program, tmp_path):
    """The queue fills behind a barrier, which the delayed engine leaves in place for 2 s."""
    trigger, environment = prepare_failure(tmp_path, "engine.engine:Engine.prepare")
    settings = {"CONCORDIA_HANG_TIMEOUT": "1500ms", "CONCORDIA_INTERVAL": "10ms"}
    program = start_program(FAILURE_DELAY="3", **environment, **settings)
    program.execute("cuda.start(); x, y = buffer(8), buffer(8)")
    program.checkpoint()
    trigger.touch()
    program.execute(f"cuda.launch('mix', y, x, 8, 0); time.sleep(0.1); {MANY_LAUNCHES}")
    trigger.unlink(missing_ok=True)
    assert not program.events("stalled", "fault")


def test_a_half_full_journal_triggers_a_checkpoint(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result("cuda.start(); x = buffer(4 << 20)")
    pair.protected.checkpoint()
    before = len(wait_until(lambda: pair.protected.events("checkpoint")))
    pair.assert_same_result(
        "[cuda.cuMemcpyHtoD(x, bytes([n]) * (16 << 20), 16 << 20) for n in range(9)]; None"
    )
    pair.protected.wait_for("checkpoint", before + 1)
    pair.assert_same_result(
        "[cuda.cuMemcpyHtoD(x, bytes([n]) * (16 << 20), 16 << 20) for n in range(7)]; None"
    )
    pair.assert_same_result("fault(x, 99); contents(x, 99)")
    pair.assert_recovered(1)
    assert not pair.protected.events("gap")


MAP_VMM_MEMORY = """
    from struct import pack
    handle = cuda.new("cuMemCreate", 2 << 20, pack("4i16x", 1, 0, 1, 0), 0)
    base = cuda.new("cuMemAddressReserve", 2 << 20, 0, 0, 0)
    cuda.cuMemMap(base, 2 << 20, 0, handle, 0)
    cuda.cuMemSetAccess(base, 2 << 20, pack("3i", 1, 0, 3), 1); cuda.launch("fill", base, 9, 1)
    contents(base, 9), cuda.new("cuCtxGetDevice"), cuda.new("cuDeviceGet", 0)
"""


def get_engine_device(program):
    environment = Path(f"/proc/{program.status.engine_pid}/environ").read_text()
    return int(re.search(r"CUDA_VISIBLE_DEVICES=GPU-[^\0]*(\d)\0", environment)[1])


def test_resume_on_another_gpu(program_pair):
    pair = program_pair(FAKE_DEVICES="2")
    pair.assert_same_result(f"{SETUP}; {MIX_AND_HASH}")
    for device in (1, 0):
        pair.protected.operate("suspend")
        with pytest.raises(RequestRejectedError, match="cannot see that GPU"):
            pair.protected.operate("resume", 2)
        pair.protected.operate("resume", device)
        assert get_engine_device(pair.protected) == device
        pair.assert_same_result(MAP_VMM_MEMORY)
        pair.assert_same_result(f"fault(b, 4000); {MIX_AND_HASH}")
    pair.assert_recovered(2)


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_spare_gpu_replaces_one_that_is_lost_or_loses_memory(program_pair, tmp_path, is_lost):
    marker = tmp_path / "lost"
    settings = {"CONCORDIA_SPARE_DEVICE": "1", "CONCORDIA_INTERVAL": "1h"}
    pair = program_pair(FAKE_DEVICES="2", FAKE_LOST=str(marker), **settings)
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    pair.assert_same_result(f"fault(); {MIX_AND_HASH}")
    assert get_engine_device(pair.protected) == 0
    marker.touch() if is_lost else pair.protected.operate("inject-memory-loss")
    pair.assert_same_result(MIX_AND_HASH)
    pair.assert_recovered(2)
    assert get_engine_device(pair.protected) == 1
    pair.assert_same_result(MAP_VMM_MEMORY)


def test_the_commands_control_a_real_program(program_pair):
    pair = program_pair()
    pair.assert_same_result(f"{SETUP}; {MIX_AND_HASH}")
    pid = str(pair.protected.status.pid)
    for command in (["checkpoint"], ["suspend"], ["resume"], ["inject", "--lose-memory"]):
        result = CliRunner().invoke(app, [*command, pid])
        assert (result.exit_code, result.stdout.split()[-1]) == (0, f"{pid}.")
    pair.assert_same_result(MIX_AND_HASH)
    pair.assert_recovered(1)
    assert len(pair.protected.events("suspended", "resumed")) == 2


def test_consecutive_injections_are_all_marked_and_a_real_fault_is_not(start_program):
    program = start_program(CONCORDIA_MAX_RECOVERIES="100")
    program.execute(SETUP)
    for _ in range(6):
        program.operate("inject")
    program.execute(f"fault(); {MIX_AND_HASH}")
    program.wait_for("recovered", 7)
    assert [event["injected"] for event in program.events("fault")] == [True] * 6 + [False]
