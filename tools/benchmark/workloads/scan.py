"""The fingerprint scan through the worker, beside the bandwidth of HBM."""

from collections.abc import Callable
from statistics import median

from jit_handlers.device import Device, check, cu
from jit_handlers.fingerprint import Fingerprinter
from jit_handlers.layout import PAGE_BYTES
from jit_handlers.scans import compute_host_fingerprint, create_span_table
from jit_handlers.worker import Worker
from tools.benchmark.workloads.faults import Kernels

SIZE = 8 << 30
SEED = 0x1234_5678_9ABC_DEF0


def _time_on_gpu(device: Device, work: Callable[[], object]) -> float:
    start, end = (check(cu.cuEventCreate(0)) for _ in range(2))
    check(cu.cuEventRecord(start, device.stream))
    work()
    check(cu.cuEventRecord(end, device.stream))
    device.synchronize()
    return float(check(cu.cuEventElapsedTime(start, end))) / 1e3


def measure_scan() -> dict[str, float]:
    """Bytes per second of the scan, a read and a copy. It also verifies the scan's results."""
    kernels = Kernels()
    device, stream = kernels.device, kernels.device.stream
    worker = Worker(device)
    handler = Fingerprinter(device, worker, SEED, capacity=1 << 18)
    data, fingerprints = device.allocate(SIZE), device.allocate(SIZE // 256)
    blocks = device.get_attribute("MULTIPROCESSOR_COUNT") * 8
    kernels.launch("fill_with_noise", data, SIZE // 8, blocks=blocks, stream=stream)
    device.clear(fingerprints, SIZE // 256)
    spans = create_span_table(data, SIZE, fingerprints)

    def scan() -> tuple[float, int]:
        handler.prepare("delta", spans)
        seconds = _time_on_gpu(device, worker.launch)
        changes = handler.wait_for_changes()
        pages = handler.drain(changes)
        for index in range(0, len(pages), 97):
            if (compute_host_fingerprint(pages[index], SEED) != changes.fingerprints[index]).any():
                raise AssertionError("a fingerprint differs from the xxhash library's")
        return seconds, len(pages)

    dirty_count = 0
    while count := scan()[1]:
        dirty_count += count
    if dirty_count != SIZE // PAGE_BYTES:
        raise AssertionError(f"{dirty_count} pages were dirty, of {SIZE // PAGE_BYTES}")

    def read() -> None:
        kernels.launch("read_all", data, SIZE // 16, blocks=blocks, stream=stream)

    def copy() -> None:
        check(cu.cuMemcpyDtoDAsync(data, data + SIZE // 2, SIZE // 2, stream))

    seconds = {"scan": median(scan()[0] for _ in range(15))}
    for work in (read, copy):
        seconds[work.__name__] = median(_time_on_gpu(device, work) for _ in range(15))
    return {name: SIZE / time for name, time in seconds.items()}
