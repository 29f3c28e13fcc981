"""Two steps past the checkpoint of a stop, so that the resume has steps to repeat and to compare.

They must not show. So they are made only where the user's code for a step names nothing that writes, and Lightning's
loggers, progress bars and checkpoints are silent during them.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from .._base import plain
from .._base.guard import theirs
from .._base.patches import Patches, unpatched
from .._generators import search
from . import _hooks, _model
from ._observer import FitObserver

STEPS = 2
MOST_SECONDS = 5.0  # for one step; the requeue waits for them

_WRITES = re.compile(
    r"print|pprint|open|write.*|save.*|dump.*|to_(csv|json|parquet|netcdf|pickle)|tofile|imwrite|imsave|touch|mkdir|"
    r"makedirs|remove|unlink|rename|replace|rmtree|system|Popen|subprocess|post|send|info|warning|error|debug|"
    r"experiment|loggers?|wandb|mlflow|add_(scalars?|images?|histogram|text|figure)|log_(?!dict$|softmax$|prob$).*|"
    r"report|exit|_exit"
)
_OF_A_STEP = re.compile(
    r"training_step|forward|backward|manual_backward|optimizer_(step|zero_grad)|lr_scheduler_step|"
    r"configure_gradient_clipping|transfer_batch_to_device|on_train_batch_.*|on_(before|after)_(?!.*valid).*|"
    r"on_exception|__call__|__getitems?__"
)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def may_write(owners: list[Any]) -> bool:
    """Follows names through the user's methods and functions. A callback from a package is taken to write."""
    own = [each for cls in set(map(type, owners)) for each in search.methods(cls)]
    own += [
        unpatched(each)
        for owner in owners
        for name, each in plain.attributes(owner).items()
        if _OF_A_STEP.fullmatch(name)
    ]
    functions = [inspect.unwrap(each) for each in own if isinstance(each, types.FunctionType)]
    todo = [
        each
        for each in functions
        if _OF_A_STEP.fullmatch(each.__name__) or "." not in each.__qualname__ or each.__name__ == "<lambda>"
    ]
    seen = set(todo)
    for function in todo:
        names = set(_names(function.__code__))
        if plain.is_installed(function.__module__) and not function.__name__.startswith(("on_", "training")):
            continue
        if any(map(_WRITES.fullmatch, names)):
            return True
        scope = [function.__globals__.get(name) for name in names]
        with contextlib.suppress(ValueError):  # an empty cell
            scope += [cell.cell_contents for cell in function.__closure__ or ()]
        modules = [each for each in scope if type(each) is types.ModuleType and not plain.is_installed(each.__name__)]
        scope += [vars(module).get(name) for module in modules for name in names]
        called = [each for each in (*scope, *(f for f in functions if f.__name__ in names)) if inspect.isfunction(each)]
        todo += set(called) - seen
        seen.update(called)
    return False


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
