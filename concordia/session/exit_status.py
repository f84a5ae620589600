"""Makes a process exit with status 1 if a checkpoint failed and no call raised its error."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import weakref
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from concordia.events import print_message

_FAILURE_STATUS = 1

_futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
# Messages, because an exception's traceback would keep its session, and so the log's lock, alive.
_failure_messages: dict[object, str] = {}
_finalizers: list[multiprocessing.util.Finalize] = []


def track_checkpoint(future: Future[Any]) -> None:
    """Makes a `multiprocessing` child wait for `future`, since it may skip `atexit` handlers."""
    if multiprocessing.parent_process():
        _futures.add(future)
        if not _finalizers:
            _finalizers.append(multiprocessing.util.Finalize(None, _exit_child, exitpriority=-1000))


def record_failure(error: Exception) -> object:
    """Returns a token for `clear_failure`."""
    token = object()
    _failure_messages[token] = f"the last checkpoint was not saved: {error}"
    return token


def clear_failure(token: object) -> None:
    _failure_messages.pop(token, None)


def _report_failures() -> bool:
    has_failures = bool(_failure_messages)
    while _failure_messages:
        print_message(_failure_messages.popitem()[1])
    return has_failures


def _exit_child() -> None:
    _finalizers.clear()
    wait(list(_futures))
    if _report_failures():
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):  # None, broken or closed
                stream.flush()
        os._exit(_FAILURE_STATUS)


@atexit.register
def _set_exit_status() -> None:
    """Python ignores a handler's SystemExit, and `os._exit` would skip the remaining cleanup.

    So `exit(1)` becomes a C exit handler. glibc supports the nested call: it runs the remaining
    handlers, and uses the new status.
    """
    if not _finalizers and _report_failures():  # a pending finalizer sets the status itself
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(_FAILURE_STATUS), None)


def _clear_parent_state() -> None:
    for collection in (_futures, _failure_messages, _finalizers):
        collection.clear()


os.register_at_fork(after_in_child=_clear_parent_state)
