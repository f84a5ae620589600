"""A state directory: its log, its lock, its budget and its sync policy."""

import fcntl
import os
import resource
import stat
import threading
import time
import weakref
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from concordia.log import manifest
from concordia.log.errors import LogError, LogInUse
from concordia.log.segments import is_in_memory, translate_no_space
from concordia.log.store import MAX_BUDGET, Log, create
from concordia.log.view import View
from concordia.memory import get_available_memory

LOG_NAME = "concordia.log"
LOCK_NAME = "concordia.lock"
_MIN_DEFAULT_BUDGET = 16 << 20  # else a nearly full disk would fix a tiny segment size
_DEFAULT_BUDGET_ADVICE = (
    ". The file system is too full: the default budget takes half of its free space. Free space "
    "in {!r}, choose another directory with CONCORDIA_STATE_DIR, or set CONCORDIA_STATE_BUDGET"
)
_ADDRESS_SPACE_ADVICE = (
    ". The log is memory-mapped, so the address space limit caps its budget: raise `ulimit -v`"
)
_SYNC_INTERVAL_SECONDS = 1.0
_READER_POLL_SECONDS = 0.05


def _open_owner_only(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _get_mappable_bytes(fd: int) -> int:
    """Returns the largest budget that leaves most of RLIMIT_AS to the program.

    The file's current size counts as free, because the writer's mapping replaces the reader's.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return MAX_BUDGET
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    file_bytes = os.fstat(fd).st_size
    return max(_MIN_DEFAULT_BUDGET, file_bytes, (limit - mapped_bytes + file_bytes) // 4)


class _Lock:
    """Admits one writer or any number of readers. The kernel releases it when the process exits."""

    def __init__(self, directory: Path, write: bool) -> None:
        self._directory, self._write = directory, write
        self._fds: list[int] = []
        _locks.add(self)

    def acquire(self) -> None:
        path = self._directory / LOCK_NAME
        if self._write:
            fd = self._lock_descriptor(_open_owner_only(path, os.O_RDWR | os.O_CREAT))
            with suppress(OSError):  # a full disk must not stop a restore
                os.ftruncate(fd, 0)
                os.write(fd, b"%d\n" % os.getpid())
        elif path.exists():
            self._lock_descriptor(_open_owner_only(path, os.O_RDONLY))
        # The lock file may be deleted, and NFS does not share a directory's lock, so take both.
        self._lock_descriptor(os.open(self._directory, os.O_RDONLY))

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    __del__ = close

    def _lock_descriptor(self, fd: int) -> int:
        self._fds.append(fd)
        while not (self._write and _try_lock(fd, fcntl.LOCK_EX)):
            if not _try_lock(fd, fcntl.LOCK_SH):
                pid = os.pread(fd, 20, 0).strip() if stat.S_ISREG(os.fstat(fd).st_mode) else b""
                holder = f"process {int(pid)}" if pid.isdigit() else "another process"
                raise LogInUse(f"{str(self._directory)!r} is in use by {holder}")
            if not self._write:
                break
            fcntl.flock(fd, fcntl.LOCK_UN)
            time.sleep(_READER_POLL_SECONDS)  # only readers hold the lock
        return fd


def _try_lock(fd: int, operation: int) -> bool:
    try:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


_locks: weakref.WeakSet[_Lock] = weakref.WeakSet()


def _close_locks_in_child() -> None:
    """A forked child that outlives its killed parent must not keep the lock."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks_in_child)


class StateDirectory:
    """Holds the lock while it is open. `log` only reads, until `writer` is first called.

    With `write=False` no file is created or changed. LogInUse means that a writer has the lock.
    """

    def __init__(
        self, path: Path, *, write: bool = True, fsync: str = "everysec", budget: int | None = None
    ) -> None:
        self.path, self._fsync, self._budget = path, fsync, budget
        file = path / LOG_NAME
        if write:
            path.mkdir(0o700, parents=True, exist_ok=True)
        elif not file.exists():
            raise LogError(f"{str(path)!r} holds no named state: it has no {LOG_NAME}")
        with ExitStack() as stack:
            stack.enter_context(closing(_Lock(path, write))).acquire()
            if write and not file.exists():
                self._create(file)
            mode = "r+b" if write else "rb"
            self._fd = stack.enter_context(open(file, mode, 0, opener=_open_owner_only)).fileno()
            self.log = View(self._fd)
            self._resources = stack.pop_all()
        self._sync_thread: threading.Thread | None = None
        self._is_durable = False  # whether `log` is a writer that needs syncs
        self._stop_event = threading.Event()
        self._failure: OSError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def manifest(self) -> manifest.Manifest:
        return manifest.decode(self.log.meta)

    @property
    def removed(self) -> bool:
        """Whether the log was unlinked. Writes then succeed, but no later run can read them."""
        return not os.fstat(self._fd).st_nlink

    def get_writer(self) -> Log:
        """After a background step has failed, this raises its error until `rewind`."""
        if self._failure:
            raise self._failure
        if not isinstance(self.log, Log):
            is_durable = self._fsync != "no" and not is_in_memory(self._fd)
            budget = self._choose_budget(self._fd)
            advice = "" if self._budget else _DEFAULT_BUDGET_ADVICE.format(str(self.path))
            if (mappable_bytes := _get_mappable_bytes(self._fd)) < budget:
                budget, advice = mappable_bytes, _ADDRESS_SPACE_ADVICE
            log = Log(self._fd, budget, is_durable, advice)
            self.log.close()
            self.log = log
            if is_durable:
                self._stop_event.clear()
                self._is_durable = True
                sync_thread = threading.Thread(
                    target=self._sync_periodically, args=(log,), daemon=True
                )
                with suppress(RuntimeError):  # Python 3.12.1 starts no thread once it is exiting
                    sync_thread.start()
                    self._sync_thread = sync_thread
        return self.log

    def commit(self, meta: bytes) -> None:
        """Commits the writer's transaction, as the next number, and syncs as the policy says."""
        log = self.get_writer()
        log.commit(log.committed + 1, meta)
        if self._is_durable and (self._fsync == "always" or not self._sync_thread):
            log.sync()

    def compact(self) -> bool:
        """A step of background compaction. An I/O error is left for the next write to raise."""
        try:
            return self.get_writer().compact()
        except OSError as error:
            self._failure = error
            return False

    def rewind(self) -> None:
        """Reloads the last commit from the file, after a failed transaction."""
        with suppress(OSError):  # the next writer begins with a sync of its own
            self._stop_syncing()
        self.log.close()
        self.log, self._failure = View(self._fd), None

    def close(self) -> None:
        with self._resources:
            self._resources.callback(self.log.close)
            self._stop_syncing()

    def _sync_periodically(self, log: Log) -> None:
        try:
            while not self._stop_event.wait(_SYNC_INTERVAL_SECONDS):
                log.sync()
        except OSError as error:
            self._failure = error

    def _stop_syncing(self) -> None:
        sync_thread, self._sync_thread = self._sync_thread, None
        is_durable, self._is_durable = self._is_durable, False
        if sync_thread:
            self._stop_event.set()
            sync_thread.join()
        if is_durable:
            self.get_writer().sync()

    def _choose_budget(self, fd: int) -> int:
        if self._budget:
            return self._budget
        file_system = os.fstatvfs(fd)
        free_bytes = file_system.f_bavail * file_system.f_frsize
        if is_in_memory(fd):
            free_bytes = (
                min(free_bytes, get_available_memory())
                if file_system.f_blocks
                else get_available_memory()
            )
        return max(_MIN_DEFAULT_BUDGET, os.fstat(fd).st_blocks * 512 + free_bytes // 2)

    def _create(self, file: Path) -> None:
        """Creates it under a temporary name, so that an empty log always means damage."""
        temporary_file = file.with_suffix(".new")
        with translate_no_space(), open(temporary_file, "wb", 0, opener=_open_owner_only) as opened:
            fd = opened.fileno()
            create(fd, min(self._choose_budget(fd), _get_mappable_bytes(fd)))
            os.fsync(opened)
        temporary_file.replace(file)
        for directory in (self.path, self.path.resolve().parent):
            with suppress(PermissionError), ExitStack() as stack:
                stack.callback(os.close, fd := os.open(directory, os.O_RDONLY))
                os.fsync(fd)
