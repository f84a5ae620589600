"""A small tensor-parallel decoder under torchrun. Its two ranks share one GPU, over sockets."""

from collections.abc import Iterator
from statistics import median

from tools.benchmark.results import Comparison, Figure
from tools.benchmark.workloads.nccl_job import Job, measure_peer_death, run_pair
from tools.harness import Harness
from tools.machine import warm_up_page_cache


def measure(harness: Harness) -> Iterator[Figure]:
    warm_up_page_cache()
    (job := Job(harness, "start", 2, False)).run()
    restart_seconds = max(job.read_values("running_time")) - job.start_time
    yield Figure("restart to first collective", f"{restart_seconds:.1f} s")

    baseline, protected = run_pair(harness, "tensor", 2)
    times = protected.read_values("seconds")
    report_times = [event["time"] for event in protected.process.read_events("fault")]
    report_delay = median(
        min(each for each in report_times if each > fault_time) - fault_time
        for fault_time in protected.read_values("fault_time")
    )
    measured = (
        f"median {median(times) * 1e3:.0f} ms (driver's reporting {report_delay * 1e3:.0f}), "
        f"worst {max(times) * 1e3:.0f}"
    )
    comparison = Comparison("a fault in an NCCL job", median(times), "restarting", restart_seconds)
    yield Figure("fault to next collective", measured, "300 ms", median(times) <= 0.3, comparison)
    growth = (f"{name} {value:+.1f}" for name, value in protected.compute_growth().items())
    yield Figure("leaked per recovery and rank", ", ".join(growth))
    added = median(protected.read_values("call_us")) - median(baseline.read_values("call_us"))
    yield Figure("host time added per collective", f"{added:.2f} µs", "1 µs", added <= 1)
    seconds = measure_peer_death(harness)
    yield Figure("peer's death to an error", f"{seconds:.2f} s", "1 s", seconds <= 1)
