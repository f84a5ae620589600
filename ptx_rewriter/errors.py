"""The exceptions of this package."""


class PtxError(ValueError):
    """The input is not PTX, or exceeds a limit. The message names the line."""


class CheckpointError(ValueError):
    """A kernel cannot be checkpointed, or cannot continue from a saved state."""
