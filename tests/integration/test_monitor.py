"""Metrics and health checks, over HTTP, from real programs on the fake driver."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.conftest import wait_until
from tests.support.endpoint import Endpoint
from tests.support.jobs import Job
from tests.support.launcher import run_launcher

SETUP = "cuda.start(); a = buffer(1000)"
STEP = "cuda.launch('mix', a, a, 1000, 7); contents(a, 1000)"
UNPROTECT = "cuda.new('cuMemAllocManaged', 64, 1)"
# Another GPU process under the same concordia-run, which lives until it is killed.
WORKER = """
    import subprocess
    source = '''
    from tests.programs.script import Cuda
    cuda = Cuda(); cuda.cuInit(0); cuda.new("cuDevicePrimaryCtxRetain", {})
    print(flush=True); input()
    '''
    worker = subprocess.Popen([sys.executable, "-Sc", source], stdin=-1, stdout=-1)
    worker.stdout.readline(); worker.pid
"""


def test_healthy_needs_a_gpu_that_is_in_use(start_monitored, endpoint):
    protected = start_monitored()
    assert endpoint.get_health() == (503, 200)
    protected.execute(SETUP)
    assert endpoint.get_health() == (200, 200, "ok")
    protected.operate("suspend")
    assert endpoint.get_health() == (503, 200, "unknown")
    protected.operate("resume")
    assert endpoint.get_health() == (200, 200, "ok")
    protected.execute("cuda.cuDevicePrimaryCtxRelease(0)")
    wait_until(lambda: protected.status.state == "unprotected")
    assert endpoint.get_health() == (503, 200)
    assert (protected.finish(), protected.stderr) == (0, "")


@pytest.mark.parametrize("work", ["None", UNPROTECT], ids=["protected", "unprotected"])
def test_a_gpu_that_dies_under_an_idle_program_is_unhealthy_at_once(
    start_monitored, endpoint, tmp_path, work
):
    protected = start_monitored(FAKE_LOST=str(tmp_path / "lost"))
    protected.execute(SETUP)
    protected.checkpoint()
    protected.execute(work)
    assert endpoint.get_health() == (200, 200, "ok")
    (tmp_path / "lost").touch()
    assert endpoint.get_health()[:2] == (503, 503)
    # It reads "silent" while an attempt at recovery outlasts the probe's timeout.
    wait_until(lambda: endpoint.get_health() == (503, 503, "dead"))
    assert endpoint.get_metrics()["healthy",] == 0


def test_a_check_that_finds_a_lost_gpu_moves_the_program_to_the_spare(
    program_pair, endpoint, tmp_path
):
    both = program_pair(
        CONCORDIA_METRICS=str(endpoint.port),
        CONCORDIA_SPARE_DEVICE="1",
        FAKE_DEVICES="2",
        FAKE_LOST=str(tmp_path / "lost"),
    )
    both.assert_same_result(f"{SETUP}; {STEP}")
    both.protected.checkpoint()
    (tmp_path / "lost").touch()
    wait_until(lambda: endpoint.get_health() == (200, 200, "ok"))
    both.assert_recovered(1)
    both.assert_same_result(STEP)


@pytest.mark.parametrize("work", ["None", UNPROTECT], ids=["protected", "unprotected"])
def test_a_fault_that_the_program_outlives_stays_unhealthy(start_monitored, endpoint, work):
    protected = start_monitored()
    protected.execute(f"{SETUP}; {work}")
    assert protected("cuda.launch('always_fault'); cuda.cuCtxSynchronize()") == {"error": 700}
    assert endpoint.get_health() == (503, 503, "dead")
    protected("cuda.status('cuDevicePrimaryCtxReset', 0)")
    assert endpoint.get_health() == (503, 503, "dead")


def test_a_gpu_that_is_silent_is_unhealthy_until_it_writes(start_monitored, endpoint):
    protected = start_monitored()
    protected.execute(SETUP)
    protected.checkpoint()
    protected.execute("""
        counter = (ctypes.c_uint32 * 2)(0, 2**32 - 1)
        cuda.launch("count_up", ctypes.addressof(counter))
    """)
    wait_until(lambda: endpoint.get_health() == (503, 503, "silent"))
    protected.execute("counter[1] = 0")
    wait_until(lambda: endpoint.get_health() == (200, 200, "ok"))


@pytest.mark.parametrize(
    ("environment", "work", "reason"),
    [
        ({"FAKE_COMPUTE_MODE": "3"}, "None", "exclusive mode"),
        ({"FAKE_DEVICES": "2"}, "Cuda().start(1)", "second GPU"),
        ({}, "cuda.cuDevicePrimaryCtxRelease(0); Cuda().start()", "destroyed"),
    ],
)
def test_what_cannot_be_checked_is_unhealthy_but_alive(
    start_monitored, endpoint, environment, work, reason
):
    protected = start_monitored(**environment)
    protected.execute(f"{SETUP}; {work}")
    protected.wait_for("unprotected")
    assert endpoint.get_health() == (503, 200, "unknown")
    assert reason in endpoint.processes[0]["reason"]


def test_a_dead_worker_is_unhealthy_while_nobody_else_has_its_gpu(start_monitored, endpoint):
    protected = start_monitored(FAKE_DEVICES="2")
    protected.execute(SETUP)
    for device, expected in [(0, (200, 200, "ok")), (1, (503, 503, "ok", "dead"))]:
        worker = protected(WORKER.format(device))
        assert endpoint.get_health() == (200, 200, "ok", "ok")
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: len(protected.client.get_status()) == 1)
        assert endpoint.get_health() == expected
    protected.execute(WORKER.format(1))
    assert endpoint.get_health() == (200, 200, "ok", "ok")
    protected.execute("worker.kill()")


def run_with_health_checks(endpoint, run, source):
    with ThreadPoolExecutor() as threads:
        result = threads.submit(run, source)
        while not result.done():
            endpoint.get_health()
    return result.result()


def test_checks_at_any_moment_change_no_result(program_pair, endpoint):
    both = program_pair(CONCORDIA_METRICS=str(endpoint.port))
    both.assert_same_result(SETUP)
    both.protected.checkpoint()
    work = """
        for step in range(600):
            cuda.launch('mix', a, a, 1000, step); time.sleep(0.001)
            if step % 200 == 100: fault(a, 4000); cuda.cuCtxSynchronize()
        contents(a, 1000)
    """
    assert run_with_health_checks(endpoint, both.protected, work) == both.baseline(work)
    both.assert_recovered(3)


def test_a_job_is_checked_through_a_fault_and_is_unhealthy_once_a_rank_is_lost(endpoint, tmp_path):
    baseline = Job(tmp_path / "plain", 2, []).join()
    protected = Job(tmp_path / "ours", 2, [2], CONCORDIA_METRICS=str(endpoint.port)).join()
    try:
        protected.checkpoint()
        work = "steps(100); rank and fault(x, 4 * WORDS); steps(100); state()"
        results = run_with_health_checks(endpoint, protected.run_on_all_ranks, work)
        assert results == baseline.execute_on_all_ranks(work)
        assert endpoint.get_health() == (200, 200, "ok", "ok")
        protected.run_on_rank(1, "cuda.launch('always_fault'); cuda.cuCtxSynchronize()")
        assert endpoint.get_health()[:2] == (503, 503)
    finally:
        baseline.finish(), protected.finish()


def test_metrics_agree_with_the_events(start_monitored, endpoint, tmp_path):
    program_directory = tmp_path / "theirs"
    program_directory.mkdir()
    protected = start_monitored(PROMETHEUS_MULTIPROC_DIR=str(program_directory))
    assert endpoint.get_metrics()["events_total", "refused"] == 0
    protected.execute(SETUP)
    protected.checkpoint()
    protected.execute(f"fault(a, 4000); {STEP}")
    recovery = protected.wait_for("recovered")
    protected.checkpoint()
    pid = str(protected.status.pid)
    checkpoints = wait_until(lambda: protected.events("checkpoint"))
    seen = endpoint.get_metrics()
    assert seen["events_total", "fault"] == seen["recovery_seconds_count",] == 1
    assert seen["recovery_seconds_sum",] == pytest.approx(recovery["total_ms"] / 1e3)
    assert seen["restored_bytes_total",] == recovery["restored_bytes"] > 0
    assert seen["scanned_bytes_total",] >= sum(each["scanned_bytes"] for each in checkpoints) > 0
    assert seen["checkpoint_pause_seconds_count",] >= len(checkpoints)
    assert (seen["process_state", pid, "protected"], seen["process_state", pid, "gap"]) == (1, 0)
    assert (seen["healthy",], seen["log_bytes", pid] > 0) == (1, True)
    assert ("checkpoint_age_seconds", pid) in seen
    assert endpoint.get("/metrics", Accept="application/openmetrics-text")[1].endswith("# EOF\n")
    assert protected("import os; os.environ['PROMETHEUS_MULTIPROC_DIR']") == str(program_directory)
    assert not list(program_directory.iterdir())


def test_counters_outlast_a_restart(start_monitored, endpoint):
    protected = start_monitored(CONCORDIA_RESTART="1")
    protected.execute(f"{SETUP}; fault(); cuda.cuCtxSynchronize()")
    protected.wait_for("recovered")
    os.kill(protected.status.pid, signal.SIGKILL)
    protected.wait_for("restart")
    assert endpoint.get_health() == (503, 200)
    protected.execute(SETUP)
    seen = endpoint.get_metrics()
    assert seen["events_total", "restart"] == seen["events_total", "recovered"] == 1
    assert seen["healthy",] == 1


def test_odd_requests_get_an_answer_and_stay_off_stderr(start_monitored, endpoint):
    protected = start_monitored()
    with ExitStack() as clients:
        for request in (b"", b"\x16\x03\x01\r\n\r\n", b"GET /" + b"a" * 100_000):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", endpoint.port)))
            with suppress(ConnectionError):
                client.sendall(request)
        assert endpoint.get("/alive/?verbose")[0] == 200
    assert endpoint.get("/health", "HEAD") == (503, "")
    assert endpoint.get("/health", "POST")[0] == 501
    assert endpoint.get("/healthz") == (404, "Try /metrics, /health or /alive\n")
    assert (protected.finish(), protected.stderr) == (0, "")


def test_it_listens_only_if_asked_and_then_on_loopback(cpu_environment, endpoint):
    script = """
