"""The 0.6B model under `--hooks`. Two processes per level alternate, without checkpoints."""

from collections.abc import Iterator
from statistics import mean, median

from tools.benchmark.results import Figure
from tools.benchmark.workloads import hooks
from tools.harness import Harness


def measure(harness: Harness) -> Iterator[Figure]:
    pauses = harness.call(hooks.measure_pauses, ["--hooks=all"])
    for form in "cubin", "PTX":
        times_ms = [1e3 * seconds for each, seconds in pauses if each == form]
        measured = ", ".join(f"{each:.2f}" for each in times_ms) + " ms"
        yield Figure(f"pause request to stop, {form}", measured, "1 ms", median(times_ms) <= 1)

    decoders = hooks.Decoders(harness)
    decoders.compare_first_tokens()
    for level in "entry", "all":
        cold_seconds, warm_seconds = (
            sum(event["ms"] for event in group[level].read_events("hooked", "not_hooked")) / 1e3
            for group in (decoders.cold, decoders.warm)
        )
        measured = f"{warm_seconds:.2f} s cached, {cold_seconds:.1f} s uncached"
        yield Figure(f"module loading, {level}", measured, "0.5 s", warm_seconds < 0.5)
    times = decoders.compare_graphs()
    seconds = {
        level: mean(median(times[group[level]]) for group in (decoders.cold, decoders.warm))
        for level in hooks.LEVELS
    }
    for level, goal in ("entry", 0.01), ("all", 0.03):
        cost = seconds[level] / seconds["off"] - 1
        measured = f"{cost:+.1%} of {seconds['off'] / hooks.STEP_COUNT * 1e3:.2f} ms"
        yield Figure(f"graph step, {level}", measured, f"{goal:.0%}", cost <= goal)
