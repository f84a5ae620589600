"""Puts hooks into the code that a process loads. See docs/hooks.md."""

from concordia.supervisor.hooks.service import Hooks

__all__ = ["Hooks"]
