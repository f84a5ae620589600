"""Decides whether a saved training state is from this run. docs/integrations.md has the rules."""

from dataclasses import replace
from typing import Any

import torch

from concordia.integrations.huggingface import legacy, randomness
from concordia.integrations.huggingface.call_site import (
    CallSite,
    find_changed_key,
)
from concordia.integrations.huggingface.code_digest import compute_code_digest
from concordia.integrations.huggingface.identity import (
    TensorDescriber,
    compute_digest,
    compute_model_digest,
    describe_tensor,
)
from concordia.integrations.huggingface.training_batches import BatchFetch
from concordia.integrations.huggingface.training_state import TrainingState
from concordia.integrations.huggingface.training_store import FORMAT
from concordia.parity.store.checksums import compute_checksums

_WEIGHTS_DIFFERENCE = "other trainable weights or optimizer state"
_GENERATOR_DIFFERENCES = {
    "torch": "another state of torch's generators",
    "numpy": "another state of NumPy's generator",
    "python": "another state of Python's generator",
}


class RunIdentity:
    """`digests` are taken at construction, and `start` and `site` when the loop starts."""

    def __init__(self, training: TrainingState, seeded: bool | None, compare_code: bool) -> None:
        self._training, self._seeded, self._compare_code = training, seeded, compare_code
        self.digests = self._compute_digests(describe_tensor)
        self.start: dict[str, Any] = {}
        self.site: CallSite

    def _compute_digests(self, describer: TensorDescriber) -> dict[str, str]:
        model = self._training.model
        optimizer = self._training.optimizer
        others = self._training.others
        names = {parameter: name for name, parameter in model.named_parameters()}
        groups = [
            group | {"params": [(names.get(tensor), tensor.shape) for tensor in group["params"]]}
            for group in optimizer.param_groups
        ]
        step_types = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
        step_objects = [
            stateful for stateful in (optimizer, *others) if isinstance(stateful, step_types)
        ]
        return {
            "model": compute_model_digest(model, set(self._training.adapter), describer),
            "optimizer": compute_digest([optimizer, groups, others], describer=describer),
            "code": compute_code_digest(model, step_objects),
        }

    def record_start(self, site: CallSite) -> None:
        """Records the digests of all that a resumed run overwrites."""
        is_compared = self._compare_code and self._seeded is not False
        self.site = site if is_compared else replace(site, inputs={})
        states = [
            stateful.state_dict() for stateful in (self._training.optimizer, *self._training.others)
        ]
        self.start = {
            "seed": torch.initial_seed(),
            "is_torch_seeded": randomness.is_torch_seeded(),
            "is_numpy_seeded": randomness.is_numpy_seeded(),
            "weights": compute_digest([compute_checksums(self._training.adapter), states]),
            "python_seed": randomness.find_python_seed(),
        } | _hash_generators(randomness.capture_state(self._training.device))

    def is_compatible(self, meta: dict[str, Any]) -> bool:
        """Returns whether `meta` has the current format, and could be this loop's."""
        return (
            meta.get("format") == FORMAT
            and not self.find_identity_difference(meta)
            and not self.find_start_difference(meta["start"], is_reopened=False)
        )

    def find_identity_difference(self, meta: dict[str, Any]) -> str | None:
        is_legacy = meta.get("format", 0) < 2
        identity = self._compute_digests(legacy.describe_tensor) if is_legacy else self.digests
        is_code_compared = self._compare_code and not is_legacy
        for part, current in identity.items():
            if meta.get(part) != current and (part != "code" or is_code_compared):
                return part
        if is_code_compared and find_changed_key(self.site.code, meta.get("loop", {})):
            return "loop's code"
        return None

    def find_effective_difference(self, saved: dict[str, Any], state: dict[str, Any]) -> str | None:
        """Describes a difference from the start `saved` that `state` depends on, seeded or not."""
        if self._seeded is False or "weights" not in saved:  # format 1 has only the seed
            return None
        if saved["weights"] != self.start["weights"]:
            return _WEIGHTS_DIFFERENCE
        # A run that was migrated from format 1 has its real start only in its first fetch.
        first_digests = _hash_generators(BatchFetch._make(state["fetches"][0]).random_state)
        for key, final_digest in _hash_generators(state["random"]).items():
            has_drawn = final_digest not in (saved[key], first_digests[key])
            if has_drawn and saved[key] != self.start[key]:
                return _GENERATOR_DIFFERENCES[key]
        return None

    def find_start_difference(self, saved: dict[str, Any], is_reopened: bool) -> str | None:
        """Describes a difference from `saved` that a restart of one program does not explain.

        `is_reopened` means that an earlier loop of this process had the same directory.
        """
        if self._seeded is False:
            return None
        current, is_strict = self.start, bool(self._seeded)
        # Format 1 has only the seed.
        is_torch_seeded = is_strict or current["is_torch_seeded"] or saved.get("is_torch_seeded")
        is_numpy_seeded = is_strict or current["is_numpy_seeded"] or saved.get("is_numpy_seeded")
        is_reproducible = is_torch_seeded or (is_reopened and saved["seed"] == current["seed"])
        checks = {
            "seed": (is_torch_seeded, "another seed"),
            "weights": (
                is_reproducible or not randomness.has_torch_drawn(self._training.device),
                _WEIGHTS_DIFFERENCE,
            ),
            "torch": (is_reproducible, _GENERATOR_DIFFERENCES["torch"]),
            "numpy": (is_numpy_seeded, _GENERATOR_DIFFERENCES["numpy"]),
            "python": (is_strict, _GENERATOR_DIFFERENCES["python"]),
            "python_seed": (
                None not in (current["python_seed"], saved.get("python_seed")),
                "another seed of Python's generator",
            ),
        }
        for key, (is_compared, description) in checks.items():
            if is_compared and saved.get(key, current[key]) != current[key]:
                return description
        return None


def _hash_generators(random_state: dict[str, Any]) -> dict[str, str]:
    return {
        "torch": compute_digest([random_state["cpu"], random_state["gpu"]]),
        "numpy": compute_digest(random_state["numpy"]),
        "python": compute_digest(random_state["python"]),
    }
