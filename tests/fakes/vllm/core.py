"""The engine core, its executor, its configuration and the `vllm` modules."""

import sys
from collections import deque
from concurrent.futures import Future
from contextlib import contextmanager
from functools import reduce
from types import ModuleType
from types import SimpleNamespace as Namespace

from .runner import CONTENT_SIZE, RUNNER_MODULE, AsyncOutput, Runner
from .scheduler import BLOCK_COUNT, BLOCK_SIZE, Scheduler

GIB = 1 << 30
LORA_MODULES = "vllm.lora.lora_model", "vllm.lora.model_manager"


class OutputFuture(Future):
    def __init__(self, async_output):
        super().__init__()
        self.async_output = async_output

    def result(self):
        if not self.done():
            try:
                self.set_result(self.async_output.get_output())
            except Exception as error:
                self.set_exception(error)
        return super().result()


class WorkerWrapper:
    def __init__(self, gpu, config):
        self._gpu, self.vllm_config = gpu, config

    def init_device(self):
        config, worker_module = self.vllm_config, sys.modules["vllm.v1.worker.gpu_worker"]
        self.requested_bytes = worker_module.request_memory(config.snapshot, config.cache_config)
        self.worker = Namespace(model_runner=Runner(self._gpu, config))


def request_memory(snapshot, cache_config):
    if cache_config.requested_bytes > snapshot.free_memory:
        raise ValueError("the requested memory is not free")
    return cache_config.requested_bytes


class Executor:
    def __init__(self, gpu, config):
        self._gpu, self.is_sleeping = gpu, False
        wrapper_class = sys.modules["vllm.v1.worker.worker_base"].WorkerWrapperBase
        self.driver_worker = wrapper_class(gpu, config)
        self.driver_worker.init_device()

    def sleep(self, level=1):
        self._gpu.has_journal = self.is_sleeping = True
        self._gpu.run_work("sleep")

    def discard(self, tags):
        self._gpu.has_journal = self.is_sleeping = True

    def wake_up(self):
        self._gpu.has_journal, self.is_sleeping = True, False

    def sample_tokens(self, grammar_output, non_block=False):
        raise NotImplementedError

    def take_draft_token_ids(self):
        return None


class Core:
    def __init__(self, gpu, config):
        self._gpu, self.model_executor = gpu, Executor(gpu, config)
        self.runner = self.model_executor.driver_worker.worker.model_runner
        self._initialize_kv_caches(config)
        self.scheduler = Scheduler()
        self.batch_queue = deque() if config.is_async else None
        self.step_fn = self.step_with_batch_queue if config.is_async else self.step

    def _initialize_kv_caches(self, config):
        return Namespace(num_blocks=BLOCK_COUNT, kv_cache_groups=config.kv_cache_groups)

    def _start_step(self):
        scheduler_output = self.scheduler.schedule()
        return OutputFuture(self.runner.execute_model(scheduler_output)), scheduler_output

    @contextmanager
    def log_error_detail(self, scheduler_output):
        try:
            yield
        except Exception as error:
            sys.modules["vllm.v1.engine.core"].logged_errors.append(repr(error))
            raise

    def _finish_step(self, future, scheduler_output):
        with self.log_error_detail(scheduler_output):
            model_output = future.result()
        outputs = self.scheduler.update_from_output(scheduler_output, model_output)
        self._gpu.run_work("accepted")
        return outputs, True

    def step(self):
        return self._finish_step(*self._start_step()) if self.scheduler.requests else ({}, False)

    def step_with_batch_queue(self):
        if self.scheduler.get_schedulable_requests():
            self.batch_queue.appendleft(self._start_step())
            if len(self.batch_queue) < 2:
                return None, True
        return self._finish_step(*self.batch_queue.pop()) if self.batch_queue else (None, False)

    def collective_rpc(self, function, *args, **kwargs):
        return [function(*args, **kwargs)]

    def shutdown(self):
        pass


def create_spec(class_name="FullAttentionSpec", block_size=BLOCK_SIZE, padding_bytes=0):
    page_bytes = block_size * CONTENT_SIZE * 4 + padding_bytes
    return type(class_name, (Namespace,), {})(block_size=block_size, page_size_bytes=page_bytes)


def create_config(changes):
    """`changes` maps dotted attribute paths to values."""
    config = Namespace(
        model_config=Namespace(
            runner_type="generate",
            is_multimodal_model=False,
            is_hybrid=False,
            is_attention_free=False,
            is_diffusion=False,
            enable_prompt_embeds=False,
            logits_processors=None,
        ),
        parallel_config=Namespace(
            world_size=1, data_parallel_size=1, distributed_executor_backend="uni"
        ),
        offload_config=Namespace(
            uva=Namespace(cpu_offload_gb=0), prefetch=Namespace(offload_group_size=0)
        ),
        scheduler_config=Namespace(get_scheduler_cls=lambda: Scheduler),
        cache_config=Namespace(requested_bytes=70 * GIB),
        attention_config=Namespace(backend="FLASH_ATTN"),
        speculative_config=None,
        kv_transfer_config=None,
        ec_transfer_config=None,
        lora_config=None,
        # These three are only the fake's.
        snapshot=Namespace(free_memory=78 * GIB, total_memory=80 * GIB),
        kv_cache_groups=[Namespace(kv_cache_spec=create_spec())],
        is_async=True,
    )
    for path, value in changes.items():
        *owner_names, name = path.split(".")
        setattr(reduce(getattr, owner_names, config), name, value)
    return config


def install_modules(monkeypatch, version):
    """Puts a new `vllm` package in `sys.modules`, and returns its engine core's module."""
    contents = {
        "vllm": {"__version__": version},
        "vllm.v1.engine": {},
        "vllm.v1.engine.core": {
            "EngineCore": type("EngineCore", (Core,), {}),
            "logged_errors": [],
        },
        "vllm.v1.worker.worker_base": {
            "WorkerWrapperBase": type("WorkerWrapperBase", (WorkerWrapper,), {})
        },
        "vllm.v1.worker.gpu_worker": {"request_memory": request_memory},
        RUNNER_MODULE: {"AsyncOutput": AsyncOutput},
    } | {name: {"PIN_MEMORY": True} for name in LORA_MODULES}
    for name, attributes in contents.items():
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
    return sys.modules["vllm.v1.engine.core"]
