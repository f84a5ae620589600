"""A vLLM worker extension that overwrites memory with a kernel, and then causes a real fault."""

import ctypes
import os
import random
import signal
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tools.benchmark.workloads.vllm_invariance import complete_batch_invariance

START_FILE_VARIABLE = "BENCHMARK_START_FILE"
_MAX_RANGE_BYTES = 1 << 20
_PTX = b"""
.version 8.0
.target sm_80
.address_size 64
.visible .entry overwrite(.param .u64 address, .param .u64 size, .param .u64 value) {
    .reg .pred done; .reg .b32 index; .reg .b64 base, end, word;
    ld.param.u64 base, [address]; ld.param.u64 end, [size]; ld.param.u64 word, [value];
    add.u64 end, end, base;
    mov.u32 index, %tid.x; mad.wide.u32 base, index, 4, base;
next:
    setp.ge.u64 done, base, end;
    @done ret;
    st.global.u32 [base], word; add.u64 base, base, 4096;
    bra next;
}
"""
# As pairs of bfloat16: finite values, NaN and zeros.
_PATTERNS = (0x40404040, 0xFFFFFFFF, 0)
_STEP_FUNCTIONS = {
    *("EngineCore.step", "EngineCore.step_with_batch_queue"),
    *("Worker.execute_model", "Worker.sample_tokens"),  # a worker process has no EngineCore
}

Range = tuple[int, int]

# The next server does its imports while the last one is measured, and waits here for the GPU.
while (start_file := os.environ.get(START_FILE_VARIABLE)) and not Path(start_file).exists():
    time.sleep(0.05)
complete_batch_invariance()


def _get_range(tensor: Any) -> Range:
    return tensor.data_ptr(), tensor.nbytes


