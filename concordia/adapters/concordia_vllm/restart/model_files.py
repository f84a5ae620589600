"""Detects that the files of a model or a LoRA adapter have changed."""

import os
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf", "config.json")

FileStats = list[tuple[str, int, int]]


def stat_model_files(name: str, revision: str | None = None) -> FileStats:
    """The path, size and modification time of each file of a model or a LoRA adapter."""
    path = Path(name)
    if not path.exists():
        try:
            cached = try_to_load_from_cache(
                name, "config.json", revision=revision
            ) or try_to_load_from_cache(name, "adapter_config.json", revision=revision)
        except ValueError:  # a URL
            return []
        if not isinstance(cached, str):
            return []
        path = Path(cached).parent
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    return [
        (os.path.realpath(each), (status := each.stat()).st_size, status.st_mtime_ns)
        for each in paths
        if each.name.endswith(_MODEL_SUFFIXES) and each.exists()
    ]
