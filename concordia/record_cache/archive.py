"""Records of one size, by key, in a state directory. docs/kv.md has the format.

One thread accesses the log, and runs requests in order. An archive is a cache: a record that does
not fit or is damaged is a miss, never an error.
"""

import hashlib
import json
import os
import shutil
import struct
import threading
import time
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from concordia.log import (
    PAGE,
    PAGE_LIMIT,
    LogDamaged,
    LogError,
    LogFull,
    LogTooNew,
    StateDirectory,
    manifest,
)
from concordia.log.directory import LOG_NAME
from concordia.log.segments import is_in_memory
from concordia.log.store import MAX_SEGMENT
from concordia.memory import get_available_memory
from concordia.record_cache.pages import Bytes, Hasher, round_up_to_pages
from concordia.settings import Settings, resolve_state_path

FORMAT = 1
HEADER = struct.Struct("<32sQ32s")  # the key, the number of its commit, and the parent's key
NO_PARENT = bytes(32)
MAX_PENDING = 4  # records queued for the log; `put` blocks beyond this
_LOG_RESERVE = 1 << 20
_GROWTH_RESERVE = 4 * MAX_SEGMENT  # a log allocates whole segments, for data and for its journal
_MEMORY_RESERVE = 1 << 30  # on tmpfs, running out of memory kills a process instead of a write
_RANK_FIELD_SUFFIXES = "rank", "replica"  # identity fields that distinguish one engine's archives