def _choose_subrange(address: int, size: int, generator: random.Random) -> Range:
    length = generator.randint(1, min(size, _MAX_RANGE_BYTES) // 4) * 4
    return address + generator.randint(0, (size - length) // 4) * 4, length


def _get_pinned_ranges() -> list[Range]:
    """The shim maps pinned memory as shared anonymous pages, from this address up."""
    ranges = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start >> 40 == 0x29:
            ranges.append((start, end - start))
    return ranges


def _find_ranges(runner: Any, target: str, generator: random.Random) -> list[Range]:
    segments = torch.cuda.memory_snapshot()
    if runner.model_config.enable_sleep_mode:  # which unmaps empty segments
        segments = [each for each in segments if each["allocated_size"]]
    blocks = [block for segment in segments for block in segment["blocks"]]
    layer = generator.choice(runner.kv_caches)
    block_bytes = layer.stride(0) * layer.element_size()
    match target:
        case "weights":
            return [
                _choose_subrange(*_get_range(each), generator) for each in runner.model.parameters()
            ]
        case "live KV":
            block_ids = generator.sample(
                runner.recent_block_ids, k=len(runner.recent_block_ids) // 8
            )
            return [(layer.data_ptr() + each * block_bytes, block_bytes) for each in block_ids]
        case "cached KV":
            live_ids = set(runner.recent_block_ids)
            block_ids = [each for each in range(0, len(layer), 7) if each not in live_ids]
            return [(layer.data_ptr() + each * block_bytes, block_bytes) for each in block_ids]
        case "rotary table":
            buffers = runner.model.named_buffers()
            return [_get_range(each) for name, each in buffers if "cos_sin_cache" in name]
        case "block tables":
            tables = runner.block_tables
            tensors = [*(each.gpu for each in tables.block_tables), *tables.input_block_tables]
            return [*map(_get_range, tensors), _get_range(tables.block_table_ptrs)]
        case "workspaces":  # cuBLAS's, the graphs' pool, and all else that is not a weight or KV
            known = {each.data_ptr() for each in (*runner.model.parameters(), *runner.kv_caches)}
            return [
                (each["address"], each["size"]) for each in blocks if each["address"] not in known
            ]
        case "every allocation":
            ranges = [(each["address"], each["size"]) for each in blocks] + _get_pinned_ranges()
            return [_choose_subrange(*each, generator) for each in ranges]
    raise ValueError(f"unknown target {target!r}")


class _Kernel:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        module, self._function = ctypes.c_void_p(), ctypes.c_void_p()
        assert not self._driver.cuModuleLoadData(ctypes.byref(module), _PTX)
        assert not self._driver.cuModuleGetFunction(
            ctypes.byref(self._function), module, b"overwrite"
        )

    def launch(self, *values: int) -> None:
        words = [ctypes.c_uint64(value) for value in values]
        parameters = (ctypes.c_void_p * len(words))(*map(ctypes.addressof, words))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert not self._driver.cuLaunchKernel(
            self._function, 1, 1, 1, 1024, 1, 1, 0, stream, parameters, None
        )


class FaultInjector:
    model_runner: Any

    def schedule_fault(self, target: str, seed: str) -> int:
        """Faults at a random point of the Python code of a later step. Returns the byte count."""
        generator, runner = random.Random(seed), self.model_runner
        kernel = vars(self).get("fault_kernel") or vars(self).setdefault("fault_kernel", _Kernel())
        if target.endswith("KV"):
            tables, indices = runner.block_tables, runner.req_states.req_id_to_index.values()
            rows = [(each, tables.num_blocks.np[0, each]) for each in indices]
            table = tables.block_tables[0].gpu[:, :128].cpu()
            runner.recent_block_ids = [
                each for row, count in rows for each in table[row, :count].tolist()
            ]
        ranges, pattern = _find_ranges(runner, target, generator), _PATTERNS[int(seed) % 3]

        def inject_fault(_signal_number: int, frame: Any) -> None:
            names = {each.f_code.co_qualname for each, _ in traceback.walk_stack(frame)}
            if not names & _STEP_FUNCTIONS:
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(0.0001, 0.001))
                return
            for address, size in ranges:
                kernel.launch(address, size, pattern)
            kernel.launch(16, 4, 0)

        signal.signal(signal.SIGALRM, inject_fault)
        signal.setitimer(signal.ITIMER_REAL, generator.uniform(0.15, 0.25))
        return sum(size for _, size in ranges)

    def install_poison(self) -> None:
        """By its prompt's first token, a request then causes: 1, an illegal address in each step;
        2, a misaligned address from its 20th token on; 3, a device-side assert from its 30th.
        """
        runner, kernel = self.model_runner, _Kernel()
        execute_model, word = runner.execute_model, torch.zeros(2, device=runner.device)
        faults: dict[int, tuple[int, Callable[[], None]]] = {
            1: (0, lambda: kernel.launch(16, 4, 0)),
            2: (20, lambda: kernel.launch(word.data_ptr() + 1, 4, 0)),
            3: (30, lambda: torch._assert_async(word[0])),
        }
        first_tokens: dict[str, int] = {}

        def execute_with_faults(output: Any, *arguments: Any, **keywords: Any) -> Any:
            cached = output.scheduled_cached_reqs
            positions = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
            for each in output.scheduled_new_reqs:
                first_tokens[each.req_id] = each.prompt_token_ids[0]
                positions[each.req_id] = each.num_computed_tokens
            for request_id, token_count in output.num_scheduled_tokens.items():
                fault = faults.get(first_tokens.get(request_id, 0))
                if fault and positions[request_id] + token_count > fault[0]:
                    fault[1]()
            return execute_model(output, *arguments, **keywords)

        runner.execute_model = execute_with_faults

    def flip_bit(self, target: str) -> None:
        """In the next step, so that the shim does not journal it as an intended change."""
        runner = self.model_runner
        execute_model = runner.execute_model
        # Block 0 is vLLM's null block. The first request fills block 1.
        tensor = runner.kv_caches[0][1] if target == "KV" else next(runner.model.parameters())

        def flip_and_execute(*arguments: Any, **keywords: Any) -> Any:
            runner.execute_model = execute_model
            tensor.data.view(torch.int16)[(0,) * tensor.dim()].bitwise_xor_(1)
            return execute_model(*arguments, **keywords)

        runner.execute_model = flip_and_execute

    def negate_final_norm(self) -> None:
        """A weight update."""
        with torch.inference_mode():
            self.model_runner.model.model.norm.weight.neg_()
