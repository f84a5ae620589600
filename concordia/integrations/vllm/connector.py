"""vLLM's calls, passed to a planner in the scheduler and to a block store in each worker.

vLLM ends all workers when one dies, so this stores replicas, not parity. Loads are declared
asynchronous: no forward pass, and no other request, then sees a block before it is loaded.
"""

# mypy: disable-error-code="import-not-found, misc"

import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.logger import init_logger

from concordia.integrations.engines import get_callers, observe_method
from concordia.integrations.vllm.config import (
    Options,
    compute_identity,
    get_layer_specs,
    require_support,
)
from concordia.integrations.vllm.planner import Planner
from concordia.integrations.vllm.weights import WeightMonitor
from concordia.record_cache.blocks import BlockStore, Chunk

_logger = init_logger("vllm.concordia")  # vLLM shows only loggers under its own name


@dataclass
class StoredChunks(base.KVConnectorHandshakeMetadata):
    keys: list[bytes]


@dataclass
class StepMetadata(base.KVConnectorMetadata):
    loads: dict[str, list[Chunk]]
    saves: list[Chunk]
    reset_count: int  # of vLLM's prefix cache, which a program resets when it replaces weights


@dataclass
class LostChunks(base.KVConnectorWorkerMetadata):
    keys: list[bytes]
    have_weights_changed: bool

    def aggregate(self, other: "LostChunks") -> "LostChunks":
        return LostChunks(
            self.keys + other.keys, self.have_weights_changed or other.have_weights_changed
        )


class ConcordiaConnector(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        require_support(vllm_config, kv_cache_config)
        self._options = Options.from_config(vllm_config)
        self._block_tokens: int = get_layer_specs(kv_cache_config)[0].block_size
        self._blocks_per_chunk = self._options.count_blocks_per_chunk(self._block_tokens)
        self._planner: Planner
        self._reset_count = 0
        self._store: BlockStore
        self._weights: WeightMonitor
        self._lost_keys: deque[bytes] = deque()  # the log's thread adds to it
        self._loaded_request_ids: set[str] = set()
        self._failed_blocks: set[int] = set()

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a save that is dropped is only a later miss

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._create_planner(kv_cache_manager)

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        """vLLM 0.26 calls only this, from its scheduler's constructor."""
        if hasattr(base.KVConnectorBase_V1, "bind_kv_cache_manager"):
            return
        scheduler = next(each for each in get_callers() if hasattr(each, "kv_cache_manager"))
        self._create_planner(scheduler.kv_cache_manager)
        # Unless this is set, its block hashes start from random bytes, and no saved key matches
        # after a restart. It hashes the text; to Python, "random" means the same as unset.
        os.environ.setdefault("PYTHONHASHSEED", "random")

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, StoredChunks]) -> None:
        self._planner.set_stored_keys(stored_chunks.keys for stored_chunks in metadata.values())

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._planner.count_loadable_tokens(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.schedule_loads(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        saves = self._planner.take_saves(scheduler_output.num_scheduled_tokens)
        return StepMetadata(self._planner.take_loads(), saves, self._reset_count)

    def update_connector_output(self, connector_output: Any) -> None:
        if lost_chunks := connector_output.kv_connector_worker_meta:
            self._planner.remove_chunks(lost_chunks.keys)
            if lost_chunks.have_weights_changed:
                self._stop("the weights may have changed")

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._planner.remove_request(request)
        return False, None

    def reset_cache(self) -> bool:
        self._stop(
            "after a reset of the cache, the weights may not be those that it would start with"
        )
        return True

    def _create_planner(self, kv_cache_manager: Any) -> None:
        (manager_type,) = (
            type(manager) for manager in kv_cache_manager.coordinator.single_type_managers
        )
        if manager_type.__name__ != "FullAttentionManager":  # others free blocks during a request
            raise ValueError(
                f"Concordia's connector needs full attention, not {manager_type.__name__}"
            )
        self._planner = Planner(kv_cache_manager, self._block_tokens, self._blocks_per_chunk)
        observe_method(kv_cache_manager, "reset_prefix_cache", self._count_reset)

    def _stop(self, reason: str) -> None:
        if not self._planner.is_stopped:
            _logger.warning(
                "Concordia keeps and loads no more KV until vLLM starts again: %s", reason
            )
        self._planner.is_stopped = True

    def _count_reset(self) -> None:
        self._reset_count += 1

    # In each worker.

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        config, options, names = self._vllm_config, self._options, sorted(kv_caches)
        self._weights = WeightMonitor()
        parameter_digest = self._weights.initial_digest
        identity = compute_identity(
            config, self._kv_cache_config, names, options.revision, parameter_digest
        )
        self._store = BlockStore(
            options.state_dir,
            identity | {"release": vllm.__version__, "rank": config.parallel_config.rank},
            [self._view_by_block(kv_caches[name]) for name in names],
            self._blocks_per_chunk,
            options.budget,
            config.parallel_config.world_size,
            self._lost_keys.append,
        )

    def get_handshake_metadata(self) -> StoredChunks:
        keys = self._store.archive.keys()
        _logger.info("Concordia has %d chunks of KV in %s", len(keys), self._store.archive.path)
        return StoredChunks(keys)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        step = self._get_connector_metadata()
        for name, chunks in step.loads.items():
            is_usable = self._weights.verify_weights(step.reset_count)
            if missing := chunks[self._store.load(chunks) if is_usable else 0 :]:
                self._lost_keys.append(missing[0].key)
                self._failed_blocks.update(*(chunk.blocks for chunk in missing))
            self._loaded_request_ids.add(name)

    def wait_for_save(self) -> None:
        """Comes after the whole forward pass, even one that is a graph's replay."""
        step = self._get_connector_metadata()
        for chunk in step.saves:
            if self._weights.verify_weights(step.reset_count):
                self._store.save(chunk)
            else:
                self._lost_keys.append(chunk.key)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Unused: chunks are transferred for all layers at once."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Unused: chunks are transferred for all layers at once."""

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        loaded_request_ids, self._loaded_request_ids = self._loaded_request_ids, set()
        return None, loaded_request_ids

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed_blocks, self._failed_blocks = self._failed_blocks, set()
        return failed_blocks

    def build_connector_worker_meta(self) -> LostChunks | None:
        keys = [self._lost_keys.popleft() for _ in range(len(self._lost_keys))]
        return LostChunks(keys, self._weights.has_changed) if keys else None

    def shutdown(self) -> None:
        if hasattr(self, "_store"):
            self._store.archive.close()

    def _view_by_block(self, layer: torch.Tensor) -> torch.Tensor:
        """A layer is [blocks, heads, tokens, channels], but a kernel's blocks may be smaller."""
        if layer.dim() != 4 or self._block_tokens % layer.shape[2]:
            raise ValueError(
                f"Concordia's connector does not support KV of shape {tuple(layer.shape)}"
            )
        return layer.unflatten(0, (-1, self._block_tokens // layer.shape[2]))
