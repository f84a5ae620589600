"""The supervisor process, which the launcher forks. It lasts as long as any process of the command.

The launcher must exit when the command does, and can be killed. Neither may end protection or lose
a suspended program's memory, so the logs live here, in a separate session. The launcher's blocked
signals are inherited, and only SIGKILL ends this process early.
"""

import ctypes
import json
import os
import socket
import stat
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from concordia import control
from concordia.commands.child import STDERR, redirect_to_null
from concordia.commands.state import DefaultState, Ending
from concordia.commands.watchdog import Watchdog
from concordia.events import Events
from concordia.incidents import IncidentRecorder
from concordia.liveness import is_exiting, is_running, list_thread_ids, read_stat_fields
from concordia.settings import SettingError, Settings

if TYPE_CHECKING:
    from concordia.monitor import Monitor
    from concordia.supervisor import Supervisor

MAX_MESSAGE_BYTES = 1 << 16

_EXIT_GRACE_PERIOD = 0.5  # seconds for the command's workers to exit after it
_GRACE_POLL_INTERVAL = 0.01
_DETACHED_POLL_INTERVAL = 0.2
_ARGUMENT_RANGE_FIELDS = slice(45, 47)  # arg_start and arg_end


def run_supervisor(
    channel: socket.socket,
    launcher_pid: int,
    settings: Settings,
    events: Events,
    state: DefaultState,
) -> None:
    os.setsid()
    _set_process_title("concordia-supervisor")
    _Service(channel, launcher_pid, settings, events, state).serve_run()


def _set_process_title(title: str) -> None:
    """So that `pkill -f concordia-run` and `killall concordia-run` match only the launcher."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(title)
    start, end = map(int, read_stat_fields(os.getpid())[_ARGUMENT_RANGE_FIELDS] or (0, 0))
    if end - start > len(title):
        ctypes.memmove(start, title.encode().ljust(end - start, b"\0"), end - start)


def _create_monitor(settings: Settings, events: Events) -> "Monitor | None":
    if not settings.metrics:
        return None
    # This is the command's, which still gets it. Our counters would land among its own.
    for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(name, None)
    try:
        from concordia.monitor import Monitor
    except ModuleNotFoundError as error:
        raise SettingError(f"CONCORDIA_METRICS needs the package {error.name}") from None
    return Monitor(settings.metrics, events)


def _release_unshared_stderr(pids: set[int]) -> None:
    """A reader of stderr must get EOF once none of `pids` has it.

    If they are all exiting, it stays open for the supervisor's last messages.
    """
    stderr = os.fstat(STDERR)
    thread_ids = [thread_id for pid in pids for thread_id in list_thread_ids(pid)]
    for thread_id in thread_ids:
        with suppress(OSError):
            if os.path.samestat(stderr, Path(f"/proc/{thread_id}/fd/{STDERR}").stat()):
                return
    if not (stat.S_ISREG(stderr.st_mode) or all(map(is_exiting, thread_ids))):
        redirect_to_null(STDERR)


class _Service:
    def __init__(
        self,
        channel: socket.socket,
        launcher_pid: int,
        settings: Settings,
        events: Events,
        state: DefaultState,
    ) -> None:
        self._channel, self._launcher_pid = channel, launcher_pid
        self._settings, self._events, self._state = settings, events, state
        self._monitor: Monitor | None = None
        self._watchdog: Watchdog | None = None
        self._incidents: IncidentRecorder | None = None
        self._supervisor: Supervisor | None = None
        self._monitor_resources, self._attempt_resources = ExitStack(), ExitStack()

    def serve_run(self) -> None:
        ending = self._serve_requests()
        self._monitor_resources.close()  # the next run may need the port
        deadline = time.monotonic() + _EXIT_GRACE_PERIOD
        while (pids := self._find_processes()) and time.monotonic() < deadline:
            time.sleep(_GRACE_POLL_INTERVAL)
        if pids:
            if self._supervisor:
                self._supervisor.close_idle_jobs()
            self._send_reply({"is_exiting": False})
            self._wait_for_processes(pids)
            ending = "failure" if ending == "success" else ending  # their statuses are unknown
        self._attempt_resources.close()
        self._state.release(ending)
        if not pids:
            self._send_reply({"is_exiting": True})

    def _serve_requests(self) -> Ending:
        """Returns when the launcher has finished, or has been killed."""
        with suppress(ConnectionError):
            while data := self._channel.recv(MAX_MESSAGE_BYTES):
                match json.loads(data):
                    case {"event": record}:
                        self._events.notify_listeners(record)
                    case {"request": "finish_run", "ending": ending}:
                        return cast(Ending, ending)
                    case {"request": "watch_command", "pid": pid}:
                        self._watch_command(pid)
                        self._send_reply({})
                    case {"request": request}:
                        self._send_reply(self._handle_request(request))
        return "failure"

    def _handle_request(self, request: str) -> dict[str, Any]:
        try:
            match request:
                case "initialize":
                    self._initialize_run()
                case "start_attempt":
                    return self._start_attempt()
                case "get_failures" if self._supervisor:
                    return {
                        "count": self._supervisor.count_failed_processes(),
                        "kill_reason": self._watchdog and self._watchdog.failure,
                    }
                case "end_attempt":
                    self._attempt_resources.close()
        except (SettingError, OSError, ImportError) as error:
            return {"error": str(error)}
        return {}

    def _watch_command(self, pid: int) -> None:
        self._watchdog = None
        if self._supervisor:
            with suppress(OSError):  # Linux before 5.3 has no pidfd
                self._watchdog = Watchdog(pid, self._supervisor.describe_lasting_failure)

    def _send_reply(self, reply: dict[str, Any]) -> None:
        with suppress(OSError):
            self._channel.send(json.dumps(reply).encode())

    def _initialize_run(self) -> None:
        self._state.collect_leftovers(self._settings.state_dir)
        self._incidents = IncidentRecorder(self._settings.incident_dir, self._events)
        if monitor := _create_monitor(self._settings, self._events):
            self._monitor = self._monitor_resources.enter_context(monitor)

    def _start_attempt(self) -> dict[str, Any]:
        from concordia.supervisor import Supervisor

        resources = self._attempt_resources
        if self._incidents:
            resources.callback(self._incidents.flush)  # after the supervisor's last event
        supervisor = resources.enter_context(Supervisor(self._settings, self._events))
        self._set_supervisor(supervisor)
        resources.callback(self._set_supervisor, None)
        addresses = {"address": supervisor.address}
        try:
            supervisor.start()
            server = control.Server(supervisor, self._launcher_pid, self._events.emit)
            addresses["control"] = resources.enter_context(server).name
        except Exception as error:  # the command can run without it
            resources.close()
            self._events.emit("unprotected", reason=f"the supervisor could not start: {error}")
        return addresses

    def _set_supervisor(self, supervisor: "Supervisor | None") -> None:
        self._supervisor = supervisor
        if self._monitor:
            self._monitor.supervisor = supervisor

    def _find_processes(self) -> set[int]:
        statuses = self._supervisor.get_status() if self._supervisor else []
        connected_pids = {status.pid for status in statuses if is_running(status.pid)}
        return connected_pids | self._state.marker.find_processes()

    def _wait_for_processes(self, pids: set[int]) -> None:
        while pids:
            _release_unshared_stderr(pids)
            time.sleep(_DETACHED_POLL_INTERVAL)
            pids = pids if all(map(is_running, pids)) else self._find_processes()
