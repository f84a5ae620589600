"""The supervisor's end of shim/ipc/protocol.h."""

import mmap
import os
import re
import socket
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cffi import FFI

_HEADER = Path(__file__).parent / "shim" / "ipc" / "protocol.h"
_ffi: Any = FFI()
_ffi.cdef(re.sub(r"#(include|pragma) .*", "", _HEADER.read_text()))
_constants = _ffi.dlopen(None)

VERSION: int = _constants.PROTOCOL_VERSION
NO_DEVICE: int = _constants.NO_DEVICE
MIN_JOURNAL_BYTES: int = _constants.MIN_JOURNAL_BYTES
_create_enum: Any = IntEnum  # the members come from the header, where mypy cannot see them
Kind = _create_enum("Kind", _ffi.typeof("enum message_kind").relements)
State = _create_enum("State", _ffi.typeof("enum state").relements)
DrainMode = _create_enum("DrainMode", _ffi.typeof("enum drain_mode").relements)
PHASE_NAMES = [_ffi.typeof("enum phase").elements[i].lower() for i in range(_constants.PHASE_COUNT)]


class Descriptor:
    """A file descriptor that closes with its last reference, so threads can share it freely."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self) -> None:
        os.close(self.fd)


class Message(SimpleNamespace):
    """Its other attributes are the fields of the union member that `kind` selects."""

    kind: Any
    descriptor: Descriptor | None


def _decode_field(value: Any) -> object:
    if isinstance(value, int):
        return value
    if _ffi.typeof(value).item.cname == "char":
        return _ffi.string(value).decode(errors="replace")
    return bytes(list(value)) if _ffi.typeof(value).item.cname == "uint8_t" else list(value)


def receive_packet(connection: socket.socket, size: int) -> tuple[bytes, Descriptor | None]:
    """The data is empty once the peer has disconnected and all its packets have been read."""
    try:
        data, fds, _, _ = socket.recv_fds(connection, size, 1)
    except ConnectionResetError:  # the peer left packets unread; Linux reports that once, and first
        data, fds, _, _ = socket.recv_fds(connection, size, 1)
    return data, Descriptor(fds[0]) if fds else None


def receive_message(connection: socket.socket) -> Message | None:
    """Returns None once the peer has disconnected."""
    size = _ffi.sizeof("struct message")
    try:
        data, descriptor = receive_packet(connection, size)
    except OSError:
        return None
    if len(data) != size:
        return None
    raw = _ffi.from_buffer("struct message *", data)
    kind = Kind(raw.kind)
    body = getattr(raw, kind.name.lower(), None)
    names = [] if body is None else dir(body)
    fields = {name: _decode_field(getattr(body, name)) for name in names}
    return Message(kind=kind, descriptor=descriptor, **fields)


def send_message(
    connection: socket.socket, kind: Any, descriptor: Descriptor | None = None, **fields: int | str
) -> None:
    """Raises AttributeError for a field that `kind` lacks. It ignores a disconnected peer, which
    `receive_message` reports.
    """
    raw = _ffi.new("struct message *", {"kind": kind})
    for name, value in fields.items():
        body = getattr(raw, kind.name.lower())
        if isinstance(value, str):
            setattr(body, name, value.encode()[: len(getattr(body, name)) - 1])
        else:
            setattr(body, name, value)
    with suppress(OSError):
        socket.send_fds(connection, [_ffi.buffer(raw)], [descriptor.fd] if descriptor else [])


class SharedPage:
    """The memory through which the program's streams and the engine's synchronize."""

    SIZE = mmap.PAGESIZE

    def __init__(self, descriptor: Descriptor) -> None:
        os.ftruncate(descriptor.fd, self.SIZE)
        self.descriptor = descriptor
        self._page = _ffi.from_buffer("struct shared_page *", mmap.mmap(descriptor.fd, self.SIZE))
        self.address = int(_ffi.cast("uintptr_t", self._page))
        self.journal, self.costs = self._page.journal, self._page.costs

    @property
    def probe_count(self) -> int:
        return int(self._page.probe_count)

    @property
    def drain_mode(self) -> int:
        return int(self._page.drain_mode)

    @drain_mode.setter
    def drain_mode(self, drain_mode: int) -> None:
        self._page.drain_mode = drain_mode

    @property
    def is_page_table_exported(self) -> bool:
        return bool(self._page.is_page_table_exported)

    @is_page_table_exported.setter
    def is_page_table_exported(self, is_exported: bool) -> None:
        self._page.is_page_table_exported = is_exported

    def get_slot(self, barrier_id: int) -> Any:
        return self._page.slots[barrier_id % _constants.BARRIER_SLOTS]

    def get_word_address(self, barrier_id: int, word: str) -> int:
        return int(_ffi.cast("uintptr_t", _ffi.addressof(self.get_slot(barrier_id), word)))

    def abandon_barrier(self, barrier_id: int) -> None:
        slot = self.get_slot(barrier_id)
        if slot.released != barrier_id:
            slot.abandoned = barrier_id
            slot.arrived = slot.released = barrier_id


def read_address_ranges(descriptor: Descriptor) -> list[range]:
    """The `struct address_range`s in a file."""
    data = os.pread(descriptor.fd, os.fstat(descriptor.fd).st_size, 0)
    entries = _ffi.from_buffer("struct address_range[]", data)
    return [range(each.address, each.address + each.size) for each in entries]
