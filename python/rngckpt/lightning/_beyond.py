"""Two steps past the checkpoint of a stop, so that the resume has steps to repeat and to compare.

They must not show. So they are made only where the user's code for a step names nothing that writes, and Lightning's
loggers, progress bars and checkpoints are silent during them.
"""

from __future__ import annotations

import contextlib

from .._base.guard import theirs
from .._base.patches import Patches
from .._torch.unseen import STEPS, may_write
from . import _hooks, _model
from ._observer import FitObserver


def is_unseen(observer: FitObserver) -> bool:
    loops, trainer = observer.loops, observer.trainer
    saves = (each for each in trainer.callbacks if isinstance(each, loops.package.callbacks.Checkpoint))
    on_exception = (getattr(each, "save_on_exception", type(each).__name__ != "ModelCheckpoint") for each in saves)
    owners = [*_model.roots_of(loops).values(), *observer.attributes.objects()]
    owners += [each for stage in observer.loaders.values() for t in stage.trackers for each in t.mutated.objects()]
    return not (any(on_exception) or loops.is_profiled() or may_write([each for each in owners if each is not None]))


def run(observer: FitObserver) -> None:
    """It stops before anything else is due, such as a validation or the epoch's end."""
    loops, trainer = observer.loops, observer.trainer
    training = _model.training_callbacks(loops)
    reporters = [each for key, each in _hooks.callbacks(trainer).items() if key not in training]
    with Patches(observer.session.guard, always=True) as patches, contextlib.suppress(Exception):
        patches.skip(trainer, "save_checkpoint")
        loops.silence(patches, [each for each in reporters if not _hooks.is_ours(each)])
        made = 0
        while made < STEPS and not loops.epoch.done:
            theirs(loops.next_batch)
            made += not loops.accumulating()
            if loops.has_work_after_batch():
                break
