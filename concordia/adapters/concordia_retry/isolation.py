"""Finds the request that causes a repeating GPU fault. This is the policy and its events.

A request that meets two faults at one position is a suspect. Suspects rejoin the running batch
group by group, in trials. The only suspect of a fault is run alone: a probe. A trial or probe that
passes the position clears its suspects. Two probes that fault, with a delay and another request's
successful step between them, identify the cause. For a fault in decoding, only a step of decoding
counts: prefill has its own kernels, which can work while every decoding step faults.

A fault without a standby stalls every stream (a request that has output) until one is built. So
probes wait for the standby, and so do the trials of requests without output.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from . import supervisor
from .errors import RetryRefusedError

MAX_FAULTS_WITHOUT_STEP = 12
PROBE_DELAY_SECONDS = 2.0  # so that a burst of transient faults does not fail both probes
STANDBY_TIMEOUT_SECONDS = 20.0
BATCH_LIMIT_SECONDS = 60.0
# For this long after an isolation, one fault makes streams suspects. If they all resumed at once,
# the second fault would not identify a request, and some would stall until the third is recovered.
EARLY_TRIAL_SECONDS = 60.0
MAX_TRIAL_COUNT = 32  # after one fault. More suspects than this are tried in groups
# A retry computes the next token by prefill, so a fault in decoding moves on by one each time.
_POSITION_TOLERANCE = 2
_MAX_REPORTED_REQUESTS = 256
ISOLATION_REASON = "it causes a GPU fault when it runs alone"

Phase = Literal["any", "decode"]


class Progress(NamedTuple):
    accepted_count: int  # of tokens with accepted KV
    output_count: int


class StepPlan(NamedTuple):
    probe_id: str | None  # the request that must run alone
    held_ids: set[str]  # requests that must not be admitted
    failed_ids: list[str]  # isolated requests, which must get their error now


class _State(Enum):
    RESUMED = auto()
    NEEDS_TRIAL = auto()
    NEEDS_PROBE = auto()
    ISOLATED = auto()


@dataclass
class _FaultSite:
    positions: range  # the request's tokens that were in flight at its last fault
    state: _State = _State.RESUMED
    deadline: float = 0.0  # when it stops waiting for a standby
    probe_time: float = 0.0  # the earliest time for its next probe
    failed_probe_step_counts: Counter[Phase] | None = None  # accepted, when a probe last faulted

    def is_near(self, positions: range) -> bool:
        return (
            positions.start <= self.positions.stop + _POSITION_TOLERANCE
            and self.positions.start <= positions.stop + _POSITION_TOLERANCE
        )

    def is_passed(self, progress: Progress) -> bool:
        """A single position also needs the next, which is the first that a retry decodes."""
        return progress.accepted_count >= max(self.positions.stop, self.positions.start + 2)


class Isolation:
    """`is_standby_pending` returns whether a fault would now wait for a standby's rebuild."""

    def __init__(self, is_standby_pending: Callable[[], bool]) -> None:
        self._is_standby_pending = is_standby_pending
        self._sites: dict[str, _FaultSite] = {}  # by request id
        self._probe_id: str | None = None
        self._trial_ids: set[str] = set()
        self._trial_count = 0  # since the last fault
        self._accepted_step_counts: Counter[Phase] = Counter()
        self._faults_since_step: Counter[Phase] = Counter()
        self.needs_decode_step = False  # as the control for a probe that faulted in decoding
        self._repeated_batch_size = 0  # of the last fault that repeated
        self._inconclusive_until = self._batch_limit_until = self._early_trial_until = 0.0
        self._batch_limit = self._reported_batch_limit = 0

    @property
    def is_active(self) -> bool:
        return bool(self._sites)

    def count_accepted_step(self, phase: Phase) -> None:
        for each in {"any", phase}:
            self._accepted_step_counts[each] += 1
            self._faults_since_step[each] = 0
        self.needs_decode_step &= phase != "decode"

    def record_fault(
        self, in_flight: Mapping[str, range], phase: Phase, output_counts: Mapping[str, int]
    ) -> str | None:
        """Returns the id of the request that is now known to be the cause, if any.

        `phase` is "decode" if all of `in_flight` are past their prompts. `output_counts` has all
        unfinished requests.
        """
        request_ids = list(in_flight)[:_MAX_REPORTED_REQUESTS]
        supervisor.report_event(
            "interrupted", request_count=len(in_flight), request_ids=request_ids
        )
        probe_id, trial_ids = self._probe_id, self._trial_ids
        self._probe_id, self._trial_ids, self._trial_count = None, set(), 0
        if not in_flight:
            return None
        self._faults_since_step.update({"any", phase})
        if max(self._faults_since_step.values()) >= MAX_FAULTS_WITHOUT_STEP:
            raise RetryRefusedError(
                f"every batch faults: no step like them succeeded between "
                f"{MAX_FAULTS_WITHOUT_STEP} faults"
            )
        repeated_ids, now = self._update_sites(in_flight), time.monotonic()
        if len(in_flight) == 1 and probe_id is not None and repeated_ids == {probe_id}:
            runnable_ids = output_counts.keys() - self._list_ids(_State.ISOLATED)
            return self._record_failed_probe(probe_id, phase, len(runnable_ids) == 1)
        if repeated_ids:
            self._repeated_batch_size = len(in_flight)
            if now < self._inconclusive_until and len(in_flight) > 1:
                self._batch_limit = len(in_flight) // 2
                self._batch_limit_until = now + BATCH_LIMIT_SECONDS

        # A failed trial explains the fault. Another cause would make the others suspects again.
        failed_trial_ids = repeated_ids & trial_ids
        for request_id in self._list_ids(_State.NEEDS_TRIAL) if failed_trial_ids else ():
            if output_counts.get(request_id):
                self._sites[request_id].state = _State.RESUMED
        are_streams_suspects = now < self._early_trial_until and not failed_trial_ids
        for request_id in in_flight:
            if are_streams_suspects or not output_counts.get(request_id):
                self._sites[request_id].state = _State.NEEDS_TRIAL
        suspect_ids = failed_trial_ids or repeated_ids
        state = _State.NEEDS_PROBE if len(suspect_ids) == 1 else _State.NEEDS_TRIAL
        for request_id in suspect_ids:
            self._sites[request_id].state = state
        return None

    def plan_step(self, requests: Mapping[str, Progress]) -> StepPlan:
        """`requests` has all unfinished requests that do not wait for their clients, by id."""
        self._clear_suspects(requests)
        failed_ids = self._take_failed_ids()
        if self._probe_id is None:
            self._trial_ids = self._trial_ids or self._select_trial(requests)
            self._probe_id = self._select_probe(requests)
        if self._probe_id is not None:
            return StepPlan(self._probe_id, requests.keys() - {self._probe_id}, failed_ids)
        held_ids = self._sites.keys() - self._list_ids(_State.RESUMED)
        if self._trial_ids:  # a new request's fault would count against the trial
            held_ids |= {key for key, each in requests.items() if not each.output_count}
        return StepPlan(None, held_ids - self._trial_ids, failed_ids)

    def get_batch_limit(self) -> int:
        """The maximum number of running requests, or 0 for no limit."""
        if self._batch_limit and time.monotonic() > self._batch_limit_until:
            self._batch_limit = 0
        if self._batch_limit != self._reported_batch_limit:
            self._reported_batch_limit = self._batch_limit
            supervisor.report_event("batch_limit", limit=self._batch_limit or None)
        return self._batch_limit

    def _list_ids(self, *states: _State) -> list[str]:
        return [request_id for request_id, site in self._sites.items() if site.state in states]

    def _update_sites(self, in_flight: Mapping[str, range]) -> set[str]:
        """Returns the ids of the requests whose last fault was at the same position."""
        repeated_ids = set()
        for request_id, positions in in_flight.items():
            site = self._sites.get(request_id)
            if site and site.is_near(positions):
                repeated_ids.add(request_id)
            else:
                site = self._sites[request_id] = _FaultSite(positions)
            site.positions, site.deadline = positions, time.monotonic() + STANDBY_TIMEOUT_SECONDS
        return repeated_ids

    def _clear_suspects(self, requests: Mapping[str, Progress]) -> None:
        self._sites = {
            request_id: site
            for request_id, site in self._sites.items()
            if request_id in requests
            and requests[request_id].accepted_count <= site.positions.stop + _POSITION_TOLERANCE
        }
        for request_id in self._trial_ids & self._sites.keys():
            if self._sites[request_id].is_passed(requests[request_id]):
                self._sites[request_id].state = _State.RESUMED
        self._trial_ids.intersection_update(self._list_ids(_State.NEEDS_TRIAL))
        has_probe_passed = self._probe_id is not None and self._probe_id not in self._sites
        if has_probe_passed:
            self._probe_id = None
        if has_probe_passed or not self._list_ids(_State.NEEDS_TRIAL, _State.NEEDS_PROBE):
            if self._repeated_batch_size > 1:
                # No request faults alone. If the fault returns, it needs a certain batch.
                self._inconclusive_until = time.monotonic() + BATCH_LIMIT_SECONDS
            self._repeated_batch_size = 0

    def _take_failed_ids(self) -> list[str]:
        """An error waits for the standby, since its client is likely to cause the next fault."""
        failed_ids = [
            each
            for each in self._list_ids(_State.ISOLATED)
            if self._is_overdue(each) or not self._is_standby_pending()
        ]
        for request_id in failed_ids:
            del self._sites[request_id]
        return failed_ids

    def _is_overdue(self, request_id: str) -> bool:
        return time.monotonic() >= self._sites[request_id].deadline

    def _may_risk_fault(self, requests: Mapping[str, Progress]) -> bool:
        """True without streams. Else each must have resumed, and no standby may be pending."""
        excluded_ids = self._list_ids(_State.NEEDS_PROBE, _State.ISOLATED)
        stream_ids = {key for key, each in requests.items() if each.output_count}
        stream_ids.difference_update(excluded_ids)
        have_resumed = all(
            self._sites[each].is_passed(requests[each]) for each in stream_ids & self._sites.keys()
        )
        return not stream_ids or (have_resumed and not self._is_standby_pending())

    def _select_trial(self, requests: Mapping[str, Progress]) -> set[str]:
        """The more steps a request has completed, the less likely it is to be the cause."""
        suspect_ids = self._list_ids(_State.NEEDS_TRIAL)
        due_ids = [each for each in suspect_ids if requests[each].output_count]
        if suspect_ids and not due_ids:
            may_risk_fault = self._may_risk_fault(requests)
            due_ids = [each for each in suspect_ids if may_risk_fault or self._is_overdue(each)]
        due_ids.sort(key=lambda each: -requests[each].output_count)
        group_size = math.ceil(len(due_ids) / max(1, MAX_TRIAL_COUNT - self._trial_count))
        self._trial_count += bool(due_ids)
        return set(due_ids[:group_size])

    def _select_probe(self, requests: Mapping[str, Progress]) -> str | None:
        suspect_ids = self._list_ids(_State.NEEDS_PROBE)
        unprobed_ids = [
            each for each in suspect_ids if self._sites[each].failed_probe_step_counts is None
        ]
        if len(unprobed_ids) > 1:  # faults continue without the first, so a batch may be the cause
            return unprobed_ids[0]
        for request_id in suspect_ids:
            if self._sites[request_id].probe_time <= time.monotonic() and (
                self._is_overdue(request_id)
                or (not self._trial_ids and self._may_risk_fault(requests))
            ):
                return request_id
        return None

    def _record_failed_probe(
        self, request_id: str, phase: Phase, is_only_request: bool
    ) -> str | None:
        site = self._sites[request_id]
        self._repeated_batch_size = 0
        previous_counts = site.failed_probe_step_counts
        if previous_counts is not None and (
            is_only_request or self._accepted_step_counts[phase] > previous_counts[phase]
        ):
            site.state = _State.ISOLATED
            self._early_trial_until = time.monotonic() + EARLY_TRIAL_SECONDS
            supervisor.report_event("isolated", request_id=request_id, reason=ISOLATION_REASON)
            return request_id
        site.failed_probe_step_counts = self._accepted_step_counts.copy()
        self.needs_decode_step = phase == "decode"
        site.probe_time = time.monotonic() + PROBE_DELAY_SECONDS
        return None
