"""The directory for a command's named state, if the user has chosen none.

Its launcher and supervisor hold a lock on a file beside it. A process id would not say whether they
are alive: a pod's /dev/shm outlasts its containers, and in each of them the launcher is PID 1.
A lock file that is not empty marks the retained state of a failed run, from its modification time.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from concordia.commands.descendants import RunMarker
from concordia.events import Events
from concordia.scratch import SHARED_MEMORY_DIRECTORY

Ending = Literal["success", "failure"]  # a run that was stopped counts as failed

_LOCK_SUFFIX = ".lock"
_RETENTION_HOURS = 24
_MAX_RETAINED_SHARE = 0.25  # of /dev/shm


class DefaultState:
    """A unique path. The first Session creates it, as whichever user the command runs as."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._prefix = f"concordia-state-{os.geteuid()}-"
        self._held_lock = ExitStack()  # until the process exits
        while True:
            run_id = os.urandom(16).hex()
            self.path = SHARED_MEMORY_DIRECTORY / f"{self._prefix}{run_id}"
            try:
                lock = _acquire_lock(_get_lock_path(self.path), os.O_CREAT | os.O_EXCL)
                self._held_lock.enter_context(lock)
            except BlockingIOError:  # another run took it for a leftover
                continue
            except OSError:  # with no space in /dev/shm, only a Session has cause to fail
                pass
            break
        self.marker = RunMarker(run_id)

    def release(self, ending: Ending) -> None:
        """Call once the run has no process left."""
        self._release_directory(self.path, ending)

    def collect_leftovers(self, chosen_directory: Path | None) -> None:
        """Releases the directories of killed runs, and removes retained ones that are too old or
        too large. One that holds `chosen_directory` becomes the user's.
        """
        modification_times = {}
        for lock_path in SHARED_MEMORY_DIRECTORY.glob(f"{self._prefix}*{_LOCK_SUFFIX}"):
            with suppress(OSError):
                modification_times[lock_path] = lock_path.lstat().st_mtime
        retained_bytes = 0
        for lock_path in sorted(modification_times, key=lambda path: -modification_times[path]):
            directory = lock_path.with_suffix("")
            with suppress(OSError, ValueError), _acquire_lock(lock_path):
                if chosen_directory and chosen_directory.resolve().is_relative_to(
                    directory.resolve()
                ):
                    lock_path.unlink()
                elif lock_path.stat().st_size:
                    retained_bytes += self._apply_retention(directory, retained_bytes)
                elif not RunMarker(directory.name.removeprefix(self._prefix)).find_processes():
                    self._release_directory(directory, "failure")

    def _apply_retention(self, directory: Path, newer_bytes: int) -> int:
        """Returns the bytes that `directory` still takes."""
        byte_count = sum(path.lstat().st_blocks * 512 for path in directory.rglob("*"))
        file_system = os.statvfs(SHARED_MEMORY_DIRECTORY)
        max_bytes = _MAX_RETAINED_SHARE * file_system.f_blocks * file_system.f_frsize
        if _is_in_use(directory):
            return byte_count
        if not directory.exists():
            _remove_directory(directory)
        elif time.time() - _get_lock_path(directory).stat().st_mtime > _RETENTION_HOURS * 3600:
            self._remove_state(directory, f"its run failed over {_RETENTION_HOURS} hours ago")
        elif 0 < max_bytes < newer_bytes + byte_count:
            self._remove_state(
                directory, f"failed runs hold over a quarter of {SHARED_MEMORY_DIRECTORY}"
            )
        else:
            return byte_count
        return 0

    def _release_directory(self, directory: Path, ending: Ending) -> None:
        if _is_in_use(directory):
            return
        if ending == "success" or not _has_checkpoint(directory):
            _remove_directory(directory)
        else:
            with suppress(OSError):
                os.truncate(_get_lock_path(directory), 1)
            self._events.emit("state_kept", path=str(directory))

    def _remove_state(self, directory: Path, reason: str) -> None:
        _remove_directory(directory)
        self._events.emit("state_removed", path=str(directory), reason=reason)


def _get_lock_path(directory: Path) -> Path:
    return directory.with_suffix(_LOCK_SUFFIX)


@contextmanager
def _acquire_lock(path: Path, flags: int = 0, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Raises BlockingIOError if another process has the lock, or had it and removed `path`."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600)
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
        if not os.fstat(fd).st_nlink:
            raise BlockingIOError
        yield
    finally:
        os.close(fd)


def _is_in_use(directory: Path) -> bool:
    """A log's writer locks its directory. It may be in another PID namespace, or another run."""
    for subdirectory, _, _ in directory.walk():
        try:
            with _acquire_lock(subdirectory, mode=fcntl.LOCK_SH):
                pass
        except BlockingIOError:
            return True
        except OSError:
            continue
    return False


def _has_checkpoint(directory: Path) -> bool:
    """A log that cannot be read counts as one."""
    if not os.access(directory, os.F_OK):
        return False
    from concordia.log import LogError, StateDirectory  # NumPy is kept off the start-up path
    from concordia.log.directory import LOG_NAME

    try:
        for log_path in directory.rglob(LOG_NAME):
            with StateDirectory(log_path.parent, write=False) as state:
                if state.log.committed:
                    return True
    except (LogError, OSError):
        return True
    return False


def _remove_directory(directory: Path) -> None:
    if os.access(directory, os.F_OK):
        import shutil  # kept off the start-up path

        shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        _get_lock_path(directory).unlink()
