"""The hooked and declined sites of each kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    ENTRY = "entry"
    EXIT = "exit"
    BARRIER = "barrier"
    SPIN = "spin"  # a read, in a loop, of memory that others may write


@dataclass(frozen=True)
class Site:
    kind: Kind
    function: str
    line: int  # in the input
    declined: str | None = None


@dataclass(frozen=True)
class KernelReport:
    """A kernel's sites, with those of the device functions that it may call."""

    name: str
    sites: list[Site]  # hooked
    declined: list[Site]

    @classmethod
    def from_sites(cls, name: str, sites: Sequence[Site]) -> "KernelReport":
        hooked = [site for site in sites if not site.declined]
        return cls(name, hooked, [site for site in sites if site.declined])
