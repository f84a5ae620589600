"""Concordia recovers a CUDA program from a GPU fault, and its named state from a crash."""

import importlib

TYPE_CHECKING = False  # avoids importing typing in concordia-run
if TYPE_CHECKING:
    from concordia.log import LogDamaged, LogError, LogFull, LogInUse, LogTooNew
    from concordia.session import (
        Checkpoint,
        Committed,
        MissedWrite,
        PagedKV,
        RegionMismatch,
        Session,
        SessionError,
    )
    from concordia.session.job import JobSession
    from concordia.session.resident import OperatorRefused, Worker

__all__ = [
    "Checkpoint",
    "Committed",
    "JobSession",
    "LogDamaged",
    "LogError",
    "LogFull",
    "LogInUse",
    "LogTooNew",
    "MissedWrite",
    "OperatorRefused",
    "PagedKV",
    "RegionMismatch",
    "Session",
    "SessionError",
    "Worker",
]


def __getattr__(name: str) -> object:
    """Imports on first use, since concordia-run starts from this package and needs no NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = "log" if name.startswith("Log") else "session"
    if name in ("OperatorRefused", "Worker"):
        module_name = "session.resident"
    elif name == "JobSession":  # it needs torch
        module_name = "session.job"
    return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
