"""The adapters' exceptions."""


class StepFaultedError(Exception):
    """A GPU fault came while a step was in flight, so its output must be discarded."""


class OutputDamagedError(RuntimeError):
    """A fault overwrote an output, or memory from which it may have been computed."""


class RetryRefusedError(RuntimeError):
    """A retry could read memory that was not verified, restored or rewritten, or would not end."""


class ExplainedError(Exception):
    """Its message is complete for the user."""


class UnsupportedError(ExplainedError):
    """The engine uses a feature with which a recovery could give a wrong result."""


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, ExplainedError) else f"the adapter failed: {error!r}"
