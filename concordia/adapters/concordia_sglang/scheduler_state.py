"""Drops and rebuilds the state that SGLang's scheduler keeps in GPU memory.

A request's row of `req_to_token`, its sampling parameters and its penalties are written when it is
admitted. So with every request in the waiting queue, only the radix tree and the free list remain.
"""

# mypy: disable-error-code="import-not-found"

from typing import Any

import numpy
import torch
from sglang.srt.managers.scheduler_components.request_list import move
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from .slot_history import SlotHistory

# An attention back end sets these in each step that reads them.
_ATTENTION_STEP_ATTRIBUTES = {"forward_metadata", "strided_indices", "_dense_one_shot_kv_indptr"}


def list_admitted_requests(scheduler: Any) -> list[Any]:
    return [*scheduler.running_reqs, *scheduler.prefill_launched_reqs, *scheduler.chunked_reqs]


def list_penalty_tables(scheduler: Any) -> list[Any]:
    """They grow on the forward stream, but belong to the requests."""
    return list(scheduler.sampling_params_pool.penalty_state_pool.tables)


def release_forward_tensors(scheduler: Any) -> None:
    """Frees what finished forward passes have left on their stream."""
    scheduler.batch_record_buf = [None, None]
    attributes = vars(scheduler.tp_worker.model_runner.attn_backend)
    attributes.update(dict.fromkeys(attributes.keys() & _ATTENTION_STEP_ATTRIBUTES))


def requeue_requests(scheduler: Any) -> int:
    """Drops the steps in flight and the radix tree, and returns the count of requeued requests.

    It reads no GPU memory, unlike SGLang's retraction. Call `rebuild_cache` next.
    """
    while scheduler.inflight_steps:
        scheduler.inflight_steps.popleft()
    release_forward_tensors(scheduler)
    scheduler.tp_worker.model_runner.shared_read_done_event = None
    for batch in (scheduler.running_batch, scheduler.last_batch):
        if batch is not None:
            vars(batch).clear()  # the event loop's local variables still refer to it
    scheduler.running_batch = type(scheduler.running_batch)(reqs=[], batch_is_full=False)
    scheduler.last_batch = scheduler.cur_batch_for_debug = None

    requests = list_admitted_requests(scheduler)
    move(requests, scheduler.waiting_queue, at=0)  # without the limit of --max-queued-requests
    for request in requests:
        request.kv.req_pool_idx = None
        request.kv.mark_kv_released()
        request.reset_for_retract()
        request.time_stats.set_wait_queue_entry_time()
    parameters = scheduler.sampling_params_pool
    for request in scheduler.waiting_queue:
        request.inflight_steps = 0
        parameters.release(request)  # the last one frees the penalty tables
    biases = parameters.logit_bias_store
    parameters.logit_bias_store = type(biases)(len(biases.counts_host), biases.buffer.device)

    scheduler.tree_cache.reset()
    scheduler.req_to_token_pool.clear()
    allocator = scheduler.token_to_kv_pool_allocator
    allocator.clear()
    allocator.free_pages = allocator.free_pages.new_empty(0)
    return len(requests)


def rebuild_cache(scheduler: Any, history: SlotHistory) -> None:
    """Puts the waiting requests' intact KV into the radix tree, and frees all other slots."""
    allocator, tree = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
    page_size = allocator.page_size
    is_free = numpy.ones(allocator.size // page_size + 1, bool)
    is_free[0] = False  # padded batches write page 0
    for request in () if tree.disable else scheduler.waiting_queue:
        slots = history.get_intact_slots(request)
        token_ids = (request.origin_input_ids + request.output_ids)[: len(slots)]
        key = RadixKey.from_req(request, token_ids).page_aligned(page_size)
        if token_count := len(key):
            value = torch.tensor(slots[:token_count], device=allocator.device)
            # With this `prev_prefix_len`, the tree frees no slot of a prefix that it has already.
            result = tree.insert(InsertParams(key=key, value=value, prev_prefix_len=token_count))
            is_free[slots[result.prefix_len : token_count] // page_size] = False
    allocator.free_pages = torch.tensor(is_free.nonzero()[0], device=allocator.device)
