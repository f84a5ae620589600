"""The report of a server drill. Every line is escaped, since it can hold the server's text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median

from rich.text import Text

from concordia.commands import load_statistics
from concordia.commands.server_drill import Result
from concordia.events import describe_event, escape_unprintable

_MAX_REASON_COUNT = 3


def _format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def _format_row(label: str, value: str) -> str:
    return f"{label:<20}{value}"


def _format_reasons(reasons: Iterable[str]) -> Iterator[str]:
    """The first distinct reasons, each with its count."""
    counts = list(Counter(reasons).items())
    for reason, count in counts[:_MAX_REASON_COUNT]:
        yield f"  {count:,} x {reason}"
    if remaining_count := sum(count for _, count in counts[_MAX_REASON_COUNT:]):
        yield f"  and {remaining_count:,} more"


def _format_faults(result: Result) -> Iterator[str]:
    faults = result.filter_events("fault")
    stalls = load_statistics.compute_stalls(result.completions, result.events)
    for number, (fault, stall) in enumerate(zip(faults, stalls, strict=True), start=1):
        outcome = "no recovery, or no token after it"
        if stall is not None:
            outcome = f"stall {_format_milliseconds(stall)}"
        offset = fault["time"] - result.start_time
        yield _format_row(
            f"fault {number}", f"at {offset:.1f} s, process {fault['pid']}: {outcome}"
        )
    if measured := [stall for stall in stalls if stall is not None]:
        middle, longest = map(_format_milliseconds, (median(measured), max(measured)))
        yield _format_row("stall", f"median {middle}, max {longest}")
    landed_count, refused_count = result.injection_count, len(result.injection_refusals)
    yield _format_row(
        "injections",
        f"{landed_count} of {result.options.fault_count} landed, {refused_count} refused",
    )
    yield from _format_reasons(result.injection_refusals)


def _format_load(result: Result) -> Iterator[str]:
    errors = result.list_request_errors()
    completed_count = len(result.completions) - len(errors)
    yield _format_row("requests", f"{completed_count:,} completed, {len(errors):,} failed")
    yield from _format_reasons(errors)
    rate = load_statistics.compute_token_rate(
        result.completions, result.start_time, result.end_time
    )
    duration = result.end_time - result.start_time
    yield _format_row("throughput", f"{rate:,.0f} tokens/s over {duration:.1f} s, with the faults")
    if gaps := load_statistics.compute_token_gaps(result.completions):
        middle, high, longest = (
            _format_milliseconds(load_statistics.compute_percentile(gaps, percent))
            for percent in (50, 99, 100)
        )
        yield _format_row("between tokens", f"median {middle}, p99 {high}, max {longest}")


def _format_protection(result: Result) -> Iterator[str]:
    events = [event for event in result.events if event["pid"] not in result.exited_pids]
    share = load_statistics.compute_protected_share(events, result.start_time, result.end_time)
    if share is None:
        return
    shown_share = share if share == 1 else min(share, 0.9999)  # never round up to 100%
    yield _format_row("protected", f"{shown_share:.2%} of the time outside recoveries")
    yield from _format_reasons(
        f"gap: {event['reason']}"
        for event in result.filter_events("gap")
        if result.start_time <= event["time"] <= result.end_time
    )


def format_report(result: Result) -> Text:
    problems, lines = result.list_problems(), []
    if problems and result.output_tail:
        lines.append("The end of the server's output:")
        lines += [f"  {line.expandtabs()}" for line in result.output_tail]
    if not result.startup_error:
        lines += [*_format_faults(result), *_format_load(result), *_format_protection(result)]
    for event in result.events:
        if event["event"] in ("refused", "unprotected", "no_gpu", "restart"):
            subject = f"process {event['pid']}: " if event["pid"] else ""
            lines.append(f"{subject}{describe_event(event) or event.get('reason')}")
    summary = problems or [f"No request failed. Faults survived: {result.injection_count}."]
    return Text("\n").join(
        [
            *(Text(escape_unprintable(line)) for line in lines),
            Text("FAILED", "bold red") if problems else Text("PASSED", "bold green"),
            *(Text(escape_unprintable(line)) for line in summary),
        ]
    )
