"""Engine restart's exceptions."""

from concordia_retry.errors import ExplainedError


class RestartRefusedError(ExplainedError, RuntimeError):
    """A new engine would differ from the one that died, or engines keep dying."""
