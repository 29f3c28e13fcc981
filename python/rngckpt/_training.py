"""The generators, models and loaders of a loop outside Lightning, saved and restored as one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _exchange, _generators, _process, _registry, _tree, _untracked
from ._context import Context, Entry
from ._generators import States
from ._holders import Generators
from ._messages import Code, Error, WarnOnce, describe, warn

if TYPE_CHECKING:
    from ._replica import Replica
    from ._resumable import Resumable

NAME = "rngckpt.training"
KIND = "rngckpt.training.1"

_LOOKS = (1, 2, 10, 100)  # the saves that look for what is not tracked, which is too slow for each

Follow = Callable[[Any, str, bool], "Resumable"]  # a loader, its label, and whether this rank is the one that warns

_stopping = False


def note_stop() -> None:
    """The ranks have agreed to stop, so a loop that is left from now on is not over."""
    global _stopping
    _stopping = True


def _is_first_rank() -> bool:
    group = _exchange.default_group()
    return group is None or group.rank() == 0


class Training:
    """`call` names the public function that tracks things. `roots` are searched for generators, besides the models."""

    def __init__(self, call: str, avoid: Sequence[Any] = ()) -> None:
        self.models: list[Replica] = []
        self.loaders: dict[str, Resumable] = {}
        self._saves = 0
        self.roots: dict[str, Any] = {}
        self._call, self._avoid = call, list(avoid)
        self._kept: dict[str, Resumable] = {}
        self._untracked: list[str] = []
        self.say_once = WarnOnce()

    # ---- Tracking.

    def track(self, things: Sequence[Any], follow: Follow, unwrap: Callable[[Any], Any] = lambda model: model) -> Any:
        """Track these and nothing else. Return them with the loaders wrapped, and a single one as it is."""
        import torch

        from ._replica import Replica
        from ._resumable import Resumable

        for thing in things:
            if not isinstance(thing, torch.nn.Module) and (
                isinstance(thing, (str, bytes, Mapping)) or not hasattr(thing, "__iter__")
            ):
                raise Error(f"{self._call} takes models and loaders, not a {type(thing).__name__}")
        if len(set(map(id, things))) < len(things):
            raise Error(f"{self._call} was given the same object twice")
        models: list[Replica] = []
        loaders: dict[str, Resumable] = {}
        results = []
        for thing in things:
            if isinstance(thing, torch.nn.Module):
                known = next((each for each in self.models if each.model is unwrap(thing)), None)
                models.append(known or Replica(unwrap(thing), f"model {len(models)}"))
                results.append(thing)
            else:
                label = f"loader {len(loaders)}"
                loaders[label] = thing if isinstance(thing, Resumable) else follow(thing, label, _is_first_rank())
                results.append(loaders[label])
        loaders |= self._kept
        for model in self.models:
            if model not in models:
                model.close()
        for loader in self.loaders.values():
            if loader not in loaders.values():
                loader.rng_replaced()
        self.models, self.loaders, self._saves = models, loaders, 0
        return results[0] if len(results) == 1 else tuple(results)

    def keep_loader(self, label: str, loader: Any, follow: Follow) -> Resumable:
        """Track one more loader, which later calls of `track` leave in place."""
        self.loaders[label] = self._kept[label] = follow(loader, label, _is_first_rank())
        return self.loaders[label]

    @property
    def steps(self) -> int:
        """The step for a framework that has no count of its own: how often the first model has been optimized."""
        return self.models[0].steps if self.models else 0

    def generators(self) -> Generators:
        roots = {f"model{index or ''}": each.module for index, each in enumerate(self.models)}
        wrappers = [each.model for each in self.models if each.model is not each.module]
        avoid = (*self._avoid, *wrappers, *_registry.registered.values()) if roots or self.roots else ()
        return Generators(roots | self.roots, avoid)

    def _look_for_untracked(self) -> None:
        datasets = [getattr(loader, "dataset", None) for loader in self.loaders.values()]
        self._untracked = _untracked.doubts([each.ddp for each in self.models], datasets, self._call)

    # ---- Saving.

    def capture(self, context: Context, extra: Any = None, doubts: Sequence[str] = ()) -> tuple[States, list[str]]:
        """This rank's entry, and why it may not resume exactly. `extra` is the framework's own."""
        self._saves += 1
        if self._saves in _LOOKS:
            self._look_for_untracked()
        held = self.generators()
        states = _registry.capture(_registry.registered, held)
        doubts = [*doubts, *held.doubts, *self._untracked]
        if self.models or self.loaders or doubts or extra is not None:
            models = [each.state(context.rank, context.world_size) for each in self.models]
            loaders = {label: each.rng_state(_stopping) for label, each in self.loaders.items()}
            doubts += [doubt for _, own in models for doubt in own]
            doubts += [doubt for each in self.loaders.values() for doubt in each.rng_doubts()]
            state = {"models": [own for own, _ in models], "loaders": loaders, "doubts": doubts, "extra": extra}
            states[NAME] = (KIND, _tree.encode(state | {"found": held.held()}))
        return states, doubts

    def put(self, context: Context, captured: tuple[States, list[str]]) -> None:
        """Add what `capture` gave to the context's next save."""
        states, doubts = captured
        context.put(states)
        if doubts and context.rank == 0:
            self.say_once(f"a resume from this checkpoint may not be exact: {'; '.join(doubts)}")

    def save_quietly(self, capture: Callable[[Context], tuple[States, list[str]]], store: Callable[..., Any]) -> None:
        """For a framework's save, which a failure of ours must not cost. `store` gets the context. Collective."""
        try:
            context = _process.context()
            with context.failing_together():
                self.put(context, capture(context))
            store(context)
        except Error as error:
            if _is_first_rank():
                warn(f"this checkpoint has no random states, so a resume from it will not be exact: {describe(error)}")

    # ---- Restoring.

    @staticmethod
    def saved(entry: Entry) -> dict[str, Any]:
        """What `capture` stored besides the generators. After a resize the loaders' shares are others, so nothing."""
        if NAME not in entry.states:
            return {"models": [], "loaders": {}, "doubts": [], "extra": None, "found": []}
        kind, data = entry.states[NAME]
        if kind != KIND:
            raise Error(f'"{NAME}" is of the kind {kind}; upgrade rng-ckpt', Code.VERSION)
        state: dict[str, Any] = _tree.decode(data)
        return state | {"models": [], "loaders": {}, "extra": None} if entry.resized else state

    def _mismatches(self, saved: dict[str, Any]) -> list[str]:
        if len(saved["models"]) > len(self.models) or not set(saved["loaders"]) <= set(self.loaders):
            raise Error(
                f"the checkpoint has {len(saved['models'])} models and {len(saved['loaders'])} loaders, but the "
                f"program tracks {len(self.models)} and {len(self.loaders)}; call {self._call} before restoring"
            )
        new = [each.label for each in self.models[len(saved["models"]) :]]
        new += [label for label in self.loaders if label not in saved["loaders"]]
        return [f"{label} was not tracked when the checkpoint was saved" for label in new]

    def restore(self, context: Context, entry: Entry) -> None:
        """Set every rank from its entry, or raise on every rank with no generator changed. Collective."""
        things, held = _registry.registered, self.generators()
        before: States | None = None
        saved: dict[str, Any] = {}
        doubts: list[str] = []
        failure = ""
        try:
            saved = self.saved(entry)
            doubts += saved["doubts"] + ([] if entry.resized else self._mismatches(saved))
            self._check_registered(entry, saved["found"])
            before = _registry.snapshot(entry, things, held)
            doubts += _registry.apply(entry, things, held)
        except Exception as error:
            failure = describe(error)
        try:
            if context.unanimous(not (failure or doubts or self.models or self.loaders)):
                return  # one round has settled the usual case
            if failure:
                context.fail(failure)
            context.agree()
            doubts += self._restore_loaders(context, saved["loaders"])
        except BaseException:
            if before is not None:
                _registry.put_back(things, held, before)
            raise
        if saved["loaders"]:  # going back into a pass draws
            _registry.put_back(things, held, entry.states)
        for model, state in zip(self.models, saved["models"]):
            doubts += model.restore(state)
        context.report("this resume may not be exact", doubts)

    def _restore_loaders(self, context: Context, states: dict[str, Any]) -> list[str]:
        """On every rank or on none, since ranks with different numbers of batches would hang."""
        doubts, before = [], {}
        with context.failing_together():
            for label, state in states.items():
                before[label] = self.loaders[label].rng_state(_stopping)
                doubts += self.loaders[label].rng_restore(state)
        try:
            context.agree()
        except Error:
            for label, state in before.items():
                self.loaders[label].rng_restore(state)
            raise
        return doubts

    @staticmethod
    def _check_registered(entry: Entry, found: list[str]) -> None:
        """A generator that the search found may be gone with a warning. One that the program registered may not."""
        known = {*found, *_registry.registered, *_generators.GLOBAL_NAMES}
        for name in entry.states:
            if name not in known and not name.startswith(_registry.RESERVED_PREFIX):
                raise Error(f'"{name}" is in the checkpoint, but is not registered; register it before restoring')


program = Training("rngckpt.pytorch.track")  # the one that rngckpt.save and rngckpt.restore use
