"""Captures and restores all that a training step changes. Unchanged weights are never saved."""

import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

import torch

from concordia.integrations.huggingface import randomness
from concordia.parity.store.checksums import compute_checksums


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class TrainingState:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        others: Sequence[Stateful],
        audit: bool,
    ) -> None:
        self.model, self.optimizer, self.others, self._audit = model, optimizer, others, audit
        optimizers = (
            optimizer,
            *(other for other in others if isinstance(other, torch.optim.Optimizer)),
        )
        optimized = dict.fromkeys(chain.from_iterable(map(_list_parameters, optimizers)))
        statistics = [
            buffer
            for module in model.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]
        # Optimizers are often given frozen weights too.
        self.adapter = [tensor for tensor in optimized if tensor.requires_grad] + statistics
        if not self.adapter:
            raise ValueError("the optimizer has no parameter that requires a gradient")
        self.device = self.adapter[0].device
        self.unsaved_name: str | None = None  # of a changed tensor that rules out resuming
        frozen_tensors = self._get_frozen_tensors()
        self._initial_checksums = _compute_named_checksums(frozen_tensors)
        self._initial_versions = {
            name: _get_version(tensor) for name, tensor in frozen_tensors.items()
        }

    def capture_state(self) -> dict[str, Any]:
        others = [stateful.state_dict() for stateful in self.others]
        return {
            "adapter": self.adapter,
            "changed": self._find_changed_tensors(),
            "optimizer": [self.optimizer.state_dict(), others],
            "random": randomness.capture_state(self.device),
        }

    def _get_frozen_tensors(self) -> dict[str, torch.Tensor]:
        """Returns the model's parameters and buffers that are not in the adapter."""
        adapter, model = set(self.adapter), self.model
        tensors = *model.named_parameters(), *model.named_buffers()
        return {name: tensor for name, tensor in tensors if tensor not in adapter}

    def _find_changed_tensors(self) -> dict[str, torch.Tensor]:
        """Compares contents, because a write through `.data` leaves the version counter alone."""
        changed = {}
        tensors = {
            name: tensor
            for name, tensor in self._get_frozen_tensors().items()
            if self._audit or _get_version(tensor) != self._initial_versions.get(name)
        }
        for name, checksum in _compute_named_checksums(tensors).items():
            if checksum == self._initial_checksums.get(name):
                continue
            # A tensor that requires a gradient is trained by an optimizer whose state is unknown.
            if name in self._initial_checksums and not tensors[name].requires_grad:
                changed[name] = tensors[name]
            elif not self.unsaved_name:
                self.unsaved_name = name
                warnings.warn(
                    f"the loop changes {name!r}, which is not saved, so this run cannot be "
                    "resumed: if another optimizer trains it, pass that one after the batches",
                    RuntimeWarning,
                    stacklevel=5,
                )
        return changed

    def load_state(self, state: dict[str, Any]) -> None:
        optimizer, others = state["optimizer"]
        with torch.no_grad():
            for tensor, saved in zip(self.adapter, state["adapter"], strict=True):
                tensor.copy_(saved)
            frozen_tensors = self._get_frozen_tensors()
            for name, saved in state.get("changed", {}).items():
                tensor = frozen_tensors[name]
                if (tensor.shape, tensor.dtype) == (saved.shape, saved.dtype):
                    tensor.copy_(saved)
                else:
                    tensor.data = saved
        for part, saved in zip((self.optimizer, *self.others), (optimizer, *others), strict=True):
            part.load_state_dict(saved)
            if isinstance(part, torch.optim.Optimizer):
                _restore_state_precision(part, saved)
        randomness.restore_state(state["random"], self.device)


def _get_version(tensor: torch.Tensor) -> tuple[int, int]:
    """Changes when `tensor` gets new storage, or is written in place other than through `.data`."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _compute_named_checksums(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    return dict(zip(tensors, compute_checksums(list(tensors.values())), strict=True))


def _list_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _restore_state_precision(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` rounds any state that is more precise than its parameter."""
    parameters = _list_parameters(optimizer)
    for index, saved in state["state"].items():
        loaded = optimizer.state[parameters[index]]
        for name, value in saved.items():
            if torch.is_tensor(value) and loaded[name].dtype != value.dtype:
                loaded[name] = value.to(loaded[name].device)
