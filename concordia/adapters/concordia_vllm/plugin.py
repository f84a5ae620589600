"""Connects step retry to vLLM's classes.

vLLM can load its plug-ins from inside `EngineCore.__init__`, so the hooks are on what that calls.
"""

import copy
import logging
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import vllm
from concordia_retry import shim, supervisor
from concordia_retry.errors import UnsupportedError, describe_error
from concordia_retry.wrapping import wrap_method

from .versions import check_version, get_sleep_methods

if TYPE_CHECKING:
    from .retry import EngineCoreRetry

# The contexts of the standby and the checkpoint engine exist before vLLM measures free memory.
_CONTEXT_BYTES = 3 << 29
# CUDA graphs and kernels are loaded after that, in both driver instances.
_MIN_HEADROOM_BYTES = 3 << 30
_MAX_RESERVED_BYTES = 2 << 30  # those contexts, and the standby's graphs

_worker_count = 0
_is_enabled = False
_cleanups: list[Callable[[], object]] = []  # for the end of step retry


def install_hooks() -> None:
    try:
        check_version(vllm.__version__)
        from vllm.v1.engine import core
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        wrap_method(core.EngineCore, "_initialize_kv_caches", _initialize_kv_caches)
        wrap_method(core.EngineCore, "step", _run_step)
        wrap_method(core.EngineCore, "step_with_batch_queue", _run_step)
        wrap_method(core.EngineCore, "shutdown", _shut_down)
        wrap_method(WorkerWrapperBase, "init_device", _initialize_device)  # this one enables it
    except Exception as error:  # the server must start whatever happens here
        _disable(describe_error(error))


def _disable(reason: str) -> None:
    global _is_enabled
    _is_enabled = False
    while _cleanups:
        _cleanups.pop()()
    shim.disable_step_retry(reason)


def _initialize_device(original: Callable[..., Any], wrapper: Any) -> Any:
    global _worker_count, _is_enabled
    _worker_count += 1
    try:
        from .runner import keep_lora_weights_pageable
        from .support import check_config, uses_worker_processes
        from .tensor_parallel.collectives import select_nccl

        if _worker_count > 1:
            raise UnsupportedError("the process has started more than one vLLM engine")
        check_config(wrapper.vllm_config)
        if wrapper.vllm_config.lora_config:
            keep_lora_weights_pageable()
        worker_module = sys.modules["vllm.v1.worker.gpu_worker"]
        has_peers = wrapper.vllm_config.parallel_config.world_size > 1
        wrap_method(worker_module, "request_memory", partial(_request_memory, 1 + has_peers))
        if has_peers:
            select_nccl(wrapper.vllm_config, wrapper.global_rank)
        if uses_worker_processes(wrapper.vllm_config):
            wrapper.concordia_pid, wrapper.concordia_disable = os.getpid(), _disable
    except Exception as error:
        _disable(describe_error(error))
    else:
        _is_enabled = True
        shim.enable_step_retry()
    return original(wrapper)


def _request_memory(
    scale: int, original: Callable[..., int], snapshot: Any, *args: Any, **kwargs: Any
) -> int:
    """Takes our contexts out of vLLM's budget, as far as the memory outside it is too small.

    `scale` is 2 in a rank, whose standby has communicators too.
    """
    plain_snapshot = copy.copy(snapshot)
    plain_snapshot.free_memory += scale * _CONTEXT_BYTES  # what works without us must still work
    requested_bytes = original(plain_snapshot, *args, **kwargs)
    missing_bytes = _MIN_HEADROOM_BYTES - (snapshot.free_memory - requested_bytes)
    reserved_bytes = int(min(max(0, missing_bytes), scale * _MAX_RESERVED_BYTES))
    if reserved_bytes:
        logging.getLogger("vllm.concordia").info(
            "Concordia takes %.2f GiB of the GPU memory budget", reserved_bytes / (1 << 30)
        )
    return requested_bytes - reserved_bytes


def _initialize_kv_caches(original: Callable[..., Any], core: Any, *args: Any) -> Any:
    kv_cache_config = original(core, *args)
    executor = core.model_executor
    if type(executor).__name__ == "MultiprocExecutor":
        retry = _create_remote_retry(core, kv_cache_config)
    else:
        retry = _create_local_retry(core, kv_cache_config) if _is_enabled else None
    if retry:
        core.concordia_retry = retry
        core.log_error_detail = partial(retry.log_error_detail, core.log_error_detail)
        wrap_method(core, "collective_rpc", retry.run_between_steps)
        for name in get_sleep_methods(executor):
            wrap_method(executor, name, retry.run_between_steps)
    return kv_cache_config


def _create_local_retry(core: Any, kv_cache_config: Any) -> "EngineCoreRetry | None":
    try:
        from .local_worker import LocalWorker
        from .retry import EngineCoreRetry

        retry = EngineCoreRetry(core, kv_cache_config, LocalWorker)
    except Exception as error:
        _disable(describe_error(error))
        return None
    finalizer = weakref.finalize(core, _disable, "the vLLM engine was deleted")
    finalizer.atexit = False
    _cleanups.extend([finalizer.detach, cast(LocalWorker, retry.workers).remove_output_check])
    return retry


def _create_remote_retry(core: Any, kv_cache_config: Any) -> "EngineCoreRetry | None":
    """The lambdas are sent by value, since a worker on another node may lack this package."""
    call_workers = core.model_executor.collective_rpc
    pids = call_workers(lambda wrapper: vars(wrapper).get("concordia_pid"))
    if not any(pids):
        return None
    reason = "step retry is not enabled in every rank"
    if all(pids):
        reason = next(filter(None, call_workers(_attach_worker, args=(kv_cache_config,))), "")
    if not reason:
        try:
            from .retry import EngineCoreRetry
            from .tensor_parallel.remote_workers import RemoteWorkers

            retry = EngineCoreRetry(core, kv_cache_config, RemoteWorkers)
        except Exception as error:
            reason = describe_error(error)
        else:
            supervisor.worker_pids[:] = pids
            return retry
    call_workers(
        lambda wrapper: "concordia_pid" in vars(wrapper) and wrapper.concordia_disable(reason)
    )
    return None


def _attach_worker(wrapper: Any, kv_cache_config: Any) -> str | None:
    """Runs in each worker process. Returns the reason for a failure."""
    try:
        from .tensor_parallel.messages import RPC_METHOD
        from .tensor_parallel.worker import RankRetry

        retry = RankRetry(wrapper, kv_cache_config)
    except Exception as error:
        return describe_error(error)
    setattr(wrapper, RPC_METHOD, retry.handle_request)
    _cleanups.append(retry.remove_output_check)
    return None


def _run_step(original: Callable[[Any], Any], core: Any) -> Any:
    retry: EngineCoreRetry | None = getattr(core, "concordia_retry", None)
    return retry.run_step(original) if retry else original(core)


def _shut_down(original: Callable[[Any], Any], core: Any) -> Any:
    """An engine inside the user's own process leaves that process running."""
    result = original(core)
    if (
        vars(core).pop("concordia_retry", None)
        and _is_enabled
        and type(core).__name__ == "EngineCore"
    ):
        _disable("the vLLM engine has shut down")
    return result
