"""Accepts the shims of a command's processes."""

import os
import resource
import select
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from concordia.control import Operation, Status, accept_connections, get_peer_credentials
from concordia.errors import RequestRejectedError
from concordia.events import Events
from concordia.liveness import is_running
from concordia.settings import Settings
from concordia.supervisor.failures import describe_failure

if TYPE_CHECKING:
    from concordia.supervisor.nccl.jobs import Jobs
    from concordia.supervisor.process.health_probe import HealthProbe
    from concordia.supervisor.process.process import Process

_PRELOAD_DELAY = 0.5  # seconds
_MAX_ACCEPT_ERRORS = 50  # consecutive ones, in about 5 s, while a shim is waiting


def _preload_modules() -> None:
    with suppress(Exception):  # `_add_process` repeats the import, and reports a failure
        import_module("concordia.supervisor.process.process")


class Supervisor:
    """While it is entered, an uncaught exception in any thread ends protection for all processes.

    A thread from `Shim.start_thread` affects only the process that it serves.
    """

    def __init__(self, settings: Settings, events: Events) -> None:
        self._settings, self._events = settings, events
        self._past_failed_pids: dict[bytes, int] = {}
        self._processes: list[Process] = []
        self._past_failures: list[int] = []  # by pid
        self.replaced_pids: set[int] = set()  # dead engines that their server restarts itself
        self._jobs: Jobs | None = None
        self._jobs_lock = threading.Lock()
        self._failure: BaseException | None = None
        self._closed = threading.Event()
        self._accept_error_count = 0
        self._reserved_descriptor = socket.socket(socket.AF_UNIX)  # see `_reject_connection`
        self.address = f"concordia-{os.getpid()}-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._acceptor = threading.Thread(target=self._run_acceptor, name="accept", daemon=True)
        # A short command skips this import, and a slow one does not wait for it.
        self._importer = threading.Timer(_PRELOAD_DELAY, _preload_modules)
        self._importer.daemon = True

    def __enter__(self) -> Self:
        self._previous_excepthook = threading.excepthook
        threading.excepthook = self._handle_thread_exception
        self._events.listeners.append(self._observe_event)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._importer.cancel()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        if self._acceptor.is_alive():
            self._acceptor.join()
        self._listener.close()
        self._reserved_descriptor.close()
        for process in self._processes:
            process.close()
        if self._jobs:
            self._jobs.close()
        threading.excepthook = self._previous_excepthook
        self._events.listeners.remove(self._observe_event)

    def start(self) -> None:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # each chunk is a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._importer.start()
        self._acceptor.start()

    def close_idle_jobs(self) -> None:
        """Frees the rendezvous address for another run, unless a GPU process is running."""
        with self._jobs_lock:
            if self._jobs and not any(is_running(status.pid) for status in self.get_status()):
                self._jobs.close()
                self._jobs = None

    def get_status(self) -> list[Status]:
        return [process.get_status() for process in self._processes if process.is_running]

    def operate(self, pid: int, operation: Operation, device: int | None = None) -> None:
        for process in self._processes:
            if process.pid == pid and process.is_running:
                return process.operate(operation, device)
        raise RequestRejectedError(f"process {pid} is not using a GPU under this concordia-run")

    def count_failed_processes(self) -> int:
        """How many GPU processes ended other than with status 0, or were refused a recovery."""
        pids = [*self._past_failures, *(each.pid for each in self._processes if each.has_failed)]
        return sum(pid not in self.replaced_pids for pid in pids)

    def list_orphaned_pids(self) -> list[int]:
        """The processes that have died and whose GPU no other process uses."""
        used_gpus = {probe.gpu for probe in self.list_health_probes() if not probe.has_ended}
        return [pid for gpu, pid in self._get_failed_pids_by_gpu().items() if gpu not in used_gpus]

    def describe_lasting_failure(self) -> str | None:
        """Why the command has no use of a GPU although it may still be running, or None."""
        if set(self.list_orphaned_pids()) - self.replaced_pids:
            return "a GPU process died, and the command did not replace it"
        if any(each.is_running and each.recovery.was_refused for each in self._processes):
            return "a GPU process was refused a recovery, and did not exit"
        return None

    def list_health_probes(self) -> "list[HealthProbe]":
        return [process.health_probe for process in self._processes]

    def _get_failed_pids_by_gpu(self) -> dict[bytes, int]:
        """For each GPU, by UUID, the newest of its ended processes if that one failed."""
        pids = self._past_failed_pids | {
            gpu: each.pid if each.has_failed else None
            for each in self._processes
            if each.health_probe.has_ended and (gpu := each.health_probe.gpu)
        }
        return {gpu: pid for gpu, pid in pids.items() if pid}

    def _observe_event(self, record: Mapping[str, Any]) -> None:
        match record:
            case {"event": "server_engine_died", "pids": list(pids)}:
                self.replaced_pids = self.replaced_pids | set(pids)
            case {"event": "server_engine_lost"}:
                self.replaced_pids = set()
            case {"event": "isolated", "pid": pid}:  # its faults were no sign of a failing GPU
                for process in self._processes:
                    if process.pid in record.get("worker_pids", [pid]):
                        process.recovery.reset_fault_rate()

    def _handle_thread_exception(self, arguments: threading.ExceptHookArgs) -> None:
        self._failure = error = arguments.exc_value or arguments.exc_type()
        running = [process for process in self._processes if process.is_running]
        for process in running:
            process.abort(error)
        if not running:
            self._events.emit("unprotected", reason=describe_failure(error))

    def _get_free_log_bytes(self) -> int:
        return self._settings.log_budget - sum(process.log_bytes for process in self._processes)

    def _run_acceptor(self) -> None:
        with self._listener:  # once it is closed, later shims fail at once, and run unprotected
            for connection in accept_connections(
                self._listener, self._closed, self._handle_accept_error
            ):
                self._accept_error_count = 0
                pid = None
                try:
                    pid, uid = get_peer_credentials(connection)
                    if uid != os.geteuid():
                        raise RequestRejectedError("it runs as another user")
                    with self._jobs_lock:
                        self._add_process(pid, connection)
                except Exception as error:  # its shim is waiting for a reply
                    self._events.emit("unprotected", pid, reason=str(error))
                    connection.close()

    def _handle_accept_error(self, error: OSError) -> None:
        backlog = select.poll()
        backlog.register(self._listener, select.POLLIN)
        self._accept_error_count = self._accept_error_count + 1 if backlog.poll(0) else 0
        if self._accept_error_count >= _MAX_ACCEPT_ERRORS:
            self._reject_connection(f"the supervisor cannot accept it: {error.strerror}")

    def _reject_connection(self, reason: str) -> None:
        """Frees a descriptor to close one pending connection, so that its process stops waiting."""
        self._reserved_descriptor.close()
        with suppress(OSError), self._listener.accept()[0] as connection:
            self._events.emit("unprotected", get_peer_credentials(connection)[0], reason=reason)
        with suppress(OSError):
            self._reserved_descriptor = socket.socket(socket.AF_UNIX)

    def _add_process(self, pid: int, connection: socket.socket) -> None:
        self._importer.cancel()
        self._importer.join()  # two threads can deadlock in one import
        from concordia.supervisor.nccl.jobs import Jobs
        from concordia.supervisor.process.process import Process

        jobs = self._jobs = self._jobs or Jobs(self._settings)
        process = Process(
            pid, connection, self._settings, self._events, self._get_free_log_bytes, jobs
        )
        ended = [each for each in self._processes if not each.is_running]
        self._past_failed_pids = self._get_failed_pids_by_gpu()
        self._past_failures += [each.pid for each in ended if each.has_failed]
        self._processes = [*(each for each in self._processes if each not in ended), process]
        if self._failure:
            process.abort(self._failure)
