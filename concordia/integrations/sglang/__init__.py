"""An SGLang HiCache back end that keeps pages in Concordia's log. See docs/integrations.md.

SGLang calls each rank's back end independently, so it stores replicas, not parity.
"""

# mypy: disable-error-code="import-not-found, misc"

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig

from concordia.integrations.engines import (
    compute_files_digest,
    get_callers,
    hash_parameters,
    observe_method,
)
from concordia.record_cache.archive import NO_PARENT, Archive, compute_digest

__all__ = ["ConcordiaStorage"]

# The scheduler's method that every update of the weights calls, with or without a new version.
_UPDATE_METHOD = "record_weight_version_change"
# The model's name has the KV's logical dtype in it, and keys have the adapter and the cache salt.
_IDENTITY_FIELDS = (
    "model_name",
    "is_mla_model",
    "tp_rank",
    "tp_size",
    "pp_rank",
    "pp_size",
    "attn_cp_rank",
    "attn_cp_size",
    "dp_rank",
)


class ConcordiaStorage(HiCacheStorage):
    requires_rank_local_backup = True  # a rank reads only its own log, even of replicated KV

    def __init__(self, config: HiCacheStorageConfig, options: Mapping[str, Any]) -> None:
        uses_unified_keys = config.unified_suffixes or config.unified_pool_plans
        extra = config.extra_config or {}
        if (
            uses_unified_keys
            or config.dcp_size > 1
            or config.kv_sharded_store
            or extra.get("interface_v1")
        ):
            raise ValueError(
                "Concordia's back end keeps whole pages by rank: it supports neither unified keys, "
                "decode context parallelism, KV cache sharding nor interface_v1"
            )
        self._config, self._extra = config, extra
        self._archive: Archive
        self._is_stopped = False

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config, page = self._config, mem_pool_host.get_dummy_flat_data_page()
        identity = {name: getattr(config, name) for name in _IDENTITY_FIELDS} | {
            "engine": "sglang",
            "dtype": str(page.dtype),
            "axes": mem_pool_host.layout,
            "tokens": mem_pool_host.page_size,
            "revision": self._extra.get("revision", ""),
        }
        scheduler = next(
            (caller for caller in get_callers() if hasattr(type(caller), _UPDATE_METHOD)), None
        )
        if weights := scheduler and _identify_served_weights(scheduler):
            identity["weights"] = weights
        elif not identity["revision"]:
            raise ValueError(
                f"Concordia cannot tell which weights {config.model_name!r} has: give its back end "
                "the option revision, and change it whenever they change"
            )
        observe_method(scheduler, _UPDATE_METHOD, self._stop)
        self._archive = Archive(
            self._extra.get("state_dir"),
            identity,
            page.nbytes,
            self._extra.get("budget"),
            config.tp_size * config.pp_size * config.attn_cp_size,
        )

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != "kv":
            raise ValueError(
                f"Concordia's back end keeps attention KV alone, not the pool {host_pool_name!s}"
            )
        super().register_mem_host_pool_v2(host_pool, host_pool_name)

    def exists(self, key: str) -> bool:
        return not self._is_stopped and compute_digest(key) in self._archive

    def get(
        self, key: str, target_location: Any = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        if self._is_stopped or (record := self._archive.get(compute_digest(key))) is None:
            return None
        if target_location is None:
            target_location = self.mem_pool_host.get_dummy_flat_data_page()
        page = torch.from_numpy(record).view(target_location.dtype)
        return target_location.copy_(page.view_as(target_location))

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self._save_page(key, value, NO_PARENT)

    def batch_get(
        self, keys: Sequence[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        targets = target_locations or [None] * len(keys)
        return [self.get(key, target) for key, target in zip(keys, targets, strict=True)]

    def batch_set(
        self,
        keys: Sequence[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        # A batch is consecutive pages of a prefix.
        parents = [NO_PARENT, *map(compute_digest, keys)][:-1]
        return all(self._save_page(*page) for page in zip(keys, values, parents, strict=True))

    def clear(self) -> None:
        self._archive.clear()

    def close(self) -> None:
        if hasattr(self, "_archive"):  # SGLang also closes a back end that failed to attach
            self._archive.close()

    def _save_page(self, key: str, page: torch.Tensor, parent: bytes) -> bool:
        if not self._is_stopped and not self.exists(key):
            self._archive.put(
                compute_digest(key), page.flatten().view(torch.uint8).numpy(), parent=parent
            )
        return self.exists(key)  # waits for the write, so SGLang may then reuse the page

    def _stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            message = (
                "the weights were updated, so Concordia keeps and loads no more KV until "
                "SGLang attaches its back end again"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _identify_served_weights(scheduler: Any) -> list[str | None] | None:
    """The hash covers only this rank's shard. The files or the commit cover the other ranks'."""
    if "weights" in getattr(getattr(scheduler, "weight_updater", None), "offload_tags", ()):
        return None  # their memory is unmapped
    config = scheduler.model_config
    source = compute_files_digest(config.model_path) or _find_hub_commit(
        config.model_path, config.revision
    )
    parameters = hash_parameters(scheduler.tp_worker.model_runner.model)
    return [parameters, source] if parameters or source else None


def _find_hub_commit(repository: str, revision: str | None) -> str | None:
    try:
        path = try_to_load_from_cache(repository, "config.json", revision=revision)
    except ValueError:  # not a repository's name, such as a URL
        return None
    return Path(path).parent.name if isinstance(path, str) else None
