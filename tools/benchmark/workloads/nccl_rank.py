"""One rank, under torchrun. It writes a line of JSON to DIRECTORY/RANK.jsonl for each stage.

Usage: nccl_rank.py DIRECTORY SCENARIO [faults]. It starts once DIRECTORY/start exists.
"""

import ctypes
import json
import os
import random
import signal
import sys
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from concordia import control
from concordia.settings import CONTROL_VARIABLE
from tools.benchmark.workloads.digest import compute_digest
from tools.benchmark.workloads.faults import UNLOAD_SECONDS, TransientFault, get_resource_usage
from tools.benchmark.workloads.nccl_decoder import LAYERS, Decoder

FAULT_COUNT, TOKEN_COUNT = 10, 12
DOUBLE_FAULT_STAGE, GRAPH_STAGES = 3, (6, 7)  # stage indices
USAGE_STAGES = 1, FAULT_COUNT - 1
CHECKPOINT_DELAY = 0.3  # seconds
GAP_TIMEOUT = 15
FAULT_WINDOW_NS = 30_000_000  # a kernel may first wait for each other rank's time slice
QUEUED_LAUNCH_COUNT = 5000

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
Stages = Iterator[dict[str, Any]]


def is_in_gap() -> bool:
    (client,) = (each for each in control.discover() if each.name == os.environ[CONTROL_VARIABLE])
    return any(status.state == "gap" for status in client.get_status())


def wait_for_protection(has_faults: bool) -> None:
    torch.cuda.mem_get_info()  # which waits for the next standby and its communicators
    time.sleep(CHECKPOINT_DELAY * has_faults)
    deadline = time.monotonic() + GAP_TIMEOUT
    while has_faults and is_in_gap() and time.monotonic() < deadline:  # as after loading cuBLAS
        time.sleep(0.05)


class CapturedStep:
    """A step as a captured graph, with a kernel in it that faults until a given time."""

    def __init__(self, model: Decoder, fault: TransientFault) -> None:
        self._deadline, self._fault = torch.zeros(1, dtype=torch.long, device="cuda"), fault
        self._graph = torch.cuda.CUDAGraph()
        self._launch_conditional_fault(self._deadline)
        with torch.cuda.graph(self._graph):
            self._logits = model.step(self._launch_conditional_fault)

    def _launch_conditional_fault(self, tensor: Any) -> None:
        arguments = self._deadline.data_ptr(), tensor.data_ptr(), min(tensor.nbytes, 1 << 16)
        stream = torch.cuda.current_stream().cuda_stream
        self._fault.kernels.launch("overwrite_and_fault_when", *arguments, stream=stream)

    def step(self, should_fault: bool) -> Any:
        if should_fault:
            torch.cuda.synchronize()
            self._deadline.fill_(self._fault.get_deadline())
        self._graph.replay()
        return self._logits.clone()


class FaultHook:
    """A hook that faults at one exchange, and measures the time to the next."""

    def __init__(self, fault: TransientFault, exchange_index: int) -> None:
        self._fault, self._remaining_count = fault, exchange_index
        self.fault_time: float | None = None
        self.seconds: float | None = None

    def __call__(self, tensor: Any) -> None:
        if self.fault_time and self.seconds is None:
            torch.cuda.synchronize()
            self.seconds = time.time() - self.fault_time
        if self._remaining_count == 0:
            torch.cuda.synchronize()
            self.fault_time = time.time()
            self._fault.trigger(tensor.data_ptr(), min(tensor.nbytes, 1 << 16))
        self._remaining_count -= 1


