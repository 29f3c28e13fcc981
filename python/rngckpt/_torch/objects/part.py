"""The user's attributes within a model's part of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._base import tree
from ..._base.risks import Reason, Risk
from ..._native.context import Digest, States, Subject
from ..._session.part import Captured, Transaction
from .attributes import REBOUND, Attributes, Stored, shown

__all__ = ["Stored", "capture", "changes", "notes_of", "restore"]

_NOTES, _START = "notes", "notes at the start"
_KEYS = {tree.KIND: "changed:", REBOUND: "rebound:"}
_OF_MODULE = "attribute:"  # before there were notes, only the module's own were stored
_NAMED = 64  # digests; the rest share one
_MENTIONED = 4


def _digests(checksums: Mapping[str, bytes], names: list[str]) -> list[Digest]:
    digests = [Digest(Subject.ATTRIBUTE, shown(name), checksums.get(name, b"")) for name in names[:_NAMED]]
    if rest := names[_NAMED:]:
        joined = b"".join(checksums.get(name, b"") for name in rest)
        digests.append(Digest(Subject.ATTRIBUTE, f"one of {shown(rest[0])} to {shown(rest[-1])}", joined))
    return digests


def capture(attributes: Attributes, captured: Captured[Any]) -> None:
    found = attributes.read()
    notes = attributes.stored(found)
    captured.data[_START], notes["start"] = notes["start"], b""  # most often the same on all ranks, and so stored once
    captured.data[_NOTES] = tree.encode(notes)
    captured.essential |= {_START, _NOTES}
    captured.data |= {_KEYS[kind] + name: data for name, (kind, data) in found.values.items()}
    captured.digests += _digests(found.checksums, sorted(found.checksums))
    captured.warnings += [Reason.OBJECTS(shown(name)) for name in found.too_large]
    captured.risks += [Reason.OBJECTS(shown(name)) for name in found.opaque]


def notes_of(saved: Captured[Any]) -> Stored | None:
    if _NOTES not in saved.data:
        return None
    notes: Stored = tree.decode(saved.data[_NOTES])
    notes["start"] = saved.data[_START]
    return notes


def changes(names: list[str], root: str, lead: str = "") -> list[Risk]:
    """What lies under `root` takes part in the steps for certain."""
    risks = []
    for reason, is_under in ((Reason.CHANGED, True), (Reason.CHANGED_ASIDE, False)):
        if some := [shown(name) for name in names if (name.startswith(root) and name[:2] != "::") == is_under]:
            more = f" and {len(some) - _MENTIONED} more" if some[_MENTIONED:] else ""
            risks.append(reason(lead + ", ".join(some[:_MENTIONED]) + more))
    return risks


def restore(attributes: Attributes, saved: Captured[Any], transaction: Transaction, root: str) -> None:
    """Values are written again at the commit if a loader, in going back to its position, has changed them."""
    values: States = {}
    for kind, start in (*_KEYS.items(), (tree.KIND, _OF_MODULE)):
        lead = f"{root}." * (start == _OF_MODULE)
        values |= {lead + key[len(start) :]: (kind, data) for key, data in saved.data.items() if key.startswith(start)}
    notes = notes_of(saved)
    if notes is None:
        attributes.write(values, transaction.undo)
        return
    checksums = notes["checksums"]
    passed = attributes.write(attributes.set_up_values(checksums) | values, transaction.undo, notes["left"])
    transaction.risks += changes(attributes.mentioned, root)
    present: dict[str, bytes] = {}

    def write_again() -> None:
        present.update(attributes.checksums(checksums, passed))
        if moved := {name: state for name, state in values.items() if present.get(name) != checksums.get(name)}:
            attributes.write(moved, transaction.undo, notes["left"])
            present.update(attributes.checksums(checksums, passed))

    transaction.on_commit.append(write_again)
    transaction.digests.append(lambda: _digests(present, sorted(checksums)))
