"""Chooses the checkpoint that a fit loads: the newest of its own run, or else the one that the script names."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._base.errors import Error
from .._base.patches import Function
from .._native.run import Kind, Trait, has_run, policy
from .._runs import launch
from .._runs.inputs import kind_of
from .._runs.launch import Launch
from .._runs.own import OwnRun
from .._runs.traits import hyperparameters, literal, of_model, setting
from . import _compat, _model, _outputs
from ._compat import Loops
from ._observer import FitObserver

_SETTINGS = """max_epochs max_steps min_epochs min_steps current_epoch global_step limit_train_batches
    limit_val_batches accumulate_grad_batches gradient_clip_val precision check_val_every_n_epoch val_check_interval"""


class Request(NamedTuple):
    given: str | None  # the script's ckpt_path, which may be "last"
    foreign: str | None  # an hpc_ckpt that Lightning would have loaded unasked


_requests: weakref.WeakKeyDictionary[Any, Request] = weakref.WeakKeyDictionary()


def prepare(packages: list[str]) -> None:
    """Call it in the script's own process, before `fit`."""
    if policy().resumes:
        for package in packages:
            _compat.wrap_choice_of_checkpoint(package, _select)
        launch.current()


def _select(original: Function, connector: Any, stage: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Under Slurm, Lightning gives the folder's newest hpc_ckpt to every fit, test or predict that names no other."""
    given, foreign = path or _compat.assigned_path(connector), None
    chosen = original(connector, stage, path, *args, **kwargs)
    if chosen and not given and "hpc_ckpt_" in str(chosen) and policy().resumes and has_run(chosen):
        with _compat.hpc_checkpoints_hidden(connector):
            foreign, chosen = chosen, original(connector, stage, path, *args, **kwargs)
    _requests[connector.trainer] = Request(given and str(given), foreign)
    return chosen


def _traits(loops: Loops, given: str | None, outer: Launch) -> Iterator[Trait]:
    trainer, module = loops.trainer, loops.trainer.lightning_module
    seed = torch.initial_seed()
    drawn = Kind.DRAWN if outer.seeded or seed < 2**32 else Kind.VARYING  # torch's own seeds are longer than people's
    is_chosen = kind_of(str(seed)) == Kind.BINDING and not outer.edited
    yield literal("ckpt_path", given)
    yield literal("world_size", trainer.world_size)
    yield literal("the seed", (seed, os.environ.get("PL_GLOBAL_SEED")), Kind.BINDING if is_chosen else drawn)
    yield from (setting(name, getattr(trainer, name), outer) for name in _SETTINGS.split())
    yield from hyperparameters("hparams", module.hparams, outer)
    yield from hyperparameters("datamodule.hparams", getattr(trainer.datamodule, "hparams", None), outer)
    roots = {"datamodule": trainer.datamodule, **_model.training_callbacks(loops)}
    roots |= {f"{stage} data": each for stage, each in loops.data_sources().items()}
    yield from of_model(module, roots, (trainer, *trainer.loggers, *trainer.checkpoint_callbacks), drawn)


class Choice:
    def __init__(self, observer: FitObserver, run: OwnRun) -> None:
        self._observer, self._run = observer, run
        self.given: str | None = None
        observer.loops.around_loading(observer.patches, self._load)

    def _load(self, original: Function, path: Any = None, **options: object) -> None:
        request = _requests.pop(self._observer.trainer, None) or Request(path and str(path), None)
        self.given = request.given

        def traits(outer: Launch) -> list[Trait]:
            with self._observer.session.generators().preserved():  # a configuration's values may be computed
                return list(_traits(self._observer.loops, request.given, outer))

        if self._observer.trainer.is_global_zero:
            with contextlib.suppress(Error):  # the search reports it
                _outputs.give_back()
        own = self._run.find(traits, bool(path), request.foreign, _outputs.bring)
        if own and options.get("weights_only", False) is None:  # the job wrote it, perhaps with a configuration object
            options["weights_only"] = False
        original(own or path, **options)
