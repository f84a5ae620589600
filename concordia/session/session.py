"""A program's named state, checkpointed to a directory.

The caller's thread starts each scan. One writer thread drains it into the log and commits, then
compacts until the next request. The caller accesses the log only while the writer is idle.
"""

import os
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Self

import numpy as np

from concordia.checkpoint.transfer import STAGING_PAGES
from concordia.errors import SessionError
from concordia.log import PAGE, Entry, Log, StateDirectory, manifest
from concordia.session import exit_status
from concordia.session.arrays import get_stream_handle
from concordia.session.region_group import RegionGroup
from concordia.session.regions import HandlerName, PageAllocator, PagedKV, Region, require_match
from concordia.settings import Settings, resolve_state_path
from jit_handlers.layout import SPAN_BYTES
from jit_handlers.scans import Words

_MIN_STAGING_BYTES = 2 * SPAN_BYTES
_MAX_STAGING_BYTES = 1 << 40
_MAX_ATTEMPTS = 16  # of one scan or restore, each of which a GPU fault may interrupt
_BYTES_PER_STEP = 1 << 20  # dirty bytes per mandatory compaction step, however busy the program is


def _require_exclusive_call[**Arguments, Result](
    method: Callable[Concatenate["Session", Arguments], Result],
) -> Callable[Concatenate["Session", Arguments], Result]:
    """Rejects a concurrent call, which could free scanned memory. A signal handler cannot wait."""

    @wraps(method)
    def guarded(session: "Session", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if session._call_lock.locked():
            raise SessionError(
                "another call on the session is in progress: in another thread, or interrupted"
            )
        with session._call_lock:  # unlike acquire() then try, it is safe against Ctrl-C
            return method(session, *args, **kwargs)

    return guarded


@dataclass(frozen=True)
class Committed:
    number: int
    dirty: dict[str, int]  # bytes of changed pages, for each region that has any

    @property
    def dirty_bytes(self) -> int:
        return sum(self.dirty.values())


class Checkpoint:
    """A checkpoint that is being written to the log."""

    def __init__(self) -> None:
        self._future: Future[Committed] = Future()
        self._is_reported = False
        self._failure_token: object = None
        exit_status.track_checkpoint(self._future)

    def done(self) -> bool:
        return self._future.done()

    def wait(self, timeout: float | None = None) -> Committed:
        """Returns once the checkpoint is committed. Raises its error, or TimeoutError."""
        self._future.exception(timeout)
        self._is_reported = True
        exit_status.clear_failure(self._failure_token)
        return self._future.result()

    def _fail(self, error: Exception) -> None:
        """A program that ends without closing its session has no next call to raise this."""
        self._failure_token = exit_status.record_failure(error)
        self._future.set_exception(error)

    def _wait_until_idle(self) -> None:
        """Waits, and raises the checkpoint's error unless `wait` has already raised it."""
        if not self._is_reported:
            self.wait()


class Session:
    """Named arrays that outlive their process. Use it from one thread at a time.

    `state_dir`, `fsync` and `budget` default to the CONCORDIA_* settings. `staging` is the bytes
    of changes that a checkpoint can hold in each memory without blocking the program.
    """

    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None = None,
        *,
        fsync: str | None = None,
        budget: int | str | None = None,
        staging: int = STAGING_PAGES * PAGE,
    ) -> None:
        settings = Settings.for_state(fsync=fsync, budget=budget)
        path = resolve_state_path(state_dir, settings)
        if isinstance(staging, str) or not _MIN_STAGING_BYTES <= staging <= _MAX_STAGING_BYTES:
            raise ValueError(f"staging is {staging!r}, not a number of bytes from 4 MiB to 1 TiB")
        self._staging_pages = int(staging) // PAGE
        self._settings = settings
        self._open_directory(path)
        self._regions: dict[str, Region] = {}
        self._page_allocator: PageAllocator | None = None
        self._groups: dict[int | None, RegionGroup] = {}
        self._region_manifest: str | None = None  # None until `_groups` tracks the current regions
        self._matches_log = True  # whether the groups' fingerprints describe the log's last commit
        self._writer = ThreadPoolExecutor(1, "concordia-writer")
        self._last_checkpoint: Checkpoint | None = None
        self._is_writer_requested = False  # tells the writer to stop compacting
        self._owner_pid: int | None = os.getpid()
        self._call_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def state_dir(self) -> Path:
        return self._directory.path

    @property
    @_require_exclusive_call
    def saved(self) -> dict[str, Entry]:
        """The last checkpoint's regions, with `dtype` and `shape`, to allocate before a restore."""
        self._wait_until_idle()
        return dict(self._saved)

    @property
    @_require_exclusive_call
    def saved_meta(self) -> dict[str, Any] | None:
        """The meta that `restore` would return."""
        self._wait_until_idle()
        return self._directory.manifest.meta

    @_require_exclusive_call
    def register(
        self, name: str, array: Any, handler: HandlerName | PagedKV = "fingerprint"
    ) -> None:
        """Registers `array` as a region. It must keep its address and be modified only in place."""
        self._wait_until_idle()
        if self._page_allocator is None:
            registered = (region.entry for region in self._regions.values())
            self._page_allocator = PageAllocator([*self._saved.values(), *registered])
        region = Region.create(name, array, handler, self._saved, self._page_allocator)
        if name in self._regions:
            raise ValueError(f"{name!r} is already registered: unregister it first")
        self._regions[name], self._region_manifest = region, None

    @_require_exclusive_call
    def unregister(self, name: str) -> None:
        """Excludes a region from later checkpoints, and drops the reference to its array."""
        self._wait_until_idle()
        if name not in self._regions:
            raise ValueError(f"{name!r} is not registered")
        region = self._regions.pop(name)
        self._region_manifest = None
        if group := self._groups.get(region.array.gpu):
            group.remove_region(name)

    @_require_exclusive_call
    def restore(self) -> dict[str, Any] | None:
        """Fills the regions in place from the last checkpoint and returns its meta, or None.

        The whole checkpoint is verified first, so an error leaves every array as it was.
        """
        self._wait_until_idle()
        meta = self._directory.manifest.meta
        if meta is None:
            return None
        require_match(self._regions, self._saved)
        self._retry_after_recovery(self._restore_groups)
        self._matches_log, self._has_unrestored_state = True, False
        return meta

    @_require_exclusive_call
    def checkpoint(
        self, meta: Mapping[str, Any] | None = None, *, stream: Any = None, audit: bool = True
    ) -> Checkpoint:
        """Saves all regions and `meta`, which is JSON, or nothing.

        Host regions are read during the call, and GPU regions in the order of `stream`: by default
        their library's current one. `audit` checks all of the immutable and paged regions for
        missed writes. With `audit=False`, each checkpoint checks only their next 8 MiB.
        """
        encoded_meta = manifest.encode_meta({} if meta is None else meta)
        stream_handle = None if stream is None else get_stream_handle(stream)
        self._wait_until_idle()
        if self._directory.removed:
            self._recreate_log()
        if self._has_unrestored_state:
            raise SessionError(
                f"{str(self.state_dir)!r} holds a checkpoint that this one would replace: "
                "call restore() first, or reset() to discard it"
            )
        region_manifest = self._retry_after_recovery(lambda: self._scan(stream_handle, audit))
        self._is_writer_requested = True
        pending = Checkpoint()
        self._writer.submit(self._write, manifest.encode(region_manifest, encoded_meta), pending)
        self._last_checkpoint = pending
        return pending

    @_require_exclusive_call
    def reset(self) -> None:
        """Discards the saved state, so that the next `restore`, in any run, returns None."""
        self._wait_until_idle()
        self._matches_log = False
        log = self._acquire_log()
        for entry in self._saved.values():
            log.discard(entry.first_page, entry.pages)
        self._directory.commit(b"")
        self._has_unrestored_state = False
        while log.compact(thorough=True):
            pass

    @_require_exclusive_call
    def close(self) -> None:
        """Waits for the last checkpoint, then syncs and unlocks the log."""
        if self._owner_pid != os.getpid():
            return
        self._owner_pid, self._is_writer_requested = None, True
        try:
            self._writer.shutdown()
            if self._last_checkpoint:
                self._last_checkpoint._wait_until_idle()
        finally:
            try:
                self._directory.close()
            finally:
                self._close_groups()
                self._regions.clear()

    def _restore_groups(self) -> None:
        self._prepare_groups()
        self._pause_writer()
        self._directory.log.verify()
        self._matches_log = False
        for group in self._groups.values():
            group.restore(self._directory.log)

    def _scan(self, stream_handle: int | None, audit: bool) -> str:
        """Does all of a checkpoint that reads the regions. Returns their manifest."""
        region_manifest = self._prepare_groups()
        if stream_handle is not None and len(self._groups.keys() - {None}) > 1:
            raise ValueError("a stream is for one GPU, and the regions are on several")
        self._matches_log = False
        # GPUs first: they scan while the host does.
        for gpu in sorted(self._groups, key=lambda gpu: gpu is None):
            self._groups[gpu].start(stream_handle, audit)
        for group in self._groups.values():
            group.save_overflow(self._acquire_log)
            group.drain_if_protected()
        return region_manifest

    def _has_stale_group(self) -> bool:
        return any(group.is_stale for group in self._groups.values())

    def _retry_after_recovery[Result](self, operation: Callable[[], Result]) -> Result:
        """concordia-run restores the regions after a GPU fault, but not the groups' own state."""
        for _ in range(_MAX_ATTEMPTS):
            if self._has_stale_group():
                self._matches_log = False
                self._wait_until_idle()
            try:
                result = operation()
            except Exception:
                if not self._has_stale_group():
                    raise
            else:
                if not self._has_stale_group():
                    return result
        raise SessionError(f"GPU faults have interrupted {_MAX_ATTEMPTS} attempts in a row")

    def _open_directory(self, path: Path) -> None:
        settings = self._settings
        self._directory = StateDirectory(path, fsync=settings.fsync, budget=settings.state_budget)
        try:
            saved = self._directory.manifest
        except BaseException:
            self._directory.close()
            raise
        self._saved = saved.regions
        # True for an earlier run's checkpoint that is not yet restored.
        self._has_unrestored_state = saved.meta is not None

    def _recreate_log(self) -> None:
        """Replaces a log that was unlinked. If that fails, the session is closed."""
        self._pause_writer()
        self._close_groups()
        self._owner_pid = None
        self._directory.close()
        self._open_directory(self.state_dir)
        if self._has_unrestored_state:  # the regions' page ranges are not those of this log
            self._directory.close()
            raise SessionError(f"another run has replaced the log in {str(self.state_dir)!r}")
        self._owner_pid, self._page_allocator = os.getpid(), None
        warnings.warn(
            f"the log in {str(self.state_dir)!r} was removed, so this checkpoint starts a new one",
            RuntimeWarning,
            stacklevel=4,
        )

    def _wait_until_idle(self) -> None:
        """Waits for the last checkpoint. If it failed, reloads the state from the log file."""
        if self._owner_pid != os.getpid():
            raise SessionError("the session is closed, or belongs to the process that forked this")
        if self._last_checkpoint:
            self._last_checkpoint._wait_until_idle()
        if not self._matches_log:
            self._pause_writer()
            self._close_groups()
            self._directory.rewind()
            self._saved, self._page_allocator = self._directory.manifest.regions, None
            self._matches_log = True

    def _pause_writer(self) -> None:
        self._is_writer_requested = True
        self._writer.submit(int).result()

    def _acquire_log(self) -> Log:
        self._pause_writer()
        return self._directory.get_writer()

    def _close_groups(self) -> None:
        self._region_manifest = None
        while self._groups:
            self._groups.popitem()[1].close()

    def _prepare_groups(self) -> str:
        """Adds each region to the group for its device. Returns the regions' manifest."""
        for name, region in self._regions.items():
            if region.has_moved():
                raise SessionError(
                    f"{name!r} has new storage or a new layout since it was registered: "
                    "change only its values, or unregister it and register it again"
                )
        if self._region_manifest is None:
            self._pause_writer()
            log = self._directory.log
            regions_by_device: dict[int | None, dict[str, Region]] = {}
            for name, region in self._regions.items():
                if region.entry.size:
                    regions_by_device.setdefault(region.array.gpu, {})[name] = region
            for gpu in self._groups.keys() - regions_by_device.keys():
                self._groups.pop(gpu).close()
            for gpu, regions in regions_by_device.items():
                if gpu not in self._groups:
                    self._groups[gpu] = RegionGroup(gpu, log.seed, self._staging_pages)
                self._groups[gpu].add_regions(regions, log)
            self._entries = {name: region.entry for name, region in self._regions.items()}
            self._page_counter = _RegionPageCounter(self._entries)
            self._region_manifest = manifest.encode_regions(self._entries.values())
        return self._region_manifest

    def _write(self, encoded_manifest: bytes, pending: Checkpoint) -> None:
        """Runs on the writer thread: commits, then compacts."""
        self._is_writer_requested = False
        try:
            committed = self._commit(encoded_manifest)
        except Exception as error:
            pending._fail(error)
            return
        pending._future.set_result(committed)
        step_count = 1 + committed.dirty_bytes // _BYTES_PER_STEP
        while self._directory.compact() and (
            (step_count := step_count - 1) > 0 or not self._is_writer_requested
        ):
            pass

    def _commit(self, encoded_manifest: bytes) -> Committed:
        log = self._directory.get_writer()
        pages = [part for group in self._groups.values() for part in group.finish(log)]
        if self._saved is not self._entries:
            for name, entry in self._saved.items():
                if self._entries.get(name) != entry:
                    log.discard(entry.first_page, entry.pages)
        self._directory.commit(encoded_manifest)
        self._saved, self._page_allocator = self._entries, None
        self._matches_log = True
        return Committed(log.committed, self._page_counter.count_bytes(pages))


class _RegionPageCounter:
    """Counts the bytes of log pages by the region that holds them."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        ordered = sorted(
            (entry.first_page, entry.name) for entry in entries.values() if entry.pages
        )
        self._starts = np.array([start for start, _ in ordered], np.uint64)
        self._names = [name for _, name in ordered]

    def count_bytes(self, pages: list[Words]) -> dict[str, int]:
        if not pages:
            return {}
        counts = np.bincount(self._starts.searchsorted(np.concatenate(pages), "right") - 1).tolist()
        return {
            self._names[index]: count_bytes * PAGE
            for index, count_bytes in enumerate(counts)
            if count_bytes
        }
