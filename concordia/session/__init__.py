"""Named arrays that are checkpointed to a log and restored after a crash. See docs/session.md."""

from concordia.errors import SessionError
from concordia.session.errors import MissedWrite, RegionMismatch
from concordia.session.regions import PagedKV
from concordia.session.session import Checkpoint, Committed, Session

__all__ = [
    "Checkpoint",
    "Committed",
    "MissedWrite",
    "PagedKV",
    "RegionMismatch",
    "Session",
    "SessionError",
]
