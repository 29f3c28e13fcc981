"""Opens the attributes that release 0.1.0 stored: each is a tree, under a path such as `module.memory['k'][0]`."""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import functools
import hashlib
import re
import struct
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from .._base import plain, tensors, tree
from .._base.errors import failing_to
from .._native.context import Digest, States, Subject
from .._session.part import Captured, Transaction
from . import compat

_REBOUND, _UNSET = "rebound", "unset"  # kinds; any other is written into the present value
_KEYS = {"changed:": (tree.KIND, ""), "rebound:": (_REBOUND, ""), "attribute:": (tree.KIND, "module.")}
_STEP = re.compile(r"\.([^.\[]+)|\[('(?:[^'\\]|\\.)*'|-?\d+)\]")
_NAMED = 64  # digests; the rest shared one


def notes_of(saved: Captured[Any]) -> Any:
    return tree.decode(saved.data["notes"]) if "notes" in saved.data else None


def _holder(owner: object, name: str) -> Any:
    tables = compat.tables(owner) if isinstance(owner, torch.nn.Module) else ()
    return next((table for table in tables if name in table), None) or owner


def _place(roots: Mapping[str, object], path: str) -> tuple[Any, Any]:
    """What holds the value, and its key there. It raises LookupError."""
    modules = {f"::{name}": each for name, each in list(sys.modules.items())} if path.startswith("::") else {}
    root = max(
        (name for name in {**roots, **modules} if path.startswith((f"{name}.", f"{name}["))), key=len, default=""
    )
    holder, key = {**roots, **modules}, root
    for name, item in _STEP.findall(path[len(root) :]):
        owner = _get(holder, key)
        holder, key = (_holder(owner, name), name) if name else (owner, ast.literal_eval(item))
    return holder, key


def _get(holder: Any, key: Any) -> Any:
    if isinstance(holder, (dict, list, tuple)):
        return holder[key]
    return vars(holder)[key] if key in getattr(holder, "__dict__", ()) else plain.attributes(holder)[key]


def _set(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, (dict, list)):
        holder[key] = value
    elif not isinstance(holder, tuple):
        object.__setattr__(holder, key, value)


def _fill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # a Counter's update would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _overwrite(present: Any, value: Any, undo: contextlib.ExitStack) -> bool:
    if hasattr(present, "shape") and hasattr(value, "shape") and present.ndim + torch.is_tensor(present):
        target = present.detach() if torch.is_tensor(present) else present
        if fits := (present.shape, present.dtype) == (value.shape, value.dtype):
            undo.callback(functools.partial(target.__setitem__, ...), copy.deepcopy(target))
            target[...] = value
        return fits
    kind = next((each for each in (list, dict, set, collections.deque) if isinstance(present, each)), None)
    if kind is None or not isinstance(value, kind):
        return False
    undo.callback(_fill, present, copy.copy(present))
    _fill(present, value)
    return True


def _is_users(path: str, present: object, start: Mapping[int, bytes]) -> bool:
    """Whether the user has given a number or a string another first value."""
    note = hashlib.blake2b(ascii(present).encode(), digest_size=8).digest()[:4]
    return (
        type(present) in plain.SCALARS and start.get(zlib.crc32(path.encode(errors="backslashreplace")), note) != note
    )


def write(roots: Mapping[str, object], values: States, undo: contextlib.ExitStack, start: bytes = b"") -> set[str]:
    """Return the paths that were seen to."""
    done, notes = set(), dict(struct.iter_unpack("<I4s", start))
    for path, (kind, data) in values.items():
        with failing_to(f"restore {path}"), contextlib.suppress(LookupError):
            (holder, key), value = _place(roots, path), tree.decode(data)
            present: Any = None
            with contextlib.suppress(LookupError):
                present = _get(holder, key)
            done.add(path)
            if kind == _UNSET:
                vars(holder).pop(key, None)
            elif not _is_users(path, present, notes):
                tree.adopt_factories(value, present)
                in_place = kind != _REBOUND or isinstance(present, torch.nn.Parameter)
                if not (in_place and _overwrite(present, value, undo)):
                    undo.callback(_set, holder, key, present)
                    _set(
                        holder,
                        key,
                        value.to(present.device) if tensors.is_dense(present) and torch.is_tensor(value) else value,
                    )
    return done


def restore(roots: Mapping[str, object], saved: Captured[Any], transaction: Transaction) -> None:
    """The manifest has a digest of each changed value. Those that were not stored then show in the verdict."""
    values = {
        lead + key.removeprefix(prefix): (kind, data)
        for prefix, (kind, lead) in _KEYS.items()
        for key, data in saved.data.items()
        if key.startswith(prefix)
    }
    write(roots, values, transaction.undo, saved.data.get("notes at the start", b""))
    notes = notes_of(saved) or {"checksums": {}, "left": {}}
    names = sorted(notes["checksums"])
    sums = [b"" if notes["left"].get(name) else notes["checksums"][name] for name in names]
    shown = [name.removeprefix("::").replace(".__class__", "'s class") for name in names]
    digests = [Digest(Subject.ATTRIBUTE, *each) for each in zip(shown[:_NAMED], sums)]
    if rest := shown[_NAMED:]:
        digests.append(Digest(Subject.ATTRIBUTE, f"one of {rest[0]} to {rest[-1]}", b"".join(sums[_NAMED:])))
    transaction.digests.append(lambda: digests)