def compute_digest(value: Any) -> bytes:
    """Returns the SHA-256 of `value` as canonical JSON."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).digest()


class Archive:
    """One of `rank_count` archives that share `budget` and the host's cores.

    Each `identity` has a directory of its own. `on_loss` is called with the key of each record that
    is evicted, damaged or could not be written.
    """

    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None,
        identity: Mapping[str, Any],
        size: int,
        budget: int | str | None = None,
        rank_count: int = 1,
        on_loss: Callable[[bytes], object] = lambda key: None,
    ) -> None:
        settings = Settings.for_state(budget=budget)
        root = resolve_state_path(state_dir, settings)
        root.mkdir(0o700, parents=True, exist_ok=True)
        self.size = size
        self._slot_pages = 1 + round_up_to_pages(size) // PAGE
        self._on_loss = on_loss
        self._read_thread_count = max(1, len(os.sched_getaffinity(0)) // rank_count)
        self._descriptor = {"identity": identity, "size": size}
        self.path = root / f"kv-{compute_digest(self._descriptor).hex()[:32]}"
        rank_budget = (settings.state_budget or _get_default_budget(root)) // rank_count
        if rank_budget < (min_bytes := 2 * self._slot_pages * PAGE + _LOG_RESERVE):
            raise ValueError(
                f"the budget leaves {rank_budget:,} bytes to each of {rank_count} ranks, and one "
                f"needs {min_bytes:,}: raise it, or use smaller chunks"
            )
        self._budget = rank_budget
        self._required_bytes = rank_count * (self._slot_pages * PAGE + _GROWTH_RESERVE)
        unused_logs = dict(self._find_unused_logs())
        self._unused_paths = list(unused_logs)
        if not self.path.exists():
            for path, reason in unused_logs.items():
                _warn_unused(path, f"is not used, since {reason}")
            self._reclaim_space()
        try:
            self._open(settings.fsync, rank_budget)
        except LogDamaged as error:  # as after power loss; it must not stop every restart
            self._warn(f"its log is recreated, since {error}")
            (self.path / LOG_NAME).unlink()
            self._open(settings.fsync, rank_budget)
        self._pending_semaphore = threading.Semaphore(MAX_PENDING)

    def put(
        self,
        key: bytes,
        record: Bytes,
        wait_until_ready: Callable[[], object] = lambda: None,
        parent: bytes = NO_PARENT,
    ) -> None:
        """Takes ownership of `record`, and writes it in the background after `wait_until_ready`.

        `parent` is the key of a record without which this one is useless: the previous chunk of
        its prefix. A record is evicted only after its children, and never to make space for one.
        """
        if record.shape != (self.size,):
            raise ValueError(f"a record has {self.size:,} bytes, not {record.nbytes:,}")

        def write() -> None:
            wait_until_ready()
            self._write(key, np.ascontiguousarray(record), parent)

        def write_or_report() -> None:
            self._run_update(write)
            if key not in self._slots:
                self._on_loss(key)

        self._pending_semaphore.acquire()
        try:
            future = self._executor.submit(write_or_report)
        except BaseException:  # the archive is closed
            self._pending_semaphore.release()
            raise
        future.add_done_callback(lambda _: self._pending_semaphore.release())

    def get(self, key: bytes, size: int | None = None) -> Bytes | None:
        """Returns the record or its first `size` bytes, verified, or None for a miss."""
        size = size or self.size
        pages = np.empty(round_up_to_pages(size), np.uint8)
        return None if self.read_into(key, pages).result() is None else pages[:size]

    def read_into(self, key: bytes, pages: Bytes, check: bool = True) -> Future[float | None]:
        """Fills `pages` in the background. The result is the seconds it took, or None for a miss.

        With `check=False` the pages are not verified, and the caller must detect damage.
        """
        return self._executor.submit(self._get, key, pages, check)

    def keys(self) -> list[bytes]:
        return self._executor.submit(lambda: list(self._slots)).result()

    def __contains__(self, key: bytes) -> bool:
        return self._executor.submit(lambda: key in self._slots).result()

    def drop(self, keys: Iterable[bytes]) -> None:
        key_list = list(keys)
        self._executor.submit(self._run_update, lambda: self._drop(key_list))

    def clear(self) -> None:
        self._executor.submit(self._run_update, lambda: self._drop(list(self._slots))).result()

    def flush(self) -> None:
        """Waits until every earlier `put` is committed or has failed."""
        self._executor.submit(lambda: None).result()

    def _find_unused_logs(self) -> Iterator[tuple[Path, str]]:
        """Yields this rank's closed logs that it cannot use, oldest first, with the reasons."""
        identity, logs = json.loads(json.dumps(self._descriptor["identity"])), []
        for file in self.path.parent.glob(f"kv-*/{LOG_NAME}"):
            with suppress(FileNotFoundError):  # another rank has just removed it
                logs.append((file.stat().st_mtime_ns, file.parent))
        for _, path in sorted(logs):
            with suppress(LogError, OSError), StateDirectory(path, write=False) as directory:
                meta = directory.manifest.meta or {}
                if meta.get("kv", FORMAT) > FORMAT:
                    yield path, f"it has format {meta['kv']}, newer than format {FORMAT}"
                    continue
                saved_identity = meta.get("identity", identity)
                names = sorted(
                    name
                    for name in identity | saved_identity
                    if identity.get(name) != saved_identity.get(name)
                )
                if names and not any(name.endswith(_RANK_FIELD_SUFFIXES) for name in names):
                    yield path, f"it differs in {', '.join(names)}"

    def _reclaim_space(self) -> None:
        """Removes unused logs, oldest first, while the file system has no space for a record."""
        for path in list(self._unused_paths):
            if _get_free_bytes(self.path.parent) >= self._required_bytes:
                return
            self._unused_paths.remove(path)
            with suppress(LogError, OSError), StateDirectory(path, write=False) as directory:
                if (directory.manifest.meta or {}).get("kv", FORMAT + 1) <= FORMAT:
                    shutil.rmtree(path)  # under the reader's lock, so no writer is opening it
                    _warn_unused(path, "is removed, since it is unused and its file system is full")

    def _open(self, fsync: str, budget: int) -> None:
        with ExitStack() as stack:
            directory = StateDirectory(self.path, fsync=fsync, budget=budget)
            self._directory = stack.enter_context(directory)
            self._hasher = Hasher(directory.log.seed, self.size)
            self._load()
            self._executor = stack.enter_context(ThreadPoolExecutor(1, "concordia-kv"))
            self.close = stack.pop_all().close

    def _load(self) -> None:
        meta = self._directory.manifest.meta or {"kv": FORMAT, "slots": 0}
        if "kv" not in meta:
            raise LogError(f"{str(self.path)!r} holds named state that is not KV")
        if meta["kv"] > FORMAT:
            raise LogTooNew.of(f"the KV in {str(self.path)!r}", meta["kv"], FORMAT)
        self._slot_count: int = meta["slots"]
        self._free_slots: list[int] = []
        self._parents: dict[bytes, bytes] = {}
        records = []
        header = np.empty(PAGE, np.uint8)
        for slot in range(self._slot_count):
            if not (is_intact := self._read(slot * self._slot_pages, header)):
                self._warn("a record is damaged")
            key, commit, parent = (
                HEADER.unpack_from(header.data) if is_intact else (b"", 0, NO_PARENT)
            )
            if commit:
                records.append((commit, key, slot))
                self._parents[key] = parent
            else:
                self._free_slots.append(slot)
        self._child_counts = Counter(self._parents.values())
        # The least recently used comes first.
        self._slots = OrderedDict((key, slot) for _, key, slot in sorted(records))

    def _get(self, key: bytes, pages: Bytes, check: bool) -> float | None:
        if key not in self._slots:
            return None
        start_time = time.perf_counter()
        if not self._read(self._slots[key] * self._slot_pages + 1, pages, check):
            self._warn("a record is damaged")
            self._run_update(lambda: self._drop([key]))
            self._on_loss(key)
            return None
        self._slots.move_to_end(key)
        return time.perf_counter() - start_time

    def _read(self, first_page: int, pages: Bytes, check: bool = True) -> bool:
        log, page_count = self._directory.log, len(pages) // PAGE
        log.read(
            np.arange(first_page, first_page + page_count, dtype=np.uint64),
            pages,
            self._read_thread_count,
        )
        return not check or self._hasher.matches(
            pages, log.get_fingerprints(first_page, page_count)
        )

    def _run_update(self, update: Callable[[], None]) -> None:
        """Turns errors into warnings, since a failing cache must not stop a server."""
        try:
            update()
            while self._directory.compact():
                pass
        except Exception as error:
            self._directory.rewind()
            self._load()
            self._warn(str(error))

    def _write(self, key: bytes, record: Bytes, parent: bytes) -> None:
        self._drop([key])
        if (
            self._directory.log.size + self._slot_pages * PAGE <= self._budget
        ):  # else it cannot grow
            self._reclaim_space()
        is_out_of_slots = (
            not self._free_slots and (self._slot_count + 1) * self._slot_pages > PAGE_LIMIT
        )
        if is_out_of_slots and not self._evict(parent):
            return
        log = self._directory.get_writer()
        slot = self._free_slots.pop() if self._free_slots else self._slot_count
        self._slot_count = max(self._slot_count, slot + 1)
        header = np.frombuffer(HEADER.pack(key, log.committed + 1, parent), np.uint8)
        page_numbers = np.arange(
            slot * self._slot_pages, (slot + 1) * self._slot_pages, dtype=np.uint64
        )
        while key not in self._slots:
            try:
                log.append(page_numbers[:1], *self._hasher.split_into_pages(header))
                log.append(page_numbers[1:], *self._hasher.split_into_pages(record))
                self._commit()
                self._slots[key], self._parents[key] = slot, parent
                self._child_counts[parent] += 1
            except LogFull:
                log.abort()
                if not self._slots:
                    raise
                if not self._evict(parent):
                    self._free_slots.append(slot)
                    return

    def _evict(self, parent: bytes) -> bool:
        """Evicts the least recently used record without children, for a new child of `parent`.

        Returns False if there is none, or if `parent` itself is no longer stored.
        """
        if parent != NO_PARENT and parent not in self._slots:
            return False
        leaves = (key for key in self._slots if not self._child_counts[key] and key != parent)
        if (key := next(leaves, None)) is None:
            return False
        self._drop([key])
        self._on_loss(key)
        return True

    def _drop(self, keys: list[bytes]) -> None:
        if slots := [self._slots.pop(key) for key in keys if key in self._slots]:
            for slot in slots:
                self._directory.get_writer().discard(slot * self._slot_pages, self._slot_pages)
            self._commit()
            self._free_slots += slots
            for parent in [self._parents.pop(key) for key in keys if key in self._parents]:
                self._child_counts[parent] -= 1
                if not self._child_counts[parent]:
                    del self._child_counts[parent]

    def _commit(self) -> None:
        meta = manifest.encode_meta({"kv": FORMAT, "slots": self._slot_count, **self._descriptor})
        self._directory.commit(manifest.encode(manifest.encode_regions([]), meta))

    def _warn(self, cause: str) -> None:
        message = f"some KV in {str(self.path)!r} is not protected: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _warn_unused(path: Path, description: str) -> None:
    warnings.warn(f"the KV in {str(path)!r} {description}", RuntimeWarning, stacklevel=1)


def _get_free_bytes(root: Path) -> int:
    usage, fd = shutil.disk_usage(root), os.open(root, os.O_RDONLY)
    try:
        if not is_in_memory(fd):
            return usage.free
    finally:
        os.close(fd)
    memory_bytes = get_available_memory() - _MEMORY_RESERVE
    return min(usage.free, memory_bytes) if usage.total else memory_bytes  # 0 means no size limit


def _get_default_budget(root: Path) -> int:
    """Existing logs count as free space, so that a restart does not shrink the budget."""
    used_bytes = sum(file.stat().st_blocks * 512 for file in root.glob("kv-*/*.log"))
    return (used_bytes + min(shutil.disk_usage(root).free, get_available_memory())) // 2
