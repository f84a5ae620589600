"""A stopped supervisor or engine blocks no program for long, and a slow one is waited for."""

import select
import time

import pytest

from concordia.liveness import STOP_TIMEOUT, is_running
from tests.conftest import stop_process, wait_until
from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS
from tests.support.failure_injection import prepare_failure

SETUP = "cuda.start(); address = buffer(1000); contents(address, 1000)"
FAULT = "fault(address, 4000); contents(address, 1000)"
QUERY_MEMORY = "cuda.new('cuMemGetInfo', ctypes.byref(ctypes.c_size_t())) > 0"
LOAD_MODULES = """
    from tests.programs.script import IMAGE
    len([cuda.new("cuModuleLoadData", IMAGE) for _ in range(500)])
"""
RESPONSE_TIMEOUT = 60


def get_result(program, source):
    program.send(source)
    assert select.select([program.child.stdout], [], [], RESPONSE_TIMEOUT)[0], f"{source} blocked"
    return program.result()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        pytest.param(QUERY_MEMORY, True, id="request"),
        pytest.param(
            "import signal; signal.signal(signal.SIGALRM, lambda *_: None);"
            f"signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01); result = {QUERY_MEMORY};"
            "signal.setitimer(signal.ITIMER_REAL, 0); result",
            True,
            id="request_under_signals",
        ),
        pytest.param(LOAD_MODULES, 500, id="full_socket"),
        pytest.param(FAULT, ILLEGAL_ADDRESS, id="fault"),
    ],
)
def test_a_stopped_supervisor_does_not_block_a_call(start_program, source, expected):
    program = start_program(CONCORDIA_RESTART="1")
    program.execute(SETUP)
    program.checkpoint()
    with stop_process(program.status.supervisor_pid):
        assert get_result(program, source) == expected
    assert "supervisor" in program.wait_for("unprotected")["reason"]
    assert program.status.state == "unprotected"
    assert program.finish() == 0
    assert not program.events("restart")


def test_a_stopped_engine_is_replaced(start_program):
    program = start_program()
    expected = program(SETUP)
    program.checkpoint()
    engine_pid = program.status.engine_pid
    with stop_process(engine_pid):
        assert program.wait_for("engine_restarted")["reason"] == "it was stopped for 5 s"
        assert program.status.engine_pid != engine_pid
    assert program(FAULT) == expected


@pytest.mark.parametrize("source", [FAULT, QUERY_MEMORY], ids=["fault", "request"])
def test_a_stopped_engine_does_not_block_a_call(start_program, source):
    program = start_program(**NO_CHECKPOINTS)
    program.execute(SETUP)
    program.checkpoint()
    expected = program(source)
    with stop_process(program.status.engine_pid):
        assert get_result(program, source) == expected
    assert program.status.state == "protected"


@pytest.mark.parametrize(
    "function",
    ["supervisor.checkpoint.checkpointer:Checkpointer.restore", "engine.engine:Engine.restore"],
)
def test_a_restore_may_take_longer_than_the_stop_timeout(start_program, tmp_path, function):
    trigger, environment = prepare_failure(tmp_path, function)
    delay = STOP_TIMEOUT + 2
    program = start_program(FAILURE_DELAY=str(delay), **environment)
    expected = program(SETUP)
    program.checkpoint()
    trigger.touch()
    start_time = time.monotonic()
    assert program(FAULT) == expected
    assert time.monotonic() - start_time >= delay
    wait_until(lambda: program.events("recovered"))
    assert not program.events("engine_restarted", "unprotected")


def test_a_stopped_supervisor_does_not_block_the_launchers_exit(start_program):
    program = start_program()
    program.execute(SETUP)
    supervisor_pid = program.status.supervisor_pid
    with stop_process(supervisor_pid):
        program.child.stdin.close()
        assert program.child.wait(RESPONSE_TIMEOUT) == 0
    wait_until(lambda: not is_running(supervisor_pid))


@pytest.mark.parametrize("source", [QUERY_MEMORY, LOAD_MODULES], ids=["request", "full_socket"])
def test_a_worker_that_finishes_while_the_supervisor_is_stopped_has_not_failed(
    start_program, source
):
    program = start_program(CONCORDIA_RESTART="1")
    program.execute("import os; (worker_pid := os.fork()) and os.waitpid(worker_pid, 0)")
    program.execute(SETUP)
    with stop_process(program.status.supervisor_pid):
        assert get_result(program, source)
        assert get_result(program, "os._exit(0)") == [program("worker_pid"), 0]
    assert program.finish() == 0
    assert not program.events("restart")


@pytest.mark.parametrize(
    ("function", "pid_field"),
    [
        ("supervisor.checkpoint.checkpointer:Checkpointer.restore", "supervisor_pid"),
        ("engine.engine:Engine.restore", "engine_pid"),
    ],
)
def test_a_process_that_a_cpu_limiter_stops_repeatedly_is_waited_for(
    start_program, tmp_path, function, pid_field
):
    trigger, environment = prepare_failure(tmp_path, function)
    program = start_program(FAILURE_DELAY=str(STOP_TIMEOUT + 3), **environment)
    expected = program(SETUP)
    program.checkpoint()
    pid = getattr(program.status, pid_field)
    trigger.touch()
    program.send(FAULT)
    program.wait_for("fault")
    for _ in range(int(STOP_TIMEOUT) + 2):
        with stop_process(pid):
            time.sleep(1)
        time.sleep(0.001)
    assert program.result() == expected
    assert not program.events("engine_restarted", "unprotected")
