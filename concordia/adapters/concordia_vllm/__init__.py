"""Step retry and engine restart for vLLM: a plug-in that does nothing outside concordia-run."""

from concordia_retry import shim, supervisor


def register_plugin() -> None:
    """vLLM calls this in each of its processes, before it takes a GPU."""
    if shim.is_loaded():
        from .plugin import install_hooks

        install_hooks()
    if supervisor.is_available():
        from .restart import install_restart_hooks

        install_restart_hooks()
