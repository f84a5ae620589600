"""The append-only page log, and the directory that makes it durable. See docs/log-format.md."""

from concordia.log.directory import StateDirectory
from concordia.log.errors import LogDamaged, LogError, LogFull, LogInUse, LogTooNew
from concordia.log.layout import PAGE, PAGE_LIMIT
from concordia.log.manifest import Entry, Manifest
from concordia.log.segments import Fill
from concordia.log.store import Log
from concordia.log.view import View

__all__ = [
    "PAGE",
    "PAGE_LIMIT",
    "Entry",
    "Fill",
    "Log",
    "LogDamaged",
    "LogError",
    "LogFull",
    "LogInUse",
    "LogTooNew",
    "Manifest",
    "StateDirectory",
    "View",
]
