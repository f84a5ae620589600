"""A program that fills GPU memory, and cycles of suspending and resuming it."""

import json
import sys
import time
from statistics import median

import numpy as np
import xxhash

from tools.benchmark.workloads.faults import Kernels
from tools.harness import Harness, create_python_command
from tools.machine import get_used_gpu_mib, measure_seconds

GIB, CYCLE_COUNT = 1 << 30, 3
COMMAND = create_python_command("tools.benchmark.workloads.suspension")


def measure_suspension(harness: Harness, size_gib: int) -> tuple[dict[str, float], str]:
    """Returns times in seconds with the log's size in GiB, and the memory's digest."""
    process = harness.start(f"{size_gib}-gib", COMMAND, ["--interval=1h"])  # none starts untimed
    process.request(0)
    process.operate("checkpoint")  # the engine has started
    expected = process.request(size_gib)
    first_seconds, suspends, resumes = (
        measure_seconds(lambda: process.operate("checkpoint")),
        [],
        [],
    )
    for _ in range(CYCLE_COUNT):
        used_mib = get_used_gpu_mib()
        suspends.append(measure_seconds(lambda: process.operate("suspend")))
        assert used_mib - get_used_gpu_mib() >= 1024 * size_gib, "suspend did not free the memory"
        resumes.append(measure_seconds(lambda: process.operate("resume")))
        assert process.request(0) == expected, "the memory differs after resume"
        time.sleep(1)  # for its standby
    restores = [event["phases"]["memory"] / 1e3 for event in process.read_events("resumed")]
    log_gib = process.wait_until_protected().log_bytes / GIB
    process.finish()
    samples = {"suspend": suspends, "resume": resumes, "restore": restores}
    medians = {name: median(times) for name, times in samples.items()}
    return {"first checkpoint": first_seconds, "log": log_gib} | medians, expected


def main() -> None:
    """Each input line is a number of GiB to add. The reply is a digest of a sample of each."""
    kernels, blocks = Kernels(), []
    device, stream = kernels.device, kernels.device.stream
    for line in sys.stdin:
        for _ in range(int(line)):
            blocks.append(device.allocate(GIB))
            kernels.launch("fill_with_noise", blocks[-1], GIB // 8, blocks=1024, stream=stream)
        sample = np.empty((len(blocks), 1 << 20), np.uint8)
        for index, block in enumerate(blocks):
            device.download(sample[index], block + index * (GIB // len(blocks)))
        print(json.dumps(xxhash.xxh3_64_hexdigest(sample.tobytes())), flush=True)


if __name__ == "__main__":
    main()
