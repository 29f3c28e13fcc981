"""Exact resumes for Accelerate: `model, loader = rngckpt.accelerate.track(accelerator, model, loader)`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._base.errors import Error
from .._base.patches import Function, Patches, attached
from .._base.versions import Tested
from .._session.snapshot import Saved
from .._session.stores import Beside
from .._torch.model.leftovers import after_each_step
from .._torch.tracking import Tracking
from ._loader import PreparedPosition

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["track"]

_CALL = "rngckpt.accelerate.track"
_TESTED = Tested("accelerate")
_WITNESS = "torch.cpu"  # Accelerate saves this generator too


class _AccelerateAdapter:
    def __init__(self, accelerator: Accelerator) -> None:
        self.session = Tracking(_CALL, (accelerator,), _TESTED)
        self._patches = Patches(self.session.guard)
        self._patches.wrap(accelerator, "save_state", self._save)
        self._patches.wrap(accelerator, "load_state", self._load)
        self._register_hook = accelerator.register_load_state_pre_hook
        after_each_step(self._stepped)

    def _stepped(self, _optimizer: object) -> None:
        loaders = self.session.loaders.values()
        if all(loader.saved is not None for loader in loaders):
            for loader in loaders:
                loader.bypass()

    def _save(self, original: Function, *args: object, **kwargs: object) -> object:
        """Rank 0 writes the manifest once it has every rank's entry, so the directory is complete by then."""
        directory = original(*args, **kwargs)
        self.session.try_save(Beside(directory), self.session.steps)
        return directory

    def _load(self, original: Function, *args: object, **kwargs: object) -> Any:
        directories: list[str] = []
        generators = self.session.generators()
        before = generators.read()
        with self._register_hook(lambda _models, directory: directories.append(directory)):
            result = original(*args, **kwargs)
        loaded = generators.read()

        def check_same_save(saved: Saved) -> None:
            states = {} if saved.entry.resized else saved.entry.states
            if _WITNESS in states and loaded[_WITNESS] not in (before[_WITNESS], states[_WITNESS]):
                raise Error(
                    f"the files in {directories[0]} are from two saves, as after a kill while it was overwritten; "
                    "resume from another checkpoint, and save each under a name of its own"
                )

        try:
            if saved := self.session.load(Beside(directories[0]), check=check_same_save):
                self.session.apply(saved)
        except Error:
            generators.write(before)
            raise
        return result


def track(accelerator: Accelerator, *models_and_loaders: object) -> Any:
    """Make `save_state` and `load_state` cover all generators, and these models and loaders. It draws no number.

    Give it what `accelerator.prepare` returns, before the first batch and before loading. It returns them with each
    loader wrapped: iterate the wrapper, call its `set_epoch` at the start of each epoch, and skip no batches yourself.
    """
    if not hasattr(accelerator, "register_load_state_pre_hook"):
        raise Error(f"{_CALL} takes the Accelerator first, not a {type(accelerator).__name__}")
    return attached(accelerator, lambda: _AccelerateAdapter(accelerator)).session.track(
        models_and_loaders, PreparedPosition
    )
