"""The models and loaders that a program has given to `track`, as the parts of one session."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._base import plain, sums
from .._base.errors import Error
from .._base.risks import Reason, Risk
from .._base.versions import Tested, note_untested
from .._generators import registry
from .._generators.group import Generators
from .._native import process
from .._native.context import Digest, Subject
from .._session.session import Session
from .._session.snapshot import Snapshot
from .._state.changes import Objects, Reach
from .._state.walk import Scope
from . import untracked
from .ranks import Ranks, default_group

if TYPE_CHECKING:
    from .data.tracked import Position
    from .model.tracked import TrackedModel

_SEARCHES = (1, 2, 10, 100)  # the saves that look for what is not tracked, which is too slow for each

Wrap = Callable[[Any, str, Session], "Position"]  # a loader and its label


class Tracking(Session):
    """`call` names the public function. `roots` are searched for generators, besides the models."""

    def __init__(
        self, call: str, avoid: Sequence[object] = (), tested: Tested | None = None, ranks: Ranks | None = None
    ) -> None:
        super().__init__(ranks or Ranks(), self._generators, call)
        self.models: list[TrackedModel] = []
        self.loaders: dict[str, Position] = {}
        self.roots: dict[str, Any] = {}
        self.framework: Callable[[], Scope] = lambda: Scope({})  # more roots, and the framework's own keys in them
        self._avoid = list(avoid)
        self._kept: dict[str, Position] = {}
        self.optimizers: Callable[[], list[Any]] | None = None  # if a framework knows them, and has loaded them
        self.modules: Callable[[], list[Any]] = lambda: [each.module for each in self.models]
        self.objects: Objects | None = None
        self.reach = Reach.NOTHING
        self._is_set_up = False
        self._fingerprinted = -1
        self._saves = 0
        self._untracked: list[Risk] = []
        if tested and self.ranks.is_first():
            note_untested()

    def track(self, things: Sequence[Any], wrap: Wrap, unwrap: Callable[[object], object] = lambda model: model) -> Any:
        """Track these and nothing else. Return them with the loaders wrapped, and a single one as it is."""
        import torch

        from .checks import Checks
        from .data.tracked import TrackedLoader
        from .model.tracked import TrackedModel

        if len(set(map(id, things))) < len(things):
            raise Error(f"{self._call} was given the same object twice")
        if self.ranks.is_first():
            note_untested()
        process.claim()
        self.end_checks()
        models: list[TrackedModel] = []
        loaders: dict[str, Position] = {}
        results, replicated = list(things), default_group() is not None and default_group().size() > 1
        for index, thing in enumerate(things):
            if isinstance(thing, torch.nn.Module):
                with self.guard:
                    known = next((each for each in self.models if each.model is unwrap(thing)), None)
                    models.append(known or TrackedModel(unwrap(thing), replicated))
            elif isinstance(thing, (str, bytes, Mapping)) or not hasattr(thing, "__iter__"):
                raise Error(f"{self._call} takes models and loaders, not a {type(thing).__name__}")
            else:
                label = f"loader {len(loaders)}"
                results[index] = thing if isinstance(thing, TrackedLoader) else TrackedLoader(wrap(thing, label, self))
                loaders[label] = results[index].rng_position
        loaders |= self._kept
        for model in set(self.models) - set(models):
            model.close()
        for loader in set(self.loaders.values()) - set(loaders.values()):
            loader.replaced = True
        self.models, self.loaders, self._saves = models, loaders, 0
        self.parts = {**{f"model {index}": each for index, each in enumerate(models)}, **loaders}
        self.checks = Checks(self, lambda: self.models, self._batches, self.optimizers)
        with self.guard:
            self.note_start()
        return results[0] if len(results) == 1 else tuple(results)

    def keep(self, position: Position) -> None:
        """Track one more loader, which later calls of `track` leave in place."""
        self.parts[position.label] = self.loaders[position.label] = self._kept[position.label] = position

    @property
    def steps(self) -> int:
        """The step for a framework that has no count of its own: how often the first model has been optimized."""
        return self.models[0].steps if self.models else 0

    def before_forward(self) -> None:
        if self.checks:
            self.checks.before_forward()

    def _batches(self) -> list[Any] | None:
        return [batch for each in self.loaders.values() if (batch := each.ahead.current()) is not None] or None

    def backward_passes(self) -> int:
        return sum(each.backward_passes for each in self.models)

    def _scope(self) -> Scope:
        from . import objects

        modules = {f"{objects.ROOT}{index or ''}": each for index, each in enumerate(self.modules())}
        followed = [each for loader in self.loaders.values() for each in loader.objects()]
        more = self.framework()
        avoid = [
            each
            for each in (*self._avoid, *followed, *registry.registered.values())
            if not any(each is root for root in more.roots.values())
        ]
        return objects.scope({**modules, **self.roots, **more.roots}, modules.values(), avoid, more.hidden)

    def note_start(self) -> None:
        """The models are known. Objects that were noted for earlier ones keep those notes."""
        if self.modules() and self.objects:
            self.objects.note_set_up(by_hooks=self.reach == Reach.ALL)
        elif self.modules():
            self.objects = Objects(self._scope, seed=sys.modules["torch"].initial_seed())
            self.objects.reach = self.reach
        self._is_set_up = self.reach == Reach.ALL
        self.hand_out_objects()

    def hand_out_objects(self) -> None:
        for index, model in enumerate(self.models):
            model.attributes, model.on_step = None if index else self.objects, self.epoch_begins

    def epoch_begins(self) -> None:
        """What the script has made since `note_start` is the set-up's too."""
        if self.objects and not self._is_set_up:
            self._is_set_up = True
            with self.guard:
                self.objects.note_set_up()

    def fingerprint_value(self, step: int, name: str, value: object) -> None:
        """In a loop that is followed, it joins the fingerprints of the optimizer's next step."""
        if self.models:
            checks: Any = self.checks
            checks.add(Subject.DATA, f"{name} of step {step}", value)
            return
        data = b""
        if self.is_checking():
            if step != self._fingerprinted:
                states = self.generators().read() | registry.read()
                self.note([Digest(Subject.REGISTERED, name, state[1]) for name, state in states.items()], step)
            data = sums.read([plain.pieces(value)])[0]
        self._fingerprinted = step
        self.fingerprint(step, name, data)

    def _generators(self) -> Generators:
        roots = {f"model{index or ''}": each.module for index, each in enumerate(self.models)}
        wrappers = [each.model for each in self.models if each.model is not each.module]
        avoid = (*self._avoid, *wrappers, *registry.registered.values()) if roots or self.roots else ()
        return Generators(roots | self.roots, avoid)

    def capture(self) -> Snapshot:
        if self.guard.off:  # only a program's own call of save comes here
            snapshot = Snapshot(self.generators(), {})
            snapshot.resume_risks.append(Reason.INTERNAL("its models and loaders were not saved"))
            return snapshot
        self._saves += 1
        if self._saves in _SEARCHES:
            loaders = [each for position in self.loaders.values() for each in position.loaders()]
            datasets = [getattr(each, "dataset", None) for each in loaders]
            self._untracked = untracked.risks([each.ddp for each in self.models], datasets, self._call)
        snapshot = super().capture()
        snapshot.risks += self._untracked
        return snapshot


program = Tracking("rngckpt.pytorch.track")  # the one that rngckpt.save and rngckpt.restore use
