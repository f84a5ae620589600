"""Step retry for SGLang: a plug-in that does nothing outside concordia-run."""

import sys

from concordia_retry import shim


def register_plugin() -> None:
    """SGLang calls this in each of its processes, and in a scheduler's before it takes a GPU."""
    if shim.is_loaded() and (module := sys.modules.get("sglang.srt.managers.scheduler")):
        from .plugin import install_hooks

        install_hooks(module.Scheduler)
