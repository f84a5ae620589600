"""Helpers with which the serving engines' integrations identify weights and detect updates.

Neither engine's storage interface exposes the model, so it is found through the call stack.
"""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from concordia.parity.store.checksums import UnidentifiableError, identify_weights
from concordia.record_cache.archive import compute_digest


def get_callers() -> list[Any]:
    """Returns the distinct `self` of each method on the call stack, innermost first."""
    callers, frame = {}, inspect.currentframe()
    while frame := frame and frame.f_back:
        if (caller := frame.f_locals.get("self")) is not None:
            callers[id(caller)] = caller
    return list(callers.values())


def observe_method(target: object, name: str, callback: Callable[[], object]) -> None:
    """Calls `callback` before each call of the method `name`, if `target`'s class has one."""
    if not hasattr(type(target), name):
        return
    method = getattr(target, name)

    @wraps(method)
    def observed(*args: Any, **kwargs: Any) -> Any:
        callback()
        return method(*args, **kwargs)

    setattr(target, name, observed)


def hash_parameters(model: Any) -> str | None:
    """Returns None if they cannot be read. Buffers are left out, since some are workspaces."""
    try:
        return identify_weights(model.parameters())
    except UnidentifiableError:
        return None


def compute_files_digest(name: str, unchanged_since: float = math.inf) -> str | None:
    """Hashes the sizes and times of a local file, or of the files directly in a local directory.

    Returns None if `name` does not exist, or if a file changed after `unchanged_since`.
    """
    path = Path(name)
    if not path.exists():
        return None
    files = sorted(filter(Path.is_file, path.iterdir() if path.is_dir() else [path]))
    statuses = [(file.name, file.stat()) for file in files]
    if any(status.st_ctime > unchanged_since for _, status in statuses):
        return None
    return compute_digest(
        [
            (file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for file, status in statuses
        ]
    ).hex()
