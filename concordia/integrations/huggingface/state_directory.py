"""The state root. Each integration uses a subdirectory, and leaves the root to the program."""

import os
from pathlib import Path

import torch

from concordia.session import SessionError
from concordia.settings import Settings, resolve_state_path

StateDirectoryPath = str | os.PathLike[str] | None


def create_state_root(state_dir: StateDirectoryPath) -> Path:
    root = resolve_state_path(state_dir, Settings.load(os.environ))
    root.mkdir(0o700, parents=True, exist_ok=True)
    return root


def require_one_rank() -> None:
    """Ranks that resumed from different steps would issue mismatched collectives."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():  # noqa: SIM102
        if distributed.get_world_size() > 1:
            raise SessionError("the Hugging Face integrations do not support several ranks")
