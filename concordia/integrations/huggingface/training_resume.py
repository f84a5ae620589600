"""Checks a saved training state against this run, skips its batches and restores it."""

import warnings
from collections.abc import Iterator
from typing import Any

from concordia.integrations.huggingface import legacy, randomness
from concordia.integrations.huggingface.call_site import find_changed_key
from concordia.integrations.huggingface.identity import describe_tensor
from concordia.integrations.huggingface.loop_directories import Selection
from concordia.integrations.huggingface.training_batches import (
    BatchFetch,
    DataDigest,
    compute_batch_digest,
)
from concordia.integrations.huggingface.training_identity import RunIdentity
from concordia.integrations.huggingface.training_state import TrainingState
from concordia.integrations.huggingface.training_store import FORMAT, TrainingStore
from concordia.log import LogTooNew
from concordia.session import SessionError


class DifferentRun(SessionError):
    """The saved state belongs to another model, optimizer or data. Nothing was changed."""


def resume_training(
    training: TrainingState,
    identity: RunIdentity,
    stream: Iterator[tuple[int, Any]],
    store: TrainingStore,
    selection: Selection,
) -> tuple[int, list[BatchFetch], DataDigest]:
    """Skips the batches that are done. Returns their number, the saved fetches and their digest."""
    data_digest = DataDigest()
    if (meta := store.session.saved_meta) is None:
        return 0, [], data_digest

    def create_mismatch_error(cause: str) -> DifferentRun:
        directory = str(store.session.state_dir)
        return DifferentRun(
            f"{directory!r} is from {cause}: remove it, or choose another directory"
        )

    if meta.get("format", 0) > FORMAT:
        raise LogTooNew.of("the training state", meta["format"], FORMAT)
    is_legacy = meta.get("format", 0) < 2
    describer = legacy.describe_tensor if is_legacy else describe_tensor
    if part := identity.find_identity_difference(meta):
        hint = " (compare_code=False accepts that)" if part.endswith("code") else ""
        raise create_mismatch_error(f"a run whose {part} differed{hint}")
    if name := meta.get("unsaved"):
        raise create_mismatch_error(f"a run that changed {name!r}, which is not saved")
    state = store.load(meta)
    start = meta.get("start") or {"seed": randomness.get_torch_seed(state["random"])}
    difference = identity.find_start_difference(start, selection.is_reopened)
    # A difference in unseeded state is expected only after a crash.
    unseeded_change = (
        None if selection.is_restart else identity.find_effective_difference(start, state)
    )
    if meta.get("finished") and not selection.is_interrupted:
        difference = difference or unseeded_change
    if difference:
        raise create_mismatch_error(
            f"a run that started with {difference} (seeded=False accepts that)"
        )
    fetches = list(map(BatchFetch._make, state["fetches"]))
    saved_data_digest = DataDigest(**meta.get("data", {}))
    random_states, item = dict(fetches), None
    for number in range(meta["batches"]):
        if number in random_states:
            randomness.restore_state(random_states[number])
        if (item := next(stream, None)) is None:
            raise create_mismatch_error(
                f"a run of {meta['batches']} batches, and this one has {number}"
            )
        if number < saved_data_digest.batch_count:
            data_digest.add_batch(compute_batch_digest(item[1]))
    if data_digest != saved_data_digest or (
        item and compute_batch_digest(item[1], describer) != meta["last_batch"]
    ):
        raise create_mismatch_error("a run with other batches, or another order of them")
    # A restart can change a time or a run's name, but has the same arguments.
    if name := find_changed_key(identity.site.inputs, meta.get("inputs", {})):
        if meta.get("arguments") not in (None, identity.site.arguments):
            raise create_mismatch_error(
                f"a run with other arguments and another value of {name!r} "
                "(seeded=False accepts that)"
            )
        if not selection.is_restart:
            unseeded_change = f"another value of {name!r}"
    if unseeded_change:
        warnings.warn(
            f"resuming the run in {str(selection.path)!r}, which started with {unseeded_change}: "
            "if this is another run, remove that directory, and otherwise pass seeded=False",
            RuntimeWarning,
            stacklevel=3,
        )
    training.load_state(state)
    if not is_legacy:
        identity.start = start
    return meta["batches"], [fetches[0], *fetches[-2:]], data_digest
