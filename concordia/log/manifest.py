"""The manifest in each commit of named state: the regions' page ranges and the program's meta."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from concordia.log.errors import LogDamaged, LogTooNew
from concordia.log.layout import PAGE

FORMAT = 1
MAX_META_BYTES = 64 << 20


@dataclass(frozen=True)
class Entry:
    """A region's bytes, in C order, fill consecutive pages. Zeros pad the last."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    first_page: int

    @property
    def pages(self) -> int:
        return -(-self.size // PAGE)


@dataclass(frozen=True)
class Manifest:
    regions: dict[str, Entry]
    meta: dict[str, Any] | None  # None if there is no checkpoint


def encode_regions(entries: Iterable[Entry]) -> str:
    return json.dumps([asdict(entry) for entry in entries], separators=(",", ":"))


def encode_meta(meta: Mapping[str, Any]) -> str:
    if not isinstance(meta, Mapping):
        raise TypeError(f"a checkpoint's meta must be a dict, not a {type(meta).__name__}")
    try:
        text = json.dumps(dict(meta), separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"a checkpoint's meta must be JSON: {error}") from None
    if len(text) > MAX_META_BYTES:
        raise ValueError(f"a checkpoint's meta is over {MAX_META_BYTES} bytes: use a region")
    _check_keys(meta)
    return text


def _check_keys(value: object) -> None:
    """JSON would convert other keys to strings, so the meta would not round-trip."""
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"a checkpoint's meta must have strings for keys, not {key!r}")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float | str):
                _check_keys(item)


def encode(regions: str, meta: str) -> bytes:
    """`regions` and `meta` are encoded separately, because `regions` rarely changes."""
    return f'{{"format":{FORMAT},"regions":{regions},"meta":{meta}}}'.encode()


def decode(data: bytes) -> Manifest:
    if not data:
        return Manifest({}, None)
    try:
        fields = json.loads(data)
        if fields["format"] > FORMAT:
            raise LogTooNew.of("the named state", fields["format"], FORMAT)
        entries = [
            Entry(**region | {"shape": tuple(region["shape"])}) for region in fields["regions"]
        ]
        return Manifest({entry.name: entry for entry in entries}, fields["meta"])
    except (ValueError, TypeError, KeyError):
        raise LogDamaged("the log's last commit does not describe named state") from None
