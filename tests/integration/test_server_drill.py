"""`concordia drill --url` with the real concordia-run, and a server on the fake driver."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from concordia.commands import server_drill, server_report
from concordia.commands.load_statistics import compute_protected_share
from concordia.commands.server_url import normalize_url, require_unused_address
from concordia.errors import RequestRejectedError
from tests.conftest import ROOT, wait_until
from tests.fakes import fake_driver
from tests.support.events import create_events

DRILL = [sys.executable, "-m", "concordia.commands.main", "drill"]
SMALL_LOAD = ["--clients=3", "--prompt-tokens=8", "--output-tokens=8", "--fault-interval=0.5"]
ESCAPED_TEXT = "[bold]red[/] \\x1b[2J"


@pytest.fixture
def port(endpoint):
    return endpoint.port


def create_environment(**variables):
    driver = {"LD_LIBRARY_PATH": str(fake_driver.build()), "CONCORDIA_STANDBY": "no"}
    return os.environ | driver | {"CONCORDIA_INTERVAL": "10ms"} | variables


def run_drill(*arguments, **variables):
    return subprocess.run(
        [*DRILL, *arguments],
        env=create_environment(**variables),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )


def create_arguments(port, *behavior):
    server = [sys.executable, "-S", "-m", "tests.programs.streaming_server", str(port), *behavior]
    return [f"--url=127.0.0.1:{port}/v1/", *SMALL_LOAD, "--", *server]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("options", [[], ["--lose-memory"]])
def test_a_passing_drill_reports_stalls_and_stops_the_server(port, options):
    done = run_drill("--faults=2", *options, *create_arguments(port))
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert len(re.findall(r"^fault \d .* stall [\d,.]+ ms$", done.stdout, re.M)) == 2
    assert re.search(r"requests +[1-9]\d* completed, 0 failed", done.stdout)
    assert re.search(r"throughput +[1-9]", done.stdout)
    assert float(re.search(r"protected +([\d.]+)%", done.stdout)[1]) > 0
    assert done.stdout.endswith("PASSED\nNo request failed. Faults survived: 2.\n")
    assert not is_listening(port)


@pytest.mark.parametrize(
    ("behavior", "messages"),
    [
        ("lose-tokens", ["but usage.completion_tokens is", "requests failed."]),
        ("error", ["EngineDeadError", "requests failed."]),
        ("exit", ["exited under load, with status 3", f"fatal {ESCAPED_TEXT}"]),
        ("reject", [f"before any fault: HTTP 400: prompt too long {ESCAPED_TEXT}"]),
        ("unprotected", ["0 of 2 landed, 5 refused", " 0.00% of the time", "No fault landed."]),
        ("api-key", ["HTTP 401. Set VLLM_API_KEY"]),
    ],
)
def test_a_failing_drill_says_why(port, behavior, messages):
    done = run_drill("--faults=2", *create_arguments(port, behavior))
    assert (done.returncode, done.stderr) == (1, "")
    assert [each for each in ["FAILED", *messages] if each not in done.stdout] == [], done.stdout
    assert "\x1b" not in done.stdout


def test_the_api_key_is_sent(port):
    done = run_drill("--faults=1", *create_arguments(port, "api-key"), VLLM_API_KEY="secret")
    assert done.returncode == 0, done.stdout


def test_a_refused_recovery_fails_the_drill(port):
    done = run_drill("--faults=3", *create_arguments(port), CONCORDIA_MAX_RECOVERIES="1")
    assert done.returncode == 1
    assert "A recovery was refused." in done.stdout
    assert "more than 1 faults in a minute" in done.stdout


def test_a_server_that_exits_at_startup_has_its_output_shown(port):
    done = run_drill(f"--url=127.0.0.1:{port}", "sh", "-c", "seq 100; echo no model >&2; exit 4")
    assert done.returncode == 1
    assert "  100\n  no model\nFAILED\nThe server exited with status 4 before" in done.stdout
    assert "  1\n" not in done.stdout


def test_a_server_that_never_answers_is_ended_with_its_workers(port):
    script = "sleep 100 & echo worker $!; wait"
    done = run_drill(f"--url=127.0.0.1:{port}", "--startup-timeout=4", "sh", "-c", script)
    assert done.returncode == 1
    assert "/v1/models in 4 s" in done.stdout
    worker_pid = re.search(r"worker (\d+)", done.stdout)[1]
    assert wait_until(lambda: not is_running(worker_pid))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_drill_stops_the_server(port, signal_number):
    with subprocess.Popen(
        [*DRILL, "--faults=1000", *create_arguments(port)],
        env=create_environment(),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # under nohup too
    ) as drill:
        assert any(line.startswith("Sending load") for line in drill.stdout)
        drill.send_signal(signal_number)
        assert drill.wait(30) != 0
    assert not is_listening(port)


def test_a_port_in_use_is_refused_before_the_command_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        done = run_drill("--url", url, "touch", tmp_path / "ran")
        with listener.accept()[0] as connection:
            assert connection.recv(1) == b""
    assert done.returncode == 1
    assert f"something already listens at {url}" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_a_host_that_cannot_be_bound_is_refused(monkeypatch, port):
    def fail_bind(*_):
        raise OSError("Cannot assign requested address")

    monkeypatch.setattr(socket.socket, "bind", fail_bind)
    with pytest.raises(RequestRejectedError, match="is not this machine"):
        require_unused_address(f"http://127.0.0.1:{port}")


def test_incomplete_arguments_are_explained(port):
    for arguments, message in [
        ([f"--url=127.0.0.1:{port}"], "needs the server's command"),
        (["--clients=4", "true"], "need --url"),
        (["--url=8000", "true"], "has no host"),
    ]:
        done = run_drill(*arguments)
        assert (done.returncode > 0, done.stdout) == (True, "")
        assert message in done.stderr


def test_other_commands_do_not_import_aiohttp():
    source = "import sys, concordia.commands.main; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source], cwd=ROOT) == b"False\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://127.0.0.1:8000/ ", "http://127.0.0.1:8000"),
        ("http://[::1]:8000/v1", "http://[::1]:8000"),
        ("localhost/v1/completions", "http://localhost:80"),
    ],
)
def test_common_url_forms_are_accepted(text, expected):
    assert normalize_url(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no host"),
        (":8000", "no host"),
        ("https://localhost:8000", "scheme 'https'"),
        ("localhost:80000", "invalid host or port"),
        ("localhost:0", "invalid host or port"),
        ("localhost 8000", "invalid host or port"),
        ("http:/localhost:8000", "more than a host"),
        ("localhost:8000/docs", "more than a host"),
    ],
)
def test_a_bad_url_is_explained(text, message):
    with pytest.raises(RequestRejectedError, match=message):
        normalize_url(text)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], 0),
        ([(-5, "gap", 1), (-1, "protected", 1), (11, "gap", 1)], 1),
        ([(0, "protected", 1), (2, "gap", 1), (3, "protected", 1), (8, "unprotected", 1)], 0.7),
        ([(0, "protected", 1), (0, "gap", 2), (4, "protected", 2)], 0.6),
        ([(0, "protected", 1), (1, "fault", 1), (3, "recovered", 1), (8, "gap", 1)], 0.75),
        ([(1, "protected", 1), (2, "fault", 1), (3, "recovered", 1), (7, "retried", 1)], 0.8),
        ([(0, "protected", 1), (2, "fault", 1), (4, "recovered", 1), (4, "refused", 1)], 0.25),
        ([(0, "protected", 1), (0, "fault", 1)], None),
    ],
)
def test_the_protected_share_excludes_recoveries(rows, expected):
    assert compute_protected_share(create_events(*rows), 0, 10) == pytest.approx(expected)


def test_gaps_and_refused_injections_are_reported_but_do_not_fail_the_drill():
    rows = [(-2, "gap", 2), (-1, "protected", 1), (1, "gap", 1), (2, "protected", 1)]
    rows += [(4, "fault", 1), (6, "recovered", 1)]
    result = server_drill.Result(
        server_drill.Options("", 1, False),
        end_time=10,
        injection_count=1,
        injection_refusals=["process 1 is in a gap (capture)"] * 2,
        events=[event | {"reason": "capture"} for event in create_events(*rows)],
        exited_pids={2},
    )
    report = server_report.format_report(result).plain
    assert "1 of 1 landed, 2 refused\n  2 x process 1 is in a gap (capture)\n" in report
    assert "87.50% of the time outside recoveries\n  1 x gap: capture\nPASSED" in report
