"""The control socket, and `concordia status` and `concordia inject` over it."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from concordia import control
from concordia.commands import status
from concordia.commands.main import app
from concordia.errors import RequestRejectedError

PROTECTED = control.Status(101, "python generate.py", "protected", None, 0.04, 2 * 10**9, 3, 99)
IN_A_GAP = replace(PROTECTED, pid=102, state="gap", reason="loading", checkpoint_age=None)
UNPROTECTED = replace(PROTECTED, pid=103, state="unprotected", reason="cuGraphicsMapResources")

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as a second user")


class FakeSupervisor:
    def __init__(self, processes):
        self.processes = list(processes)
        self.injected = []

    def get_status(self):
        return self.processes

    def operate(self, pid, operation, device):
        self.injected.append(pid)


@pytest.fixture(autouse=True)
def prefix(monkeypatch):
    """Names of our own, so that no test can reach a real concordia-run of this user."""
    prefix = f"concordia-test-{uuid.uuid4().hex}"
    monkeypatch.setattr(control, "_get_socket_prefix", lambda: prefix)
    return prefix


@pytest.fixture
def serve():
    with ExitStack() as servers:

        def serve(*processes):
            supervisor = FakeSupervisor(processes)
            servers.enter_context(control.Server(supervisor))
            return supervisor

        yield serve


@pytest.fixture
def serve_elsewhere(prefix):
    """Starts a server in another process, which lives until it is killed."""
    with ExitStack() as processes:

        def serve(uid):
            script = f"""
import os, sys, types
from concordia import control
control._get_socket_prefix = lambda: {prefix!r}
control._is_same_user = lambda connection: True
status = control.{PROTECTED!r}
os.seteuid({uid})
with control.Server(types.SimpleNamespace(get_status=lambda: [status])):
    print(flush=True)
    sys.stdin.read()
