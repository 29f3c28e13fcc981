"""One rank's share of a restore. Nothing here waits for another rank."""

from __future__ import annotations

from collections.abc import Mapping

from .._base.errors import Code, Error
from .._base.risks import Reason, Risk
from .._generators import kinds, registry
from .._generators.group import Generators
from .._native.context import States
from . import environment, logs
from .part import Part, Transaction
from .snapshot import Saved


def _write(generators: Generators, states: States) -> list[str]:
    """Return the names that nothing here answers to."""
    registry.write(states)
    ours = {name for name in states if name in registry.registered or name.startswith(registry.RESERVED_PREFIX)}
    return generators.write({name: state for name, state in states.items() if name not in ours})


def note_generators(saved: Saved, generators: Generators, transaction: Transaction) -> None:
    """Check that the registered ones are those of the save, and prepare to undo `set_generators`."""
    known = {*saved.found, *registry.registered, *kinds.GLOBAL_NAMES}
    for name in saved.entry.states:
        if name not in known and not name.startswith(registry.RESERVED_PREFIX):
            raise Error(f'"{name}" is in the checkpoint, but is not registered; register it before restoring')
    kinds.process_wide(saved.entry.states)
    transaction.undo.callback(_write, generators, registry.read() | generators.read())


def set_generators(saved: Saved, generators: Generators) -> list[Risk]:
    entry = saved.entry
    logs.go_on_from(entry.states)
    if entry.new_rank_seed:
        generators.seed(entry.new_rank_seed)
        for name, thing in registry.registered.items():
            kinds.seed(thing, name, entry.new_rank_seed)
        return []
    risks = environment.risks(entry.states.get(environment.NAME))
    risks += [Reason.NOT_SAVED(f'"{name}"') for name in generators.found() if name not in entry.states]
    for name in (each for each in _write(generators, entry.states) if each not in kinds.OTHER_DEVICES):
        on_gpu = "the checkpoint was saved on a GPU, and this rank has none"
        risks.append(Reason.SETTINGS(on_gpu) if name == "torch.cuda" else Reason.UNMATCHED(f'"{name}"'))
    return risks


def set_parts(saved: Saved, parts: Mapping[str, Part], transaction: Transaction, call: str) -> None:
    assert saved.parts is not None
    for name in saved.parts.keys() - parts.keys():
        raise Error(f"the checkpoint has {name}, which the program lacks; call {call} before restoring", Code.GENERATOR)
    for name, part in parts.items():
        if name in saved.parts:
            part.restore(saved.parts[name], transaction)
        else:
            transaction.risks.append(Reason.NOT_SAVED(name))
