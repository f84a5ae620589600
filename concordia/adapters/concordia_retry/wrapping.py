"""Wraps the functions and methods of a serving engine."""

import functools
from collections.abc import Callable
from typing import Any


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original function, and then the call's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call_wrapper)