"""
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            server = subprocess.Popen([sys.executable, "-c", script], **pipes)
            processes.enter_context(server)
            processes.callback(server.kill)
            assert server.stdout.readline()
            return server

        yield serve


def run_concordia(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"}, catch_exceptions=False)


def send_raw_request(client, data):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{client.name}")
        connection.sendall(data)
        return connection.recv(65536)


def test_status_covers_every_supervisor(serve):
    serve(PROTECTED, IN_A_GAP)
    serve(UNPROTECTED)
    listed = sorted(
        json.loads(run_concordia("status", "--json").stdout), key=lambda each: each["pid"]
    )
    assert listed == [asdict(each) for each in (PROTECTED, IN_A_GAP, UNPROTECTED)]
    rows = [" ".join(row.split()) for row in run_concordia("status").stdout.splitlines()]
    assert "101 protected exact replay 0.04 s ago 2.0 GB 3 python generate.py" in rows
    assert "102 gap: loading exact replay none 2.0 GB 3 python generate.py" in rows


def test_status_with_nothing_running():
    assert "None of your processes" in run_concordia("status").stdout
    assert json.loads(run_concordia("status", "--json").stdout) == []


@pytest.mark.parametrize("output", ["json", "pipe", "terminal"])
def test_watch_follows_changes_until_ctrl_c(serve, monkeypatch, output):
    supervisor = serve()
    coming = [[IN_A_GAP], [PROTECTED]]

    def sleep(_):
        if not coming:
            raise KeyboardInterrupt
        supervisor.processes = coming.pop(0)

    monkeypatch.setattr(status, "time", SimpleNamespace(sleep=sleep))
    if output == "terminal":
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
    done = run_concordia("status", "--watch", *["--json"] * (output == "json"))
    assert done.exit_code == 0
    if output == "json":
        lists = [json.loads(line) for line in done.stdout.splitlines()]
        assert lists == [[], [asdict(IN_A_GAP)], [asdict(PROTECTED)]]
    else:
        assert re.search("None of your.*gap: loading.*protected", done.stdout, re.DOTALL)
        assert ("\x1b[2K" in done.stdout) == (output == "terminal")  # erases the last table


def test_a_command_line_is_shown_as_text(serve):
    serve(replace(PROTECTED, command="x [/bold] :smile: \x1b[2J\udcff"))
    assert "x [/bold] :smile: \\x1b[2J\\udcff" in run_concordia("status").stdout


@pytest.mark.parametrize("arguments", [[], ["101"], [str(os.getpid())]], ids=["", "pid", "run"])
def test_inject_finds_the_only_process(serve, arguments):
    supervisor = serve(PROTECTED)
    assert run_concordia("inject", *arguments).exit_code == 0
    assert supervisor.injected == [101]


@pytest.mark.parametrize(
    ("processes", "arguments", "message"),
    [
        ([], [], "none of your processes"),
        ([PROTECTED], ["4194305"], "process 4194305 is not"),
        ([PROTECTED, IN_A_GAP], [], "several processes (101, 102)"),
        ([PROTECTED, IN_A_GAP], ["102"], "in a gap (loading): a fault would kill it"),
        ([UNPROTECTED], [], "unprotected (cuGraphicsMapResources)"),
    ],
)
def test_inject_neither_guesses_nor_kills(serve, capfd, processes, arguments, message):
    supervisor = serve(*processes)
    assert run_concordia("inject", *arguments).exit_code == 1
    assert message in capfd.readouterr().err
    assert supervisor.injected == []


def test_the_supervisors_own_rejection_reaches_the_user(serve, capfd):
    def refuse(pid, operation, device):
        raise RequestRejectedError(f"{pid} is recovering")

    serve(PROTECTED).operate = refuse
    assert run_concordia("inject").exit_code == 1
    assert "101 is recovering" in capfd.readouterr().err


def test_a_suspended_supervisor_is_named_and_prevents_guessing(serve, prefix, monkeypatch, capfd):
    monkeypatch.setattr(control, "_TIMEOUT", 0.3)
    supervisor = serve(PROTECTED)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(f"\0{prefix}-77-0")
        silent.listen()
        assert run_concordia("status").exit_code == run_concordia("inject").exit_code == 1
    assert "concordia-run 77 does not answer" in capfd.readouterr().err
    assert supervisor.injected == []


def test_bad_and_silent_clients_do_not_disturb_the_server(serve):
    serve(PROTECTED)
    (client,) = control.discover()
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(f"\0{client.name}")
        for line in (b"status\n", b"\xff\n", b"[]\n", b'{"request": "inject", "pid": "101"}\n'):
            assert "refusal" in json.loads(send_raw_request(client, line))
        assert client.get_status() == [PROTECTED]


def test_slow_requests_keep_no_other_waiting(serve):
    together = threading.Barrier(6, timeout=10)
    serve(PROTECTED).operate = lambda *_: together.wait()
    (client,) = control.discover()
    for _ in range(2):
        with ThreadPoolExecutor(together.parties) as pool:
            list(pool.map(lambda _: client.operate(101, "checkpoint"), range(together.parties)))
    assert not together.broken


def test_nothing_is_left_after_sigkill(serve_elsewhere):
    server = serve_elsewhere(os.geteuid())
    (client,) = control.discover()
    assert (client.pid, client.get_status()) == (server.pid, [PROTECTED])
    server.kill()
    server.wait()
    assert control.discover() == client.get_status() == []
    with pytest.raises(RequestRejectedError, match="has ended"):
        client.inject(101)


@needs_root
def test_another_users_server_is_ignored(serve_elsewhere):
    serve_elsewhere(65534)
    (client,) = control.discover()
    assert client.get_status() == []


@needs_root
def test_another_user_is_not_served(serve):
    supervisor = serve(PROTECTED)
    (client,) = control.discover()
    script = f"""
import contextlib, os, socket
os.seteuid(65534)
connection = socket.socket(socket.AF_UNIX)
connection.connect("\\0{client.name}")
with contextlib.suppress(ConnectionError):
    connection.sendall(b'{{"request": "inject", "pid": 101}}\\n')
    assert connection.recv(100) == b""
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert supervisor.injected == []
