"""Pure functions over a load's completions and concordia-run's events. Times are in seconds."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concordia.commands.load import Completion

Event = Mapping[str, Any]


def compute_token_rate(
    completions: Iterable["Completion"], start_time: float, end_time: float
) -> float:
    """Tokens per second that arrived in [start_time, end_time). 0 for an empty window."""
    if end_time <= start_time:
        return 0.0
    token_count = sum(
        bisect_left(each.token_times, end_time) - bisect_left(each.token_times, start_time)
        for each in completions
    )
    return token_count / (end_time - start_time)


def compute_token_gaps(
    completions: Iterable["Completion"], start_time: float = -math.inf, end_time: float = math.inf
) -> list[float]:
    """The sorted gaps between consecutive tokens of a request that end in [start_time, end_time).

    Tokens that arrived together have a gap of 0. The time to the first token is not a gap.
    """
    return sorted(
        later - earlier
        for completion in completions
        for earlier, later in pairwise(completion.token_times)
        if start_time <= later < end_time
    )


def compute_percentile(values: Iterable[float], percent: float) -> float:
    """The nearest-rank percentile, for `percent` from 0 to 100. NaN if `values` is empty."""
    ordered = sorted(values)
    if not ordered:
        return math.nan
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)]


def compute_stalls(
    completions: Sequence["Completion"], events: Iterable[Event]
) -> list[float | None]:
    """For each `fault` event, the time to the first token after its process's `recovered` event.

    An entry is None if the process did not recover, or no token followed.
    """
    stalls: list[float | None] = []
    open_faults: dict[int | None, list[tuple[int, float]]] = {}  # pid to (index, fault time)
    for event in events:
        if event["event"] == "fault":
            open_faults.setdefault(event["pid"], []).append((len(stalls), event["time"]))
            stalls.append(None)
        elif event["event"] == "refused":
            open_faults.pop(event["pid"], None)
        elif event["event"] == "recovered":
            token_time = _find_next_token_time(completions, event["time"])
            for index, fault_time in open_faults.pop(event["pid"], []):
                stalls[index] = None if token_time is None else token_time - fault_time
    return stalls


def _find_next_token_time(completions: Iterable["Completion"], after_time: float) -> float | None:
    return min(
        (
            each.token_times[index]
            for each in completions
            if (index := bisect_right(each.token_times, after_time)) < len(each.token_times)
        ),
        default=None,
    )


def compute_protected_share(
    events: Sequence[Event], start_time: float, end_time: float
) -> float | None:
    """The share of [start_time, end_time], outside recoveries, with every process protected.

    A process counts from its first change of state, so `events` must begin with the run, and
    should omit processes that exited before `start_time`. A recovery lasts from `fault` to
    `retried`, or to `recovered` if no retry follows. None if no time is outside recoveries.
    """
    retried_indexes = set()  # of the `recovered` events that a `retried` event follows
    last_recovered_index: dict[int | None, int] = {}
    for index, event in enumerate(events):
        if event["event"] == "recovered":
            last_recovered_index[event["pid"]] = index
        elif event["event"] == "retried":
            retried_indexes.add(last_recovered_index.get(event["pid"]))

    is_protected: dict[int | None, bool] = {}
    recovering_pids: set[int | None] = set()
    protected_seconds = total_seconds = 0.0
    previous_time = start_time
    for index, event in enumerate([*events, {"event": "end", "pid": None, "time": end_time}]):
        event_time = min(max(event["time"], previous_time), end_time)
        if not recovering_pids:
            total_seconds += event_time - previous_time
            if is_protected and all(is_protected.values()):
                protected_seconds += event_time - previous_time
        previous_time, name, pid = event_time, event["event"], event["pid"]
        if name in ("protected", "gap", "unprotected", "suspended", "refused"):
            is_protected[pid] = name == "protected"
        if name == "fault":
            recovering_pids.add(pid)
        elif name in ("retried", "refused") or (
            name == "recovered" and index not in retried_indexes
        ):
            recovering_pids.discard(pid)
    return protected_seconds / total_seconds if total_seconds > 0 else None
