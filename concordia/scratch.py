"""The directory for temporary files."""

from pathlib import Path

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


def get_scratch_root() -> Path:
    """The usual temporary directory. A container with a read-only root may have only /dev/shm."""
    import tempfile  # kept off concordia-run's start-up path

    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:
        return SHARED_MEMORY_DIRECTORY
