"""A loader that Fabric has set up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._base.errors import Error
from .._session.session import Session
from .._torch.data.tracked import Position, StandIn, Stored, unwrapped
from .._torch.data.tracker import Tracker
from . import _compat

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


class FabricPosition(Position):
    """Fabric's wrapper counts the epochs, and begins one only when it is asked for the first batch."""

    def __init__(self, loader: DataLoader, label: str, session: Session, avoid: Any = (), own_iter: Any = None) -> None:
        if not _compat.is_fabric_loader(loader):
            raise Error("rngckpt.fabric.track takes the loaders that fabric.setup_dataloaders returns")
        super().__init__(loader, label, session, avoid, own_iter)

    def _follow(self) -> Tracker:
        tracker = self._track(unwrapped(_compat.inner_loader(self.loader)))
        _compat.set_inner_loader(self.loader, StandIn(tracker.loader, lambda: tracker))
        return tracker

    def _pass_on(self, epoch: int) -> None:
        pass

    def _sampler_epoch(self) -> None:
        return None

    def _begin(self) -> Iterator[object]:
        return self.open()

    def _take_up(self) -> Iterator[object]:
        if self.used:
            _compat.set_epochs_begun(self.loader, _compat.epochs_begun(self.loader) - 1)
        yield from self.open()

    def _source_state(self) -> Stored:
        return {"tracker": self.tracker.state(over=not self.used), "epochs": _compat.epochs_begun(self.loader)}

    def _restore_source(self, state: Stored) -> None:
        _compat.set_epochs_begun(self.loader, state["epochs"])
