"""The unfinished requests with their tokens, and the search for one that kills the engine.

A death costs a restart, so the search takes no more deaths than a linear one. Of n requests that
an engine died with, only sqrt(n) run at once until they make progress: the window. Those that meet
a second death without progress then generate a few tokens alone: a probe. One whose probe kills an
engine that has completed a control request is isolated.
"""

import copy
import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest, FinishReason

from ..versions import remove_prompt_scoring

# A resumed request's first token comes from a prefill, so progress needs more than that one.
PROBE_TOKEN_COUNT = 8
CONTROL_REQUEST_ID = "concordia-control"  # vLLM drops the output of a request that it does not know


class Stage(IntEnum):
    CLEARED, WINDOW, PROBE = range(3)


@dataclass
class Entry:
    request: Any
    token_ids: list[int] = field(default_factory=list)
    is_submitted: bool = False
    progress_token_count: int = PROBE_TOKEN_COUNT  # with this many tokens, it has made progress
    # Progress resets the rest.
    stage: Stage = Stage.CLEARED
    death_count: int = 0
    failed_probe_count: int = 0


def _create_control_entry() -> Entry:
    parameters = SamplingParams(temperature=0, max_tokens=PROBE_TOKEN_COUNT, ignore_eos=True)
    return Entry(
        EngineCoreRequest(CONTROL_REQUEST_ID, [0], None, parameters, None, 0.0, None, None, None)
    )


class RequestLedger:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # by request id, in order of arrival
        self._probe: Entry | None = None
        self._probe_max_tokens: int | None = None  # if it is less than the request's
        self._window_size, self._needs_control = 0, True
        self.is_holding = False  # whether some entry may need to be submitted

    def add_request(self, request: Any, is_submitted: bool) -> None:
        self.entries[request.request_id] = Entry(request, is_submitted=is_submitted)
        self.is_holding |= not is_submitted

    def remove_request(self, request_id: str) -> None:
        if self.entries.pop(request_id, None) is self._probe:
            self._probe = None

    def remove_aborts(self, outputs: list[Any]) -> list[Any]:
        """An engine that gets SIGTERM aborts its requests before it exits. They must continue."""
        return [
            each
            for each in outputs
            if each.finish_reason != FinishReason.ABORT or each.request_id not in self.entries
        ]

    def record_outputs(self, outputs: list[Any]) -> bool:
        """Returns whether a client's request has finished, or passed the point of its last death.

        Removes the finish reason from the output that ends a probe but not its request.
        """
        has_progress = False
        for output in outputs:
            if not (entry := self.entries.get(output.request_id)):
                continue
            entry.token_ids += output.new_token_ids
            is_complete = output.finish_reason in (FinishReason.STOP, FinishReason.LENGTH)
            if is_complete or len(entry.token_ids) >= entry.progress_token_count:
                entry.stage, entry.death_count, entry.failed_probe_count = Stage.CLEARED, 0, 0
                has_progress |= output.request_id != CONTROL_REQUEST_ID
            if entry is self._probe and self._is_probe_limit(entry, output):
                output.finish_reason = self._probe = None
                entry.is_submitted = False
            elif output.finish_reason is not None:
                self.remove_request(output.request_id)
        return has_progress

    def record_death(self, is_external: bool) -> Any:
        """Returns the request that is now known to kill the engine, or None.

        A signal from outside may be the OOM killer's, but more often has no cause in a request.
        So it takes one more of those to start the search, and one more to end it.
        """
        self.remove_request(CONTROL_REQUEST_ID)
        probe, self._probe = self._probe, None
        self.is_holding = self._needs_control = True
        for entry in self.entries.values():
            if entry.is_submitted:
                entry.is_submitted = False
                entry.progress_token_count = len(entry.token_ids) + PROBE_TOKEN_COUNT
                entry.death_count += 1
                entry.stage = Stage(min(entry.death_count - is_external, Stage.PROBE))
        suspect_count = sum(entry.stage != Stage.CLEARED for entry in self.entries.values())
        self._window_size = math.ceil(math.sqrt(suspect_count))
        if not probe:
            return None
        probe.failed_probe_count += 1
        return probe.request if probe.failed_probe_count > is_external else None

    def take_submissions(self) -> list[tuple[Any, list[int]]]:
        """The requests to submit now, each with the tokens that it has generated."""
        if self._probe or not self.is_holding:
            return []
        held_entries = [entry for entry in self.entries.values() if not entry.is_submitted]
        self._probe = next((entry for entry in held_entries if entry.stage == Stage.PROBE), None)
        if self._probe and self._needs_control:
            self._needs_control = False
            self._probe = self.entries[CONTROL_REQUEST_ID] = _create_control_entry()
        if self._probe:
            return [self._submit_entry(self._probe)]
        entries = self._limit_to_window(held_entries)
        self.is_holding = len(entries) < len(held_entries)
        return [self._submit_entry(entry) for entry in entries]

    def _limit_to_window(self, held_entries: list[Entry]) -> list[Entry]:
        """Returns a prefix, so that new requests cannot starve the suspects."""
        running_count = sum(
            entry.is_submitted and entry.stage == Stage.WINDOW for entry in self.entries.values()
        )
        for index, entry in enumerate(held_entries):
            running_count += entry.stage == Stage.WINDOW
            if running_count > self._window_size:
                return held_entries[:index]
        return held_entries

    def _submit_entry(self, entry: Entry) -> tuple[Any, list[int]]:
        entry.is_submitted, self._probe_max_tokens = True, None
        request = copy.copy(entry.request)
        if request.sampling_params:
            request.sampling_params = parameters = copy.copy(request.sampling_params)
            if entry.token_ids:
                remove_prompt_scoring(parameters)
            max_tokens = entry.progress_token_count
            if entry is self._probe and max_tokens < parameters.max_tokens:
                parameters.max_tokens = self._probe_max_tokens = max_tokens
                parameters.min_tokens = min(parameters.min_tokens, max_tokens)
        return request, list(entry.token_ids)

    def _is_probe_limit(self, entry: Entry, output: Any) -> bool:
        is_length = output.finish_reason == FinishReason.LENGTH
        return is_length and len(entry.token_ids) == self._probe_max_tokens
