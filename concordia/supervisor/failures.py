"""The reason that an `unprotected` event gives for an unexpected exception in the supervisor."""

from pathlib import Path


def describe_failure(error: BaseException) -> str:
    """Includes the innermost frame, because stderr is the program's and gets no traceback."""
    location, traceback = "", error.__traceback__
    while traceback:
        location = f" at {Path(traceback.tb_frame.f_code.co_filename).name}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return f"the supervisor failed: {error!r}{location}"
