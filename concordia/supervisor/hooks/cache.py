"""Caches the results of hooking. A key includes the source of the code that made the result."""

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

import ptx_rewriter
import sass_patch
from concordia import proprietary_libraries
from concordia.syscalls import create_memfd
from interpose.protocol import Descriptor
from jit_handlers.cache import FileCache
from sass_patch.errors import Buffer

MAX_BYTES = 4 << 30


class Entry(NamedTuple):
    metadata: dict[str, Any]
    file: Descriptor | None  # starts with the image
    size: int


def _copy_to_memfd(image: Buffer) -> Descriptor:
    copy = Descriptor(create_memfd("concordia-hooked"))
    with open(copy.fd, "wb", closefd=False) as file:
        file.write(image)
    return copy


@functools.cache
def _compute_source_digest() -> str:
    packages = (ptx_rewriter.__file__, sass_patch.__file__, __file__)
    sources = [file for each in packages for file in sorted(Path(each).parent.glob("*.py"))]
    return xxhash.xxh3_128_hexdigest(
        b"".join(map(Path.read_bytes, [*sources, Path(proprietary_libraries.__file__)]))
    )


class Cache:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._files = FileCache("hooks", max_bytes)

    def get(self, key: object) -> Entry | None:
        with suppress(OSError):
            if cached := self._files.open((_compute_source_digest(), key)):
                with cached.file as file:
                    size = cached.payload_size
                    descriptor = Descriptor(os.dup(file.fileno())) if size else None
                return Entry(cached.metadata, descriptor, size)
        return None

    def put(self, key: object, metadata: dict[str, Any], image: Buffer = b"") -> Entry:
        with suppress(OSError):
            self._files.store((_compute_source_digest(), key), metadata, image)
        return self.get(key) or Entry(
            metadata, _copy_to_memfd(image) if image else None, len(image)
        )
