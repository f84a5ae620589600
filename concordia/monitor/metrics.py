"""Events and states as Prometheus metrics. No label holds a program's own text."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from concordia.control import StateName, Status

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
# These start at zero, since increase() misses the first step of a series that has just appeared.
_ALERT_EVENTS = (
    "fault",
    "recovered",
    "refused",
    "stalled",
    "unprotected",
    "engine_restarted",
    "restart",
    "isolated",
    "server_engine_died",
    "server_engine_lost",
)


class Metrics:
    """Counters cover all the command's processes, and go on across its restarts."""

    def __init__(self, status: Callable[[], list[Status]], healthy: Callable[[], bool]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._status, self._healthy = status, healthy
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._events = Counter("concordia_events", "Events, by name", ["event"], registry=registry)
        for event in _ALERT_EVENTS:
            self._events.labels(event)
        self._faults = Counter("concordia_faults", "GPU faults", ["injected"], registry=registry)
        for label in ("false", "true"):
            self._faults.labels(label)
        self._recovery = Histogram(
            "concordia_recovery_seconds",
            "From an error to running again",
            buckets=_SECONDS,
            registry=registry,
        )
        self._pause = Histogram(
            "concordia_checkpoint_pause_seconds",
            "How long a checkpoint held the program's streams",
            buckets=_SECONDS,
            registry=registry,
        )
        self._bytes = {
            field: Counter(f"concordia_{field}", meaning, registry=registry)
            for field, meaning in {
                "scanned_bytes": "GPU memory that checkpoints have read",
                "dirty_bytes": "GPU memory that checkpoints have saved",
                "restored_bytes": "GPU memory that recoveries and resumes have put back",
            }.items()
        }

    def observe(self, record: Mapping[str, Any]) -> None:
        self._events.labels(record["event"]).inc()
        for field, counter in self._bytes.items():
            counter.inc(record.get(field, 0))
        match record:
            case {"event": "fault"}:
                self._faults.labels("true" if record.get("injected") else "false").inc()
            case {"event": "recovered", "total_ms": milliseconds}:
                self._recovery.observe(milliseconds / 1e3)
            case {"event": "checkpoint", "pause_ms": milliseconds}:
                self._pause.observe(milliseconds / 1e3)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("concordia_healthy", "Whether /health is 200", self._healthy())
        state = GaugeMetricFamily(
            "concordia_process_state", "1 for the state that it is in", labels=["pid", "state"]
        )
        age = GaugeMetricFamily(
            "concordia_checkpoint_age_seconds", "Time since the last commit", labels=["pid"]
        )
        log = GaugeMetricFamily("concordia_log_bytes", "Host memory in the log", labels=["pid"])
        journal = GaugeMetricFamily(
            "concordia_journal_bytes", "Host memory in the journal", labels=["pid"]
        )
        state_seconds = CounterMetricFamily(
            "concordia_state_seconds", "Time in each state", labels=["pid", "state", "reason"]
        )
        overhead = CounterMetricFamily(
            "concordia_overhead_seconds", "Time that protection has cost", labels=["pid", "cause"]
        )
        snapshots = CounterMetricFamily(
            "concordia_snapshot_bytes",
            "Copies of large pinned buffers that kernels use",
            labels=["pid"],
        )
        for process in self._status():
            pid = str(process.pid)
            for name in get_args(StateName):
                state.add_metric([pid, name], name == process.state)
            if process.checkpoint_age is not None:
                age.add_metric([pid], process.checkpoint_age)
            log.add_metric([pid], process.log_bytes)
            journal.add_metric([pid], process.journal_bytes)
            for name, seconds_by_reason in process.state_seconds.items():
                for reason, seconds in seconds_by_reason.items():
                    state_seconds.add_metric([pid, name, reason], seconds)
            for cause, seconds in process.overhead_seconds.items():
                overhead.add_metric([pid, cause], seconds)
            snapshots.add_metric([pid], process.snapshot_bytes)
        yield from (state, age, log, journal, state_seconds, overhead, snapshots)

    def render(self, accept: str) -> tuple[str, bytes]:
        """The content type and body that suit a request's Accept header."""
        encode, content_type = choose_encoder(accept)
        return content_type, encode(self._registry)
