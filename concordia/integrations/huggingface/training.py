"""A training loop that resumes after its process dies."""

import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import torch

from concordia.integrations.huggingface import randomness
from concordia.integrations.huggingface.call_site import inspect_call_site
from concordia.integrations.huggingface.loop_directories import LoopDirectories
from concordia.integrations.huggingface.state_directory import (
    StateDirectoryPath,
    create_state_root,
    require_one_rank,
)
from concordia.integrations.huggingface.training_batches import BatchFetch, compute_batch_digest
from concordia.integrations.huggingface.training_identity import RunIdentity
from concordia.integrations.huggingface.training_resume import resume_training
from concordia.integrations.huggingface.training_state import Stateful, TrainingState
from concordia.integrations.huggingface.training_store import FORMAT, TrainingStore, open_session

_used_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_loop_directories: dict[Path, LoopDirectories] = {}  # of this process, by state directory


def resumable_steps[Batch](
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    *others: Stateful,
    epochs: int = 1,
    every: int = 1,
    state_dir: StateDirectoryPath = None,
    seeded: bool | None = None,
    compare_code: bool = True,
    audit: bool = True,
) -> Iterator[Batch]:
    """Yields the batches that no earlier process has trained on, from the state that it reached.

    `others` are a scheduler, a gradient scaler or the like. The state is saved at the end of the
    loop's body, once per `every` optimizer steps.

    With `seeded=True` the saved run must have started from the same weights and random state, and
    with `seeded=False` from any. By default this depends on which generators the program seeded,
    and on whether the saved run had finished.
    With `audit=False` a checkpoint hashes only the frozen tensors whose version counter changed.
    """
    require_one_rank()
    if epochs < 1 or every < 1:
        raise ValueError(f"epochs and every must be at least 1, not {epochs} and {every}")
    if epochs > 1 and isinstance(batches, Iterator):
        raise ValueError("an iterator is exhausted after one epoch: pass a DataLoader or a list")
    if optimizer in _used_optimizers:
        raise ValueError("optimizer was already used in a loop: for several epochs, pass `epochs`")
    training = TrainingState(model, optimizer, others, audit)
    identity = RunIdentity(training, seeded, compare_code)
    root = create_state_root(state_dir).resolve()
    _used_optimizers.add(optimizer)
    stream = ((index, batch) for _ in range(epochs) for index, batch in enumerate(batches))
    return _run_loop(training, identity, stream, every, root)


def _run_loop[Batch](
    training: TrainingState,
    identity: RunIdentity,
    stream: Iterator[tuple[int, Batch]],
    every: int,
    root: Path,
) -> Iterator[Batch]:
    identity.record_start(inspect_call_site(sys._getframe(1)))
    site = identity.site
    directories = _loop_directories.setdefault(root, LoopDirectories(root))
    selection = directories.select_directory(
        site, identity.start["weights"], identity.is_compatible
    )
    steps: list[None] = []  # since the last checkpoint
    hook = training.optimizer.register_step_post_hook(lambda *_: steps.append(None))
    with hook, open_session(selection.path) as session:
        store = TrainingStore(
            session, training.device, directories.describe_origin(site, session.saved_meta)
        )
        done_count, fetches, data_digest = resume_training(
            training, identity, stream, store, selection
        )
        unsaved_checkpoint = None
        for number in count(done_count):
            fetch = BatchFetch(number, randomness.capture_state())
            if (item := next(stream, None)) is None:
                break
            index, batch = item
            first_fetch, epoch_fetch, _ = fetches or [fetch] * 3
            fetches = [first_fetch, epoch_fetch if index else fetch, fetch]
            batch_digest = compute_batch_digest(batch)  # before the body alters it
            if number == index == data_digest.batch_count and (
                not number or randomness.is_equal(fetch.random_state, randomness.capture_state())
            ):
                data_digest.add_batch(batch_digest)
            meta = {"batches": number + 1, "last_batch": batch_digest, "data": asdict(data_digest)}
            previous_step_count = len(steps)
            yield batch
            # Without a step, gradients are being accumulated, and they are not saved.
            unsaved_checkpoint = (meta, fetches) if len(steps) > previous_step_count else None
            if unsaved_checkpoint and len(steps) >= every:
                _save_checkpoint(training, identity, store, *unsaved_checkpoint)
                steps.clear()
                unsaved_checkpoint = None
        if unsaved_checkpoint:
            _save_checkpoint(training, identity, store, *unsaved_checkpoint)
        store.mark_finished()
    directories.mark_finished(selection)
    if done_count and not store.has_saved:
        warnings.warn(
            f"the loop in {str(selection.path)!r} had finished its {done_count} batches, so "
            "this one ran no step, and the model has the saved weights: to train again, remove "
            "that directory",
            RuntimeWarning,
            stacklevel=2,
        )


def _save_checkpoint(
    training: TrainingState,
    identity: RunIdentity,
    store: TrainingStore,
    meta: dict[str, Any],
    fetches: object,
) -> None:
    state = training.capture_state() | {"fetches": fetches}
    meta = meta | {
        "start": identity.start,
        "unsaved": training.unsaved_name,
        "loop": identity.site.code,
    }
    store.save(state, {"format": FORMAT} | meta | identity.digests)