import os, pathlib
launcher = os.getppid()
pids = [launcher, *pathlib.Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()]
held = {fd.resolve().name for pid in pids for fd in pathlib.Path(f"/proc/{pid}/fd").iterdir()}
for table in pathlib.Path("/proc/net").glob("tcp*"):
    for row in map(str.split, table.read_text().splitlines()):
        if f"socket:[{row[9]}]" in held:
            print(row[1])
"""
    listeners = [sys.executable, "-Sc", script]
    off = run_launcher(cpu_environment, *listeners)
    assert (off.returncode, off.stdout) == (0, "")
    on = run_launcher(cpu_environment, f"--metrics={endpoint.port}", *listeners)
    assert on.stdout == f"0100007F:{endpoint.port:04X}\n"


def test_a_port_that_is_taken_stops_the_run(gpu_environment):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = run_launcher(gpu_environment | {"CONCORDIA_METRICS": address}, "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert f"CONCORDIA_METRICS: cannot listen on {address}: Address already" in done.stderr


def test_only_metrics_need_prometheus_client(start_program, gpu_environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['prometheus_client'] = None"
    )
    path = f"{tmp_path}:{gpu_environment['PYTHONPATH']}"
    done = run_launcher(gpu_environment | {"PYTHONPATH": path}, "--metrics=1", "true")
    assert (done.returncode, "needs the package prometheus_client" in done.stderr) == (125, True)
    protected = start_program(PYTHONPATH=path)
    before = protected(f"{SETUP}; contents(a, 1000)")
    assert protected("fault(a, 4000); contents(a, 1000)") == before


def reserve_port_after_listener(stack):
    """Returns a port that is reserved as `endpoint`'s is, with a listener on the port before it."""
    while True:
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port, listener = holder.getsockname()[1], stack.enter_context(socket.socket())
        with suppress(OSError):  # another socket has that port, and may release it at any time
            listener.bind(("127.0.0.1", port - 1))
            listener.listen()
            return port


def test_a_port_range_skips_ports_that_are_taken(start_program):
    with ExitStack() as stack:
        port = reserve_port_after_listener(stack)
        program = start_program(CONCORDIA_METRICS=f"{port - 1}-{port}")
        program.execute("pass")
        assert program.wait_for("metrics")["address"] == f"127.0.0.1:{port}"
    assert Endpoint(port).get_metrics()["healthy",] == 0
