"""An unexpected exception in a supervisor thread ends protection visibly, and stops no program."""

import time
from contextlib import suppress

import pytest

from concordia.errors import RequestRejectedError
from tests.conftest import wait_until
from tests.support.console_sources import ILLEGAL_ADDRESS
from tests.support.failure_injection import prepare_failure
from tests.support.jobs import Job

SETUP = "cuda.start(); a = buffer(1000)"
WORK = """
    b = buffer(1 << 20, 3); cuda.launch('mix', a, b, 1000, 1); cuda.cuMemFree(b); contents(a, 1000)
"""
REASON = "the supervisor failed: ZeroDivisionError('injected') at sitecustomize.py:"
HANG_TIMEOUT = 60  # far below the time that the shim waits for a running supervisor


def assert_runs_unprotected(program, baseline, source):
    start_time = time.monotonic()
    assert program(source) == baseline(source)
    assert program.wait_for("unprotected")["reason"].startswith(REASON)
    assert program(WORK) == baseline(WORK)
    assert program.status.state == "unprotected"
    assert program.status.reason.startswith(REASON)
    assert program("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert program.finish() == 0
    assert time.monotonic() - start_time < HANG_TIMEOUT
    assert len(program.events("unprotected")) == 1
    assert "Traceback" not in program.stderr


@pytest.mark.parametrize(
    "function",
    [
        pytest.param("supervisor.checkpoint.checkpointer:create_memfd", id="reader"),
        pytest.param("supervisor.hooks.service:Hooks._reply_with_timeout", id="hooks"),
    ],
)
def test_an_exception_while_the_shim_awaits_a_reply(start_program, tmp_path, function):
    trigger, environment = prepare_failure(tmp_path, function)
    trigger.touch()
    program = start_program(CONCORDIA_HOOKS="all", **environment)
    assert_runs_unprotected(program, start_program(protected=False), SETUP)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param("supervisor.process.reader:MessageReader._handle_message", id="reader"),
        pytest.param(
            "supervisor.process.dispatcher:Dispatcher._handle_with_engine", id="dispatcher"
        ),
        pytest.param("supervisor.shim:send_message", id="commands"),
    ],
)
def test_an_exception_in_a_thread_of_a_protected_process(start_program, tmp_path, function):
    trigger, environment = prepare_failure(tmp_path, function)
    program, baseline = start_program(**environment), start_program(protected=False)
    assert program(SETUP) == baseline(SETUP)
    program.checkpoint()
    trigger.touch()
    assert_runs_unprotected(program, baseline, WORK)


def test_an_exception_during_a_recovery_gives_the_program_its_error(start_program, tmp_path):
    trigger, environment = prepare_failure(
        tmp_path, "supervisor.checkpoint.checkpointer:Checkpointer.restore"
    )
    program = start_program(**environment)
    program.execute(SETUP)
    trigger.touch()
    assert program("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert program.wait_for("unprotected")["reason"].startswith(REASON)
    assert program.finish() == 0


def test_an_exception_in_a_control_thread(start_program, tmp_path):
    trigger, environment = prepare_failure(tmp_path, "supervisor.server:Supervisor.operate")
    program = start_program(**environment)
    baseline = start_program(protected=False)
    assert program(SETUP) == baseline(SETUP)
    trigger.touch()
    with pytest.raises(RequestRejectedError):
        program.operate("checkpoint")
    assert_runs_unprotected(program, baseline, WORK)


def test_an_exception_in_a_shared_thread_keeps_a_suspended_process(start_program, tmp_path):
    trigger, environment = prepare_failure(tmp_path, "supervisor.server:Supervisor.operate")
    program = start_program(**environment)
    expected = program(f"{SETUP}; contents(a, 1000)")
    program.operate("suspend")
    trigger.touch()
    with suppress(RequestRejectedError):
        program.operate("resume")
    trigger.unlink()
    program.operate("resume")
    assert program("contents(a, 1000)") == expected


def test_an_exception_in_the_accepting_thread(start_program, tmp_path):
    trigger, environment = prepare_failure(tmp_path, "supervisor.server:get_peer_credentials")
    trigger.touch()
    program, baseline = (start_program(**environment), start_program(protected=False))
    start_time = time.monotonic()
    assert program(SETUP) == baseline(SETUP)
    assert program(WORK) == baseline(WORK)
    assert time.monotonic() - start_time < HANG_TIMEOUT
    assert program.wait_for("unprotected")["reason"] == "injected"


@pytest.mark.parametrize(
    "function",
    [
        pytest.param("supervisor.nccl.router:Coordinator.check_timeouts", id="coordinator"),
        pytest.param("supervisor.nccl.router:Coordinator.handle_message", id="rank"),
    ],
)
def test_an_exception_in_a_thread_of_a_job(tmp_path, function):
    trigger, environment = prepare_failure(tmp_path, function)
    baseline = Job(tmp_path / "baseline", 2, []).join()
    job = Job(tmp_path / "job", 2, [2], **environment).join()
    try:
        job.checkpoint()
        trigger.touch()
        for _ in range(2):
            assert job.execute_on_all_ranks("steps(5); state()") == baseline.execute_on_all_ranks(
                "steps(5); state()"
            )
            wait_until(lambda: len(job.events("unprotected")) == 2)
        assert any(event["reason"].startswith(REASON) for event in job.events("unprotected"))
        assert [job.find_status(rank)[1].state for rank in job.ranks] == ["unprotected"] * 2
    finally:
        exit_statuses = job.finish() + baseline.finish()
    assert exit_statuses == [0, 0]
