"""The Python end of shim/messages.h."""

import re
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from cffi import FFI

_HEADER = Path(__file__).parent / "shim" / "messages.h"
_ffi: Any = FFI()
_ffi.cdef(re.sub(r"#(include|pragma) .*", "", _HEADER.read_text()))
_constants = _ffi.dlopen(None)
_FIXED_BYTES = _ffi.sizeof("struct rank_message")
_MAX_REASON_BYTES = 255

_create_enum: Any = IntEnum  # the members come from the header, where mypy cannot see them
RankKind = _create_enum("RankKind", _ffi.typeof("enum rank_message_kind").relements)
ALL_RANKS: int = _constants.ALL_RANKS
MAX_MESSAGE_BYTES: int = _FIXED_BYTES + _constants.MAX_COUNTS * _ffi.sizeof("struct channel_count")


class Channel(NamedTuple):
    """A communicator's collectives, or the sends from one of its ranks to another."""

    comm_key: int
    sender: int = ALL_RANKS
    receiver: int = ALL_RANKS


Counts = Mapping[Channel, int]


def _decode_field(value: Any) -> object:
    if isinstance(value, int):
        return value
    is_text = _ffi.typeof(value).item.cname == "char"
    return _ffi.string(value).decode(errors="replace") if is_text else bytes(list(value))


def _decode_fields(raw: Any, kind: Any) -> dict[str, Any]:
    body = getattr(raw, kind.name.lower(), None)
    return {} if body is None else {name: _decode_field(getattr(body, name)) for name in dir(body)}


_DEFAULTS = {kind: _decode_fields(_ffi.new("struct rank_message *"), kind) for kind in RankKind}


class RankMessage(SimpleNamespace):
    """Its other attributes are the fields of the union member that `kind` selects. They are zero
    or empty by default.
    """

    kind: Any
    comm_key: int
    counts: Counts

    def __init__(
        self, kind: Any, comm_key: int = 0, counts: Counts | None = None, **fields: object
    ) -> None:
        if unknown := fields.keys() - _DEFAULTS[kind]:
            raise TypeError(f"{kind.name} has no field {min(unknown)!r}")
        fields = _DEFAULTS[kind] | fields
        super().__init__(kind=kind, comm_key=comm_key, counts=counts or {}, **fields)

    def encode(self) -> bytes:
        counts = [(*channel, value) for channel, value in self.counts.items()]
        header = {"kind": self.kind, "comm_key": self.comm_key, "counts": counts}
        raw = _ffi.new("struct rank_message *", header)
        for name in _DEFAULTS[self.kind]:
            if isinstance(value := getattr(self, name), str):
                value = value.encode()[:_MAX_REASON_BYTES]
            setattr(getattr(raw, self.kind.name.lower()), name, value)
        return bytes(_ffi.buffer(raw))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        raw = _ffi.from_buffer("struct rank_message *", data)
        entries = _ffi.from_buffer("struct channel_count[]", data[_FIXED_BYTES:])
        counts = {
            Channel(each.comm_key, each.sender, each.receiver): each.value for each in entries
        }
        kind = RankKind(raw.kind)
        return cls(kind, raw.comm_key, counts, **_decode_fields(raw, kind))
