"""Incident reports, and what the supervisor does with an adapter's events."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from concordia.incidents import recorder
from tests.conftest import wait_until
from tests.fakes import fake_driver
from tests.support.launcher import run_launcher

SETUP = "cuda.start(); a = buffer(1000)"
FAULT = "fault(a, 4000); contents(a, 1000)"
IMPORT_ADAPTER = """
    sys.path.append(os.environ["CONCORDIA_ADAPTERS"])
    from concordia_retry.supervisor import report_event
"""
DEATH = (
    "report_event('server_engine_died', pids={}, exit_code=-9, request_count=1, request_ids=['r'])"
)


@pytest.fixture
def start_reporting(start_program, tmp_path):
    def start_reporting(**environment):
        program = start_program(CONCORDIA_INCIDENT_DIR=str(tmp_path / "reports"), **environment)
        program.execute(f"import os, sys; {SETUP}")
        program.execute(IMPORT_ADAPTER)
        program.checkpoint()
        return program

    return start_reporting


def read_report(program, count=1):
    event = program.wait_for("incident", count)
    report = json.loads(Path(event["path"]).read_text())
    wait_until(lambda: f"{report['summary']} Report: {event['path']}" in program.stderr)
    return report


def test_a_report_names_the_error_gpu_xid_damage_and_outcome(start_reporting, tmp_path):
    xid_path, ready_path = tmp_path / "xid", tmp_path / "ready"
    program = start_reporting(
        LD_LIBRARY_PATH=f"{fake_driver.build()}:{fake_driver.build_nvml()}",
        FAKE_XID=str(xid_path),
        FAKE_XID_READY=str(ready_path),
    )
    wait_until(ready_path.exists)
    xid_path.write_text("31")
    wait_until(lambda: not xid_path.exists())
    ready_path.unlink()
    wait_until(ready_path.exists)  # the listener has stored the Xid, and waits for the next
    program.execute(FAULT)
    report = read_report(program)
    expected = {
        "error": "CUDA_ERROR_ILLEGAL_ADDRESS",
        "gpu": "GPU-66616b65-2d67-7075-2d64-657669636530",
        "xids": [31],
        "injected": False,
        "outcome": "recovered",
        "restored_bytes": program.events("recovered")[0]["restored_bytes"],
    }
    assert expected.items() <= report.items()
    assert "(Xid 31)" in report["summary"]

    program.operate("inject")
    assert {"xids": [], "injected": True}.items() <= read_report(program, 2).items()


def test_injected_faults_are_counted_apart(start_reporting, endpoint):
    program = start_reporting(CONCORDIA_METRICS=str(endpoint.port))
    program.operate("inject")
    program.wait_for("recovered")
    program.execute(f"{FAULT}; {FAULT}")
    program.wait_for("recovered", 3)
    metrics = endpoint.get_metrics()
    assert (metrics["faults_total", "true"], metrics["faults_total", "false"]) == (1, 2)


def test_a_refusal_is_reported_although_the_program_exits_at_once(start_reporting):
    program = start_reporting()
    program("cuda.launch('always_fault'); cuda.cuCtxSynchronize()")
    program.finish()
    expected = {"outcome": "refused", "kernel": "always_fault", "xids": None}
    assert expected.items() <= read_report(program).items()


def test_an_engine_restart_is_reported(start_reporting):
    program = start_reporting()
    program.execute(DEATH.format([]))
    program.wait_for("server_engine_died")
    program.execute("report_event('server_engine_restarted', total_ms=1500.0, request_count=3)")
    report = read_report(program)
    assert (report["request_ids"], report["outcome"]) == (["r"], "restarted")
    assert report["summary"] == (
        "The server's engine was killed by signal 9. Requests in flight: 1. "
        "A new engine took over in 1.5 s."
    )


def test_only_known_adapter_events_are_accepted(start_reporting):
    program = start_reporting()
    program.execute("report_event('recovered'); report_event('quarantined', other=1)")
    program.execute("report_event('isolated', request_id='\\x1b[2J', reason='x')")
    wait_until(lambda: "request \\x1b[2J fails: x" in program.stderr)
    assert not program.events("recovered", "quarantined")


def test_old_reports_are_removed_and_other_files_are_kept(start_reporting, tmp_path):
    directory = tmp_path / "reports"
    directory.mkdir()
    for name in [
        "notes.json",
        *(f"incident-1999{n:04}.json" for n in range(recorder.MAX_REPORT_COUNT)),
    ]:
        (directory / name).touch()
    program = start_reporting()
    program.execute(FAULT)
    read_report(program)
    names = {path.name for path in directory.iterdir()}
    assert len(names) == recorder.MAX_REPORT_COUNT + 1
    assert "notes.json" in names and "incident-19990000.json" not in names


def test_an_unwritable_directory_is_named_and_protection_continues(start_reporting, tmp_path):
    (tmp_path / "reports").touch()
    program = start_reporting()
    program.execute(FAULT)
    assert program.wait_for("incident")["path"] is None
    assert "CONCORDIA_INCIDENT_DIR: cannot write to" in program.stderr
    assert program.status.state == "protected"


@pytest.mark.parametrize("is_worker", [False, True])
def test_an_isolated_requests_faults_do_not_count_against_the_limit(start_reporting, is_worker):
    program = start_reporting(CONCORDIA_MAX_RECOVERIES="2")
    report = "report_event('isolated', request_id='r', reason='x')"
    if is_worker:  # the engine core is another process
        program.execute("sys.modules['concordia_retry.supervisor'].worker_pids.append(os.getpid())")
        report = f"os.fork() or ({report}, os._exit(0))"
    for count in (1, 2):
        program.execute(f"{FAULT}; {FAULT}")
        program.wait_for("recovered", 2 * count)
        program.execute(report)
        program.wait_for("isolated", count)
    assert not program.events("unprotected")


def test_a_server_that_is_restarting_its_engine_is_alive(start_reporting, endpoint):
    program = start_reporting(CONCORDIA_METRICS=str(endpoint.port), FAKE_DEVICES="2")
    engine_pid = program(f"""
        import subprocess
        source = {GPU_PROCESS + "; print(flush=True); input()"!r}
        engine = subprocess.Popen([sys.executable, "-Sc", source, "1"], stdin=-1, stdout=-1)
        engine.stdout.readline(); engine.pid
    """)
    os.kill(engine_pid, signal.SIGKILL)
    wait_until(lambda: endpoint.get_health() == (503, 503, "ok", "dead"))
    program.execute(DEATH.format([engine_pid]))
    wait_until(lambda: endpoint.get_health() == (503, 200, "ok", "unknown"))
    program.execute("report_event('server_engine_lost', reason='x')")
    wait_until(lambda: endpoint.get_health() == (503, 503, "ok", "dead"))


GPU_PROCESS = (
    "import sys; from tests.programs.script import Cuda; cuda = Cuda(); cuda.cuInit(0); "
    "cuda.new('cuDevicePrimaryCtxRetain', int(sys.argv[1]))"
)


@pytest.mark.parametrize(
    ("behavior", "expected_output"),
    [("killed", "1 2"), ("refused", "1 2"), ("replaced", "1 done"), ("retried", "1 done 2")],
)
def test_a_live_command_with_a_dead_gpu_process_is_restarted(
    gpu_environment, tmp_path, behavior, expected_output
):
    (tmp_path / "sitecustomize.py").write_text(
        "from concordia.commands import watchdog; watchdog.GRACE_SECONDS = 1"
    )
    environment = gpu_environment | {
        "LD_LIBRARY_PATH": fake_driver.build(),
        "PYTHONPATH": f"{gpu_environment['PYTHONPATH']}:{tmp_path}",
    }
    command = [sys.executable, "-S", "-m", "tests.programs.engine_parent", behavior]
    done = run_launcher(environment, "--restart=1", *command)
    assert (done.stdout.split(), done.returncode) == (expected_output.split(), 0), done.stderr
