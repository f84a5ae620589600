"""Named state for the ranks of a job, which must all restore the same checkpoint.

Each rank has two sessions, and writes them alternately. It overwrites one only after all ranks have
committed the other, so at any time some checkpoint is complete on all ranks.
"""

import os
import re
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from concordia.errors import SessionError
from concordia.log import LogInUse, StateDirectory, manifest
from concordia.log.directory import LOG_NAME
from concordia.session.regions import HandlerName
from concordia.session.session import Checkpoint, Session
from concordia.settings import Settings, resolve_state_path


class _Version(NamedTuple):
    """Identifies a checkpoint on all ranks. Retries and other jobs share numbers, but not IDs."""

    number: int
    checkpoint_id: str


class _SavedLog(NamedTuple):
    rank: int
    rank_count: int
    version: _Version
    path: Path


class JobSession:
    """All ranks of `group` call `restore` and `checkpoint` together. `options` are Session's."""

    def __init__(
        self, state_dir: str | os.PathLike[str] | None = None, group: Any = None, **options: Any
    ) -> None:
        self._group, self._rank_count = group, dist.get_world_size(group)
        self._rank = dist.get_rank(group)
        self._root = directory = resolve_state_path(state_dir, Settings.load(os.environ))
        directory.mkdir(0o700, parents=True, exist_ok=True)
        # Distinguishes a rank whose first checkpoint failed from one whose directory is lost.
        self._start_marker = directory / f"rank-{self._rank}.started"
        with ExitStack() as stack:
            names = (f"rank-{self._rank}-{session}" for session in "ab")
            self._sessions = [
                stack.enter_context(Session(directory / name, **options)) for name in names
            ]
            self._close = stack.pop_all().close
        self._committed_number = 0  # of the last checkpoint that all ranks have committed
        self._pending_checkpoint: Checkpoint | None = None  # of `_sessions[0]`
        self._has_unrestored_state = any(session.saved_meta for session in self._sessions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def register(self, name: str, array: Any, handler: HandlerName = "fingerprint") -> None:
        if not isinstance(handler, str):
            raise ValueError(
                "a job's regions cannot be paged: one set of flags cannot track two logs"
            )
        for session in self._sessions:
            session.register(name, array, handler)

    def restore(self) -> dict[str, Any] | None:
        """Fills the regions from the newest checkpoint that all ranks have; returns its meta."""
        self._confirm_last_checkpoint()
        own_logs = {
            _describe_log(self._rank, session.state_dir, meta): session
            for session in self._sessions
            if (meta := session.saved_meta)
        }
        gathered = self._all_gather((list(own_logs), self._find_foreign_logs()))
        logs = [log for rank_logs, _ in gathered for log in rank_logs]
        foreign_logs = {
            log: rank
            for rank, (_, rank_foreign_logs) in enumerate(gathered)
            for log in rank_foreign_logs
        }
        version = self._choose_version(logs, foreign_logs)
        have_started = self._all_gather(bool(own_logs) or self._start_marker.exists())
        is_first_attempt = all(have_started) and all(log.version.number == 1 for log in logs)
        if logs and not version and not is_first_attempt:
            raise SessionError(
                "no checkpoint is on all ranks: a rank's directory is lost, or is another job's"
            )
        selected_session = next(
            (session for log, session in own_logs.items() if log.version == version), None
        )
        meta = selected_session.restore() if selected_session else None
        self._all_gather(None)  # a barrier: no rank discards a log before all have restored
        self._sessions.sort(key=lambda session: session is selected_session)
        for session in self._sessions:
            if session is not selected_session:
                session.reset()
        self._committed_number, self._has_unrestored_state = version.number if version else 0, False
        return meta and dict(meta["meta"])

    def checkpoint(self, meta: Mapping[str, Any] | None = None, **options: Any) -> Checkpoint:
        """Waits for all ranks' last checkpoints, and then starts this rank's next."""
        # Validates it first, so that an error names the caller's meta.
        manifest.encode_meta(meta or {})
        if not self._committed_number:
            self._start_marker.touch()
        checkpoint_id = self._confirm_last_checkpoint()
        if self._has_unrestored_state:
            raise SessionError("the directory holds a checkpoint: call restore() first")
        record = {
            "number": self._committed_number + 1,
            "id": checkpoint_id,
            "ranks": self._rank_count,
        }
        self._pending_checkpoint = self._sessions[0].checkpoint(
            record | {"meta": dict(meta or {})}, **options
        )
        return self._pending_checkpoint

    def _find_foreign_logs(self) -> list[_SavedLog]:
        """Returns the checkpoints in this rank's directory that no rank of the job has open."""
        logs = []
        for path in self._root.iterdir():
            if (match := re.fullmatch(r"rank-(\d+)-[ab]", path.name)) and (
                path / LOG_NAME
            ).exists():
                with suppress(LogInUse), StateDirectory(path, write=False) as directory:
                    if meta := directory.manifest.meta:
                        logs.append(_describe_log(int(match[1]), path, meta))
        return logs

    def _choose_version(
        self, logs: list[_SavedLog], foreign_logs: dict[_SavedLog, int]
    ) -> _Version | None:
        """Returns the newest common version, or raises if starting from it would lose a newer one.

        `foreign_logs` maps each log to the rank that found it. No rank is ever more than one
        checkpoint ahead of another, so a larger difference means that a log is missing.
        """
        version = self._find_newest_common_version(logs)
        number = version.number if version else 0
        rank_counts = {log.rank_count for log in (logs if version else [*logs, *foreign_logs])}
        if other_counts := rank_counts - {self._rank_count}:
            raise SessionError(
                f"the state is from a job of {min(other_counts)} ranks, not {self._rank_count}"
            )
        newest = self._find_newest_common_version([*logs, *foreign_logs])
        for log, finder in foreign_logs.items():
            is_complete = log.version == newest and log.version.number > number
            if is_complete or log.version.number > number + 1:
                raise SessionError(
                    f"rank {finder} found checkpoint {log.version.number} of rank {log.rank} in "
                    f"{str(log.path)!r}: give each rank the directory that it had, or move the logs"
                )
        return version

    def _find_newest_common_version(self, logs: list[_SavedLog]) -> _Version | None:
        versions = [
            {log.version for log in logs if log.rank == rank} for rank in range(self._rank_count)
        ]
        return max(set.intersection(*versions), default=None)

    def _confirm_last_checkpoint(self) -> str:
        """Raises unless all ranks committed the last checkpoint. Returns an ID for the next."""
        pending_checkpoint, self._pending_checkpoint, failure = self._pending_checkpoint, None, None
        try:
            is_committed = bool(pending_checkpoint and pending_checkpoint.wait())
        except Exception as error:
            is_committed, failure = False, error
        outcomes, checkpoint_ids = zip(
            *self._all_gather((is_committed, uuid.uuid4().hex)), strict=True
        )
        # After a failure the same session is written again, with the same number.
        if len(set(outcomes)) > 1 or failure:
            raise failure or SessionError("the last checkpoint failed on another rank")
        if pending_checkpoint:
            self._sessions.reverse()
            self._committed_number += 1
        return str(checkpoint_ids[0])

    def _all_gather(self, value: Any) -> list[Any]:
        values = [None] * self._rank_count
        dist.all_gather_object(values, value, self._group)
        return values


def _describe_log(rank: int, path: Path, meta: Mapping[str, Any]) -> _SavedLog:
    return _SavedLog(rank, meta["ranks"], _Version(meta["number"], meta.get("id", "")), path)
