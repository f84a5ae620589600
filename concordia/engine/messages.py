"""The supervisor's requests to an engine, and its replies. Each is one JSON datagram."""

import json
from dataclasses import asdict, dataclass
from typing import Self, get_args


@dataclass(frozen=True)
class Attach:
    """Sent with the chunk's descriptor."""

    first_page: int
    size: int


@dataclass(frozen=True)
class Detach:
    first_page: int


@dataclass(frozen=True)
class Prepare:
    barrier_id: int
    hold: bool
    log_limit: int  # bytes


@dataclass(frozen=True)
class Precopy:
    log_limit: int  # bytes


@dataclass(frozen=True)
class Commit:
    barrier_id: int


@dataclass(frozen=True)
class SetCoverage:
    hex_mask: str | None  # as a decimal integer, it could exceed Python's limit on digits


@dataclass(frozen=True)
class CompileKVHandler:
    """Sent with the descriptor that receives the cubin."""

    macros: dict[str, int]


@dataclass(frozen=True)
class ExportPageTable:
    """Sent with the descriptor that receives the table."""


@dataclass(frozen=True)
class Restore:
    pass


@dataclass(frozen=True)
class ClearLog:
    pass


@dataclass(frozen=True)
class Ping:
    pass


Request = (
    Attach
    | Detach
    | Prepare
    | Precopy
    | Commit
    | SetCoverage
    | CompileKVHandler
    | ExportPageTable
    | Restore
    | ClearLog
    | Ping
)
_REQUEST_TYPES: dict[str, type[Request]] = {each.__name__: each for each in get_args(Request)}


class InvalidRequestError(Exception):
    """The request has an unknown type, or the wrong fields."""


def encode_request(request: Request) -> bytes:
    return json.dumps([type(request).__name__, asdict(request)]).encode()


def decode_request(data: bytes) -> Request:
    try:
        name, fields = json.loads(data)
        return _REQUEST_TYPES[name](**fields)
    except (KeyError, TypeError, ValueError):
        raise InvalidRequestError(f"invalid engine request: {data[:100]!r}") from None


@dataclass
class PrepareResult:
    is_complete: bool = False  # it can be committed. For Precopy, it was not interrupted
    has_overflowed: bool = False  # the next attempt must hold the program until all pages are saved
    scanned_bytes: int = 0
    dirty_bytes: int = 0
    rescan_count: int = 0  # of scans that ran concurrently with the program
    drain_seconds: float = 0


@dataclass
class Reply:
    checkpoint: int = 0  # the barrier of the last commit
    prepare_result: PrepareResult | None = None
    is_log_full: bool = False  # the request failed, and the log has been cleared
    restored_bytes: int = 0
    compile_error: str | None = None
    error: str | None = None  # the engine exits after this reply
    is_permanent: bool = False  # a new engine would have the same `error`

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = json.loads(data)
        result = fields.pop("prepare_result")
        return cls(prepare_result=result and PrepareResult(**result), **fields)
