"""Checksummed files that keep compiled and hooked code between runs. Any failure is a miss.

A file is named by the digest of its key. It holds the payload, a line feed, JSON metadata, and the
XXH3-128 of all that. Other processes may map it, so it is replaced or removed, never modified.
"""

import json
import mmap
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

_DIGEST_BYTES = 16


class CachedFile(NamedTuple):
    metadata: dict[str, Any]
    file: BinaryIO  # starts with the payload; the caller closes it
    payload_size: int


def get_cache_directory() -> Path:
    """Raises FileNotFoundError if neither XDG_CACHE_HOME nor HOME gives an absolute path."""
    base_path = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    if not Path(base_path).is_absolute():
        raise FileNotFoundError(
            f"cache path {base_path!r} is not absolute: set XDG_CACHE_HOME or HOME"
        )
    return Path(base_path, "concordia")


class FileCache:
    """A subdirectory of the cache directory. The `repr` of a key must cover all inputs."""

    def __init__(self, name: str, max_bytes: int) -> None:
        self._name, self._max_bytes = name, max_bytes

    def open(self, key: object) -> CachedFile | None:
        with suppress(OSError, ValueError), ExitStack() as stack:
            file = stack.enter_context(self._get_path(key).open("rb"))
            fd = file.fileno()
            data = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            digest = xxhash.xxh3_128_digest(memoryview(data)[:-_DIGEST_BYTES])
            # The payload is executable code, so the file must be this user's own.
            if data[-_DIGEST_BYTES:] == digest and os.fstat(fd).st_uid == os.geteuid():
                with suppress(OSError):
                    os.utime(fd)  # for the eviction order
                payload_size = data.rfind(b"\n", 0, len(data) - _DIGEST_BYTES)
                metadata = json.loads(data[payload_size:-_DIGEST_BYTES])
                stack.pop_all()
                return CachedFile(metadata, file, payload_size)
        return None

    def store(self, key: object, metadata: dict[str, Any], payload: Any) -> None:
        """`payload` is any bytes-like object."""
        data = b"\n".join([payload, json.dumps(metadata).encode()])
        with suppress(OSError):
            root, path = get_cache_directory(), self._get_path(key)
            root.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as directory:
                with (temporary_path := Path(directory, "entry")).open("wb") as file:
                    file.writelines([data, xxhash.xxh3_128_digest(data)])
                temporary_path.replace(path)
            self._evict_files(path.parent)

    def _get_path(self, key: object) -> Path:
        return get_cache_directory() / self._name / xxhash.xxh3_128_hexdigest(repr(key).encode())

    def _evict_files(self, directory: Path) -> None:
        """Removes the least recently used files beyond `max_bytes`."""
        statuses = {path: path.stat() for path in directory.iterdir()}
        total_bytes = 0
        for path, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime):
            total_bytes += status.st_blocks * 512
            if total_bytes > self._max_bytes:
                path.unlink(missing_ok=True)
