"""Saves a training state as a session's regions. docs/log-format.md has the format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from concordia.integrations.huggingface.packing import PackedState, unpack
from concordia.session import Session, exit_status

FORMAT = 2  # of the regions, the meta and the digests in it


@contextmanager
def open_session(directory: Path) -> Iterator[Session]:
    """After `break`, the generator is closed by its finalizer, whose exceptions Python ignores."""
    with Session(directory) as session:
        try:
            yield session
        except GeneratorExit:
            try:
                session.close()
            except Exception as error:
                exit_status.record_failure(error)
            raise


class TrainingStore:
    """Packs each part into one region, since optimizers add and replace tensors as they go."""

    def __init__(self, session: Session, device: torch.device, origin: dict[str, Any]) -> None:
        """`origin` is added to the meta of each checkpoint."""
        self.session, self._device, self._origin = session, device, origin
        self._regions: dict[str, torch.Tensor] = {}
        self.has_saved = False

    def save(self, state: dict[str, Any], meta: dict[str, Any]) -> None:
        outlines = {}
        for name, part in state.items():
            packed = PackedState(part)
            packed.write(self._get_region(name, packed.size))
            outlines[name] = packed.outline
        self.session.checkpoint(meta | self._origin | {"outlines": outlines})
        self.has_saved = True

    def mark_finished(self) -> None:
        """Leaves the regions as they were last saved or loaded."""
        if meta := self.session.saved_meta:
            self.session.checkpoint(meta | self._origin | {"finished": True})

    def load(self, meta: dict[str, Any]) -> dict[str, Any]:
        for name, entry in self.session.saved.items():
            self._get_region(name, entry.size)
        self.session.restore()
        return {
            name: unpack(outline, self._regions[name], str(self._device))
            for name, outline in meta["outlines"].items()
        }

    def _get_region(self, name: str, size: int) -> torch.Tensor:
        if name in self._regions and len(self._regions[name]) != size:
            self.session.unregister(name)
            del self._regions[name]
        if name not in self._regions:
            device = self._device if name in ("adapter", "changed", "optimizer") else "cpu"
            self._regions[name] = torch.empty(size, dtype=torch.uint8, device=device)
            self.session.register(name, self._regions[name])
        return self._regions[name]
