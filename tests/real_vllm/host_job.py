"""The shim and NCCL for the ranks of a job, which are forked and whose memory is on the host."""

import ctypes
import mmap
import pickle
import threading
import time
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace as Namespace

import numpy
import pytest
import torch
import vllm.platforms
from concordia_vllm.tensor_parallel.messages import RPC_METHOD
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.pynccl_wrapper import ncclDataTypeEnum, ncclRedOpTypeEnum
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from tests.fakes import host_cuda
from tests.fakes.host_gpu import HostGpu

from .host_server import Server, write_model

gpu = None  # this rank's


class RankGpu(HostGpu):
    """A fault in any rank is pending in all. Collectives exchange files in `directory`, and wait
    for every rank unless a fault drops them.
    """

    def __init__(self, directory, rank_count):
        self._directory, self._rank_count = directory, rank_count
        self._shared_counts = memoryview(mmap.mmap(-1, 8 * rank_count)).cast("q")  # faults, by rank
        self._acknowledged_count, self._exchange_numbers = 0, count()
        self._thread = threading.local()
        self.rank = None
        super().__init__()

    @property
    def is_in_step(self):
        return getattr(self._thread, "is_in_step", False)

    @is_in_step.setter
    def is_in_step(self, value):
        self._thread.is_in_step = value

    @property
    def is_fault_pending(self):
        return sum(self._shared_counts) != self._acknowledged_count

    @is_fault_pending.setter
    def is_fault_pending(self, is_pending):
        if is_pending:
            self._shared_counts[self.rank] += 1
        elif self.rank is not None:
            self._acknowledged_count, self._exchange_numbers = sum(self._shared_counts), count()

    def install(self, monkeypatch):
        global gpu
        gpu = self
        super().install(monkeypatch)
        platform_class = type(vllm.platforms.current_platform)
        name = f"{__name__}.Communicator"
        monkeypatch.setattr(platform_class, "get_device_communicator_cls", lambda *_: name)
        # 0.36 then uses PyTorch's operators instead of a compiled kernel.
        is_fused = property(lambda _: False, lambda *_: None)
        monkeypatch.setattr(VocabParallelEmbedding, "use_fused_embedding", is_fused, raising=False)
        for module in torch.cuda, torch.accelerator, platform_class:
            monkeypatch.setattr(module, "device_count", lambda *_: self._rank_count)
        monkeypatch.setattr(torch.accelerator, "set_device_index", self._select_device)
        monkeypatch.setattr(platform_class, "set_device", lambda *_: None)  # in the output thread

    def acknowledge_faults(self):
        super().acknowledge_faults()
        self.run_work("acknowledged")
        return self._acknowledged_count

    def synchronize(self):
        super().synchronize()
        self.run_work("synchronize")

    def save_baseline(self, excluded_ranges):
        assert self.exchange("baseline") in (None, ["baseline"] * self._rank_count)
        return super().save_baseline(excluded_ranges)

    def exchange(self, value):
        """Returns each rank's `value`, or None after a fault."""
        name = f"{self._acknowledged_count}-{next(self._exchange_numbers)}"
        paths = [self._directory / f"{name}-{rank}" for rank in range(self._rank_count)]
        (partial_path := self._directory / str(self.rank)).write_bytes(pickle.dumps(value))
        partial_path.rename(paths[self.rank])
        deadline = time.monotonic() + 120
        while not all(path.exists() for path in paths):
            if self.is_fault_pending:
                return None
            assert time.monotonic() < deadline, f"collective {name} lacks a rank"
            time.sleep(0.002)
        return [pickle.loads(path.read_bytes()) for path in paths]

    def _select_device(self, device):
        host_cuda.DEVICE, self.rank = device, device.index


class Communicator(DeviceCommunicatorBase):
    ca_comm = None

    @property
    def pynccl_comm(self):
        nccl, sizes = Namespace(ncclReduce=self._reduce_bytes), {"world_size": self.world_size}
        return Namespace(nccl=nccl, comm=None, disabled=False, rank=gpu.rank, **sizes)

    def _reduce_bytes(self, source, destination, byte_count, data_type, operation, root, *_):
        assert (data_type, operation) == (ncclDataTypeEnum.ncclUint8, ncclRedOpTypeEnum.ncclSum)
        message = root, numpy.frombuffer(ctypes.string_at(source, byte_count), numpy.uint8)
        if messages := gpu.run_work("reduce") and gpu.exchange(message):
            roots, arrays = zip(*messages, strict=True)
            assert set(roots) == {root}
            if gpu.rank == root:
                ctypes.memmove(destination, sum(arrays).tobytes(), byte_count)

    def _gather_tensors(self, tensor):
        arrays = gpu.run_work("collective") and gpu.exchange(tensor.cpu().numpy())
        if not arrays:
            return [tensor] * self.world_size
        return [torch.from_numpy(each).to(tensor.device) for each in arrays]

    def all_reduce(self, input_):
        return sum(self._gather_tensors(input_))

    def all_gather(self, input_, dim=-1):
        gpu.gathered = torch.cat(self._gather_tensors(input_), dim)
        gpu.run_work("gathered")
        return vars(gpu).pop("gathered")


@contextmanager
def start_job(tmp_path_factory, rank_count, model_options=None, **engine_options):
    """Yields a Server whose ranks are under step retry."""
    torch.set_num_threads(1)  # a forked worker cannot use its parent's thread pool
    torch.compiler.set_stance("force_eager")  # a sharded embedding is compiled even in eager mode
    write_model(directory := tmp_path_factory.mktemp("model"), **model_options or {})
    rank_gpu = RankGpu(tmp_path_factory.mktemp("collectives"), rank_count)
    with pytest.MonkeyPatch.context() as monkeypatch, host_cuda.HostCudaMode():
        monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
        monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        rank_gpu.install(monkeypatch)
        server = Server(directory, rank_gpu, tensor_parallel_size=rank_count, **engine_options)
        try:
            assert get_values(server, "disabled_reason") == [None] * rank_count
            yield server
        finally:
            server.core.model_executor.shutdown()


def call_ranks(server, function):
    """`function` gets each rank's GPU and worker."""
    return server.core.model_executor.collective_rpc(lambda worker: function(_get_gpu(), worker))


def _get_gpu():
    """A lambda is pickled with the values of the globals that it names."""
    return gpu


def get_retry(worker):
    return getattr(worker, RPC_METHOD).__self__


def get_values(server, name):
    return call_ranks(server, lambda gpu, _: getattr(gpu, name))


def add_hook(server, rank, point, action, skip_count=0):
    call_ranks(
        server,
        lambda gpu, _: gpu.rank == rank and gpu.add_hook(point, lambda: action(gpu), skip_count),
    )
