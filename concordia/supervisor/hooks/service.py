"""Handles a shim's hook requests. Any failure rejects the request, and the original image loads."""

import mmap
import os
import stat
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import xxhash

from concordia.errors import RequestRejectedError
from concordia.supervisor.hooks import patching, provenance
from concordia.supervisor.hooks.cache import Cache, Entry
from concordia.supervisor.shim import Shim
from interpose.protocol import Descriptor, Kind, Message
from sass_patch.errors import Buffer
from sass_patch.hooks import TESTED_ARCHITECTURES, Level

_HOOK_TIMEOUT_SECONDS = 60.0  # how long a module load waits for its hooks


class Hooks:
    def __init__(self, shim: Shim, architecture: int, level: Level) -> None:
        self._shim, self._architecture, self._level = shim, architecture, level
        self._cache = Cache()
        self._provenance_results: dict[object, Entry] = {}  # each load checks several files
        if architecture not in TESTED_ARCHITECTURES:
            shim.emit("no_hooks", reason=f"they have not been tried in sm_{architecture} code")

    def handle_message(self, message: Message) -> None:
        """Does not block, because the reader thread also handles checkpoint messages."""
        if message.kind == Kind.HOOKED:
            self._report_load(message)
        elif not message.descriptor:
            self._shim.send_rejection("its file cannot be opened")
        elif message.kind == Kind.MAY_HOOK and (
            cached := self._provenance_results.get(self._get_file_key(message, message.descriptor))
        ):
            self._send_entry(cached)
        else:
            descriptor = message.descriptor
            self._shim.start_thread("hooks", lambda: self._reply_with_timeout(message, descriptor))

    def _report_load(self, load: Message) -> None:
        fields = {"file": load.path or None, "ms": round(load.duration_ns / 1e6, 3)}
        if load.kernel_count:
            self._shim.emit("hooked", **fields, kernels=load.kernel_count)
        else:
            self._shim.emit("not_hooked", **fields, reason=load.reason)

    def _reply_with_timeout(self, request: Message, descriptor: Descriptor) -> None:
        entry: Future[Entry] = Future()

        def handle_request() -> None:
            try:
                handler = self._check_file if request.kind == Kind.MAY_HOOK else self._hook_image
                entry.set_result(handler(request, descriptor))
            except Exception as error:
                entry.set_exception(error)

        self._shim.start_thread("hooks", handle_request)
        try:
            self._send_entry(entry.result(_HOOK_TIMEOUT_SECONDS))
        except TimeoutError:
            self._shim.send_rejection(f"hooking it timed out after {_HOOK_TIMEOUT_SECONDS:g} s")
        except Exception as error:
            self._shim.send_rejection(f"it cannot be hooked: {error}")

    def _send_entry(self, entry: Entry) -> None:
        if "refusal" in entry.metadata:
            self._shim.send_rejection(entry.metadata["refusal"])
        else:
            self._shim.send_reply(entry.file, size=entry.size, **entry.metadata)

    def _get_or_create(
        self, key: object, create: Callable[[], tuple[dict[str, Any], Buffer]]
    ) -> Entry:
        try:
            return self._cache.get(key) or self._cache.put(key, *create())
        except RequestRejectedError as error:
            return self._cache.put(key, {"refusal": str(error)})

    @staticmethod
    def _get_file_key(request: Message, file: Descriptor) -> object:
        status = os.fstat(file.fd)
        identity = status.st_ino, status.st_size, status.st_mtime_ns
        return request.path, request.is_caller, identity

    def _check_file(self, request: Message, file: Descriptor) -> Entry:
        def check_file() -> tuple[dict[str, Any], Buffer]:
            if not stat.S_ISREG(os.fstat(file.fd).st_mode):
                raise RequestRejectedError("it is not in a regular file")
            provenance.check_provenance(
                request.path, Path(f"/proc/self/fd/{file.fd}"), request.is_caller
            )
            return {}, b""

        key = self._get_file_key(request, file)
        self._provenance_results[key] = self._get_or_create(key, check_file)
        return self._provenance_results[key]

    def _hook_image(self, request: Message, original: Descriptor) -> Entry:
        image = memoryview(mmap.mmap(original.fd, request.size, prot=mmap.PROT_READ))
        options = self._architecture, request.control_word_address, self._level

        def hook() -> tuple[dict[str, Any], Buffer]:
            hooked = patching.hook_image(image, *options)
            return {"kernel_count": hooked.kernel_count, "is_ptx": hooked.is_ptx}, hooked.image

        return self._get_or_create((xxhash.xxh3_128_hexdigest(image), options), hook)
