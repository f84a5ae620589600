"""The doctor's probes. Each prints what it observed, and exits with 0 on success.

Usage: probes.py NAME [ARGUMENT...]
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from concordia import control
from concordia.commands.doctor import NOT_APPLICABLE, RANK_SPARE_ORDINAL, SPARE_ORDINAL
from concordia.commands.doctor.nccl_job import load_nccl, run_job
from concordia.commands.doctor.status import wait_for_status
from concordia.commands.run import get_driver_error
from concordia.errors import RequestRejectedError
from jit_handlers.device import (
    Device,
    DriverError,
    HostMemory,
    Mapping,
    check,
    cu,
    get_architecture,
    get_attribute,
)
from jit_handlers.fingerprint import Fingerprinter
from jit_handlers.layout import PAGE_BYTES, SPAN_BYTES, SPAN_PAGES, ffi
from jit_handlers.scans import compute_host_fingerprint, create_span_table
from jit_handlers.worker import Worker

_PATTERN = np.random.default_rng(0).integers(1, 256, SPAN_BYTES, np.uint8)
_STANDBY_START = 2.0  # seconds: no event says when the standby is ready


def _require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(message)


def _holds_pattern(device: Device, address: int) -> bool:
    actual = np.zeros_like(_PATTERN)
    device.download(actual, address)
    device.synchronize()
    return np.array_equal(actual, _PATTERN)


def _get_first_gpu() -> Any:
    check(cu.cuInit(0))
    return check(cu.cuDeviceGet(0))


def _get_model(gpu: Any) -> str:
    return str(check(cu.cuDeviceGetName(256, gpu)).partition(b"\0")[0].decode())


def probe_driver() -> None:
    if reason := get_driver_error():
        sys.exit(reason)
    gpu = _get_first_gpu()
    capability = "{}.{}".format(*divmod(get_architecture(gpu), 10))
    major, minor = divmod(check(cu.cuDriverGetVersion()) // 10, 100)
    print(f"{_get_model(gpu)}, compute capability {capability}, CUDA {major}.{minor}")


def probe_compute_mode() -> None:
    mode = cu.CUcomputemode(get_attribute(_get_first_gpu(), "COMPUTE_MODE"))
    _require(mode == cu.CUcomputemode.CU_COMPUTEMODE_DEFAULT, f"the GPU is in {mode.name}")


def probe_shared_memory() -> None:
    device = Device()
    fd = device.create_exported_memory(SPAN_BYTES)
    first, second = (Mapping(device, fd, SPAN_BYTES) for _ in range(2))
    device.upload(first.address, _PATTERN)
    device.synchronize()
    _require(_holds_pattern(device, second.address), "two mappings of one block differ")


def probe_stream_values() -> None:
    device, page = Device(), HostMemory(PAGE_BYTES)
    words = page.bytes.view(np.uint32)
    words[:] = 0
    device.wait_for(page.address, 1)
    device.write(page.address + words.itemsize, 1)
    time.sleep(0.05)
    _require(not words[1], "the stream did not wait")
    words[0] = 1
    device.synchronize()
    _require(words[1], "the stream did not write")


def probe_worker() -> None:
    device, seed, size = Device(), 1, SPAN_PAGES * ffi.sizeof("struct fingerprint")
    runner = Worker(device)
    handler = Fingerprinter(device, runner, seed, SPAN_PAGES)
    data, fingerprints = device.allocate(SPAN_BYTES), device.allocate(size)
    device.upload(data, _PATTERN)
    device.clear(fingerprints, size)
    handler.prepare("delta", create_span_table(data, SPAN_BYTES, fingerprints))
    runner.launch()
    changes = handler.wait_for_changes()
    expected = [
        compute_host_fingerprint(page, seed) for page in _PATTERN.reshape(SPAN_PAGES, PAGE_BYTES)
    ]
    actual = changes.fingerprints[np.argsort(changes.pages)]
    _require(np.array_equal(actual, expected), "its fingerprints differ from the host's")


class _ProbeProcess:
    """This process, as a program under concordia-run, with the pattern in a checkpoint."""

    def __init__(self) -> None:
        self._device = Device()
        self._source, self._destination = (self._device.allocate(SPAN_BYTES) for _ in range(2))
        self._device.upload(self._source, _PATTERN)
        self._device.synchronize()
        wait_for_status(os.getpid(), checkpoint_after=time.monotonic())

    def survive_fault(self, operation: control.Operation = "inject") -> None:
        """Replaying this move without first restoring memory would lose the pattern."""
        client = wait_for_status(os.getpid())
        check(
            cu.cuMemcpyDtoDAsync(self._destination, self._source, SPAN_BYTES, self._device.stream)
        )
        self._device.clear(self._source, SPAN_BYTES)
        client.operate(os.getpid(), operation)
        wait_for_status(os.getpid(), recovery_count=1)
        _require(_holds_pattern(self._device, self._destination), "the recovered memory is wrong")


def _inject_fault_after(seconds: float) -> None:
    process = _ProbeProcess()
    time.sleep(seconds)
    process.survive_fault()


def _skip_unless(condition: object) -> None:
    if not condition:
        sys.exit(NOT_APPLICABLE)


def _list_gpus(min_count: int) -> list[Any]:
    check(cu.cuInit(0))
    gpus = [check(cu.cuDeviceGet(index)) for index in range(check(cu.cuDeviceGetCount()))]
    _skip_unless(len(gpus) >= min_count)
    return gpus


def probe_peer_access() -> None:
    """Each peer reads GPU 0's memory from a process of its own, as NCCL's P2P transport does."""
    owner, *others = _list_gpus(2)
    peers = [int(gpu) for gpu in others if check(cu.cuDeviceCanAccessPeer(gpu, owner))]
    print(f"{len(others) + 1} GPUs, of which {len(peers)} can access GPU 0")
    if not load_nccl():
        print("libnccl.so.2 is not found, so NCCL jobs are not checked", flush=True)
    device = Device()
    fd = device.create_exported_memory(SPAN_BYTES)
    device.upload(Mapping(device, fd, SPAN_BYTES).address, _PATTERN)
    device.synchronize()
    command = [sys.executable, "-P", "-m", __spec__.name, "read_from_peer", str(fd)]
    readers = [subprocess.Popen([*command, str(peer)], pass_fds=[fd]) for peer in peers]
    failed_peers = [peer for peer, reader in zip(peers, readers, strict=True) if reader.wait()]
    _require(not failed_peers, f"GPUs {failed_peers} cannot read GPU 0's memory correctly")


def _read_from_peer(fd: int, ordinal: int) -> None:
    device = Device(ordinal)
    source, destination = Mapping(device, fd, SPAN_BYTES).address, device.allocate(SPAN_BYTES)
    check(cu.cuMemcpyDtoDAsync(destination, source, SPAN_BYTES, device.stream))
    _require(_holds_pattern(device, destination), f"GPU {ordinal} reads wrong bytes")


def probe_nccl_job() -> None:
    """The second fault needs standby communicators that were built after a recovery."""
    rank_count = len(_list_gpus(2))
    _skip_unless(load_nccl())
    run_job(rank_count, [(rank_count - 1, "inject"), (0, "inject")])


def probe_nvls() -> None:
    _skip_unless(all(get_attribute(gpu, "MULTICAST_SUPPORTED") for gpu in _list_gpus(2)))
    probe_nccl_job()


def _require_spare(ordinal: int) -> None:
    gpus = _list_gpus(ordinal + 1)
    _skip_unless(_get_model(gpus[ordinal]) == _get_model(gpus[0]))


def probe_spare_gpu(spare_ordinal: int) -> None:
    _require_spare(spare_ordinal)
    _ProbeProcess().survive_fault("inject-memory-loss")


def probe_spare_rank(spare_ordinal: int) -> None:
    """The job has the GPUs before the spare."""
    _require_spare(spare_ordinal)
    _skip_unless(load_nccl())
    run_job(spare_ordinal, [(0, "inject-memory-loss"), (1, "inject")])


_PROBES: dict[str, Callable[..., object]] = {
    "driver": probe_driver,
    "compute_mode": probe_compute_mode,
    "shared_memory": probe_shared_memory,
    "stream_values": probe_stream_values,
    "worker": probe_worker,
    "checkpoint": _ProbeProcess,
    "second_instance": partial(_inject_fault_after, 0),
    "standby": partial(_inject_fault_after, _STANDBY_START),
    "peer_access": probe_peer_access,
    "read_from_peer": _read_from_peer,
    "spare_gpu": partial(probe_spare_gpu, SPARE_ORDINAL),
    "nccl_job": probe_nccl_job,
    "nvls": probe_nvls,
    "spare_rank": partial(probe_spare_rank, RANK_SPARE_ORDINAL),
}

if __name__ == "__main__":
    try:
        _PROBES[sys.argv[1]](*map(int, sys.argv[2:]))
    except (DriverError, RequestRejectedError) as error:
        sys.exit(str(error))
