"""Chooses a loop's subdirectory. A restarted sweep may skip loops, so order is not enough."""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from concordia.integrations.huggingface.call_site import CallSite, find_changed_key
from concordia.log import LogError, StateDirectory
from concordia.settings import ATTEMPT_VARIABLE

type Meta = dict[str, Any]

_MAX_ATTEMPT_COUNT = 64  # in a loop's meta


@dataclass(frozen=True)
class Selection:
    number: int
    path: Path
    next_number: int  # the default for the next loop, once this one has finished
    is_reopened: bool  # an earlier loop of this process had the directory
    is_restart: bool  # an earlier attempt of this concordia-run wrote it
    is_interrupted: bool  # the run that wrote it left a loop unfinished


class LoopDirectories:
    """One process's use of the `training` subdirectories of `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._attempt = os.environ.get(ATTEMPT_VARIABLE) or f"{os.urandom(16).hex()}:1"
        self._next_number = 1
        self._opened_numbers: set[int] = set()
        self._finished_numbers: set[int] = set()
        self._unfinished_number: int | None = None

    def select_directory(
        self, site: CallSite, weights_digest: str, is_compatible: Callable[[Meta], bool]
    ) -> Selection:
        """Prefers a compatible state with the same initial weights, then with the same site."""
        metas, default = self._read_metas(), self._next_number
        while default in self._finished_numbers:
            default += 1

        def is_same_site(meta: Meta) -> bool:
            return (meta.get("lines"), meta.get("iteration")) == (site.lines, site.iteration)

        def is_interrupted(meta: Meta) -> bool:
            return is_same_site(meta) and any(
                not other.get("finished") and _get_run_ids(other) & _get_run_ids(meta)
                for other in metas.values()
            )

        def is_other_loop(meta: Meta) -> bool:
            if self._is_restart(meta):
                is_same = is_same_site(meta) and is_compatible(meta)
            else:
                is_same = meta.get("iteration") == site.iteration and (
                    is_interrupted(meta)
                    or not find_changed_key(site.inputs, meta.get("inputs", {}))
                )
            return bool(meta.get("finished")) and not is_same

        def get_weights(number: int) -> object:
            return metas.get(number, {}).get("start", {}).get("weights")

        def get_priority(number: int) -> tuple[bool, bool, bool, int]:
            has_same_weights = get_weights(number) == weights_digest
            return has_same_weights, is_same_site(metas[number]), number == default, -number

        # Unseeded loops are all compatible, so another directory must also match in site or
        # weights.
        candidates = [
            number
            for number, meta in metas.items()
            if number not in self._finished_numbers
            and is_compatible(meta)
            and not is_other_loop(meta)
            and (
                number == default
                or is_same_site(meta)
                or get_weights(number) == weights_digest != get_weights(default)
            )
        ]
        number = self._unfinished_number or max(candidates, key=get_priority, default=default)
        next_number = max(number, default) + 1
        if number != self._unfinished_number and is_other_loop(metas.get(number, {})):
            skipped_path = self._get_path(number)
            number = max([*metas, *self._opened_numbers]) + 1
            warnings.warn(
                f"{str(skipped_path)!r} holds a finished loop with other inputs, so this loop "
                f"trains from its start in {str(self._get_path(number))!r}",
                RuntimeWarning,
                stacklevel=3,
            )
        meta = metas.get(number, {})
        is_reopened = number in self._opened_numbers
        self._opened_numbers.add(number)
        self._unfinished_number = number
        path, is_restart = self._get_path(number), self._is_restart(meta)
        return Selection(number, path, next_number, is_reopened, is_restart, is_interrupted(meta))

    def mark_finished(self, selection: Selection) -> None:
        self._finished_numbers.add(selection.number)
        self._next_number, self._unfinished_number = selection.next_number, None

    def describe_origin(self, site: CallSite, saved_meta: Meta | None) -> Meta:
        """Returns the meta fields that `select_directory` reads in a later process."""
        earlier = [
            attempt
            for attempt in (saved_meta or {}).get("attempts", [])
            if attempt != self._attempt
        ]
        attempts = [*earlier, self._attempt][-_MAX_ATTEMPT_COUNT:]
        return {
            "attempts": attempts,
            "inputs": site.inputs,
            "lines": site.lines,
            "iteration": site.iteration,
            "arguments": site.arguments,
        }

    def _is_restart(self, meta: Meta) -> bool:
        """A second process of one attempt, as in a shell script, is not a restart."""
        is_same_run = _get_run_id(self._attempt) in _get_run_ids(meta)
        return is_same_run and self._attempt not in meta["attempts"]

    def _get_path(self, number: int) -> Path:
        return self._root / ("training" if number == 1 else f"training-{number}")

    def _read_metas(self) -> dict[int, Meta]:
        """A log that is empty, damaged or in use has an empty meta."""
        metas: dict[int, Meta] = {}
        for path in self._root.iterdir():
            if match := re.fullmatch(r"training(?:-([2-9]|[1-9][0-9]+))?", path.name):
                metas[number := int(match[1] or 1)] = {}
                with suppress(LogError, OSError), StateDirectory(path, write=False) as directory:
                    metas[number] = directory.manifest.meta or {}
        return metas


def _get_run_id(attempt: str) -> str:
    return attempt.partition(":")[0]


def _get_run_ids(meta: Meta) -> set[str]:
    return set(map(_get_run_id, meta.get("attempts", [])))