def decode(has_faults: bool, pipeline: bool) -> Stages:
    model, fault, generator = (
        Decoder(pipeline),
        TransientFault(FAULT_WINDOW_NS),
        random.Random(WORLD_SIZE),
    )
    model.step(lambda _: None)
    captured = None
    for stage in range(FAULT_COUNT):
        target_ranks = generator.sample(range(WORLD_SIZE), 2 if stage == DOUBLE_FAULT_STAGE else 1)
        token, exchange = generator.randrange(1, TOKEN_COUNT - 1), generator.randrange(2 * LAYERS)
        is_target, in_graph = (
            has_faults and RANK in target_ranks,
            stage in GRAPH_STAGES and not pipeline,
        )
        captured = captured or (CapturedStep(model, fault) if in_graph else None)
        wait_for_protection(has_faults)
        fault_hook = FaultHook(fault, 2 * LAYERS * token + exchange if is_target else -1)
        logits = []
        for step in range(TOKEN_COUNT):
            should_fault = is_target and step == token
            logits.append(
                captured.step(should_fault) if captured and in_graph else model.step(fault_hook)
            )
            logits[-1].argmax().item()
        timing = {"fault_time": fault_hook.fault_time, "seconds": fault_hook.seconds}
        if has_faults and stage in USAGE_STAGES:
            time.sleep(UNLOAD_SECONDS)
        usage = get_resource_usage() | {"stage": stage} if stage in USAGE_STAGES else None
        yield {"digest": compute_digest(torch.cat(logits)), **timing, "usage": usage}
        if stage == max(GRAPH_STAGES) + 1:
            captured = None


def measure_host_time() -> Stages:
    """An all-reduce of nothing costs the shim as much as any, and NCCL far less."""
    comm = dist.group.WORLD._get_backend(torch.device("cuda"))._comm_ptr()
    buffer, all_reduce = torch.zeros(1, device="cuda"), ctypes.CDLL("libnccl.so.2").ncclAllReduce
    arguments = [ctypes.c_uint64(each) for each in (*[buffer.data_ptr()] * 2, 0, 7, 0, comm, 0)]
    times = timeit.repeat(lambda: all_reduce(*arguments), number=1000, repeat=100)
    yield {"call_us": 1e3 * sorted(times)[len(times) // 2]}


def fill_queue(has_faults: bool) -> Stages:
    """The healthy rank is blocked in a launch, behind a collective that its peer never joins."""
    fault, total = TransientFault(FAULT_WINDOW_NS), torch.ones(1, device="cuda")
    dist.all_reduce(total.add_(1))
    torch.cuda.synchronize()  # so that both ranks go on together
    wait_for_protection(has_faults)
    if RANK and has_faults:
        time.sleep(0.3)
        fault.trigger()
        torch.cuda.synchronize()
    dist.all_reduce(total)
    for _ in range(QUEUED_LAUNCH_COUNT):
        total.add_(1)
    yield {"digest": total.item()}


def kill_peer(has_faults: bool) -> Stages:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # otherwise torchrun's SIGTERM ends the wait
    total = torch.ones(1, device="cuda")
    wait_for_protection(has_faults)
    dist.all_reduce(total)
    total.item()
    if RANK:
        yield {"death_time": time.time()}
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.all_reduce(total)
        total.item()
    except RuntimeError:
        yield {"error_time": time.time()}
    os._exit(0)


def run_scenario(scenario: str, has_faults: bool) -> Stages:
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    dist.all_reduce(first := torch.ones(1, device="cuda"))
    yield {"sum": first.item(), "running_time": time.time()}
    if scenario in ("tensor", "pipeline"):
        yield from decode(has_faults, scenario == "pipeline")
        yield from measure_host_time()
    elif scenario != "start":
        yield from {"deep_queue": fill_queue, "death": kill_peer}[scenario](has_faults)
    dist.destroy_process_group()


def main() -> None:
    # NCCL lets ranks share a GPU only if their host ids differ.
    os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    directory = Path(sys.argv[1])
    while not (directory / "start").exists():
        time.sleep(0.05)
    with (directory / f"{RANK}.jsonl").open("w") as output, torch.no_grad():
        for stage in run_scenario(sys.argv[2], has_faults=bool(sys.argv[3:])):
            print(json.dumps(stage), file=output, flush=True)


if __name__ == "__main__":
    main()
