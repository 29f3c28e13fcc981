"""What torch.compile has learnt about the shapes of its inputs.

It compiles a function for the first shape that it meets, and for any shape once it has met a second. The two kernels
may round differently, and a new process would begin with the first. So we note what each compilation assumed of each
input, and after a resume have the next one assume the same. Training and evaluation are compiled apart, and one may
stay static when the other has turned dynamic.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any, Optional

import torch

from .._base.patches import wrap_class
from . import compat

if TYPE_CHECKING:
    from torch._dynamo.pgo import FrameStateSizeEntry as Entry

Key = tuple[str, str, Optional[bool]]  # a function, an input, and the gradient mode; None for all that is known
Shapes = dict[Key, tuple[object, ...]]

_FIELDS = ("scalar", "size", "stride")

_assumed: Shapes = {}
_compiled: dict[Key, CodeType] = {}  # what this process has compiled
_restored: dict[Key, object] = {}  # each with the compilation that has used it, once one has


def watch() -> None:
    """Call it before the first compilation."""
    if guide := compat.shape_guide():
        wrap_class(guide, "update_automatic_dynamic", _input_met)


def read() -> Shapes:
    return dict(_assumed)


def write(saved: Shapes) -> None:
    """What this process has compiled for other assumptions is compiled again."""
    if not saved:
        return
    watch()
    stale = {key[0] for key in _compiled if saved.get(key) != _assumed.get(key)}
    for key in [each for each in _compiled if each[0] in stale]:
        compat.forget_compiled(_compiled.pop(key))
    _restored.clear()
    _restored.update(dict.fromkeys(saved.keys() - _compiled.keys()))
    _assumed.clear()
    _assumed.update(saved)


def _function(translator: Any) -> str:
    """A name that is the same in each process. A decorator's inner function is told apart by what it wraps."""
    codes = [translator.f_code]
    for cell in getattr(translator, "closure", None) or ():
        with contextlib.suppress(ValueError, AttributeError):
            codes.append(cell.cell_contents.__code__)
    return " ".join(f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}:{code.co_name}" for code in codes)


def _input_met(original: Callable[..., Entry], translator: Any, name: str, met: Entry, **options: object) -> Entry:
    """torch joins the shape that it has `met` with those before, and compiles for the result."""
    entry = original(translator, name, met, **options)
    if not compat.turns_dynamic():
        return entry
    function = _function(translator)
    key, everything = (function, name, torch.is_grad_enabled()), (function, name, None)
    known = entry
    if everything in _restored:
        known = _joined(_assumed[everything], met)
        is_first = key in _restored and _restored[key] in (None, compat.compilation())
        vars(entry).update(vars(_joined(_assumed[key], met) if is_first else known))
    _compiled[key] = translator.f_code
    _assumed[everything] = _plain_entry(known)
    if not _is_special(met, entry):
        _assumed[key] = _plain_entry(entry)
        if _restored.get(key, key) is None:
            _restored[key] = compat.compilation()
    return entry


def _is_special(met: Entry, entry: Entry) -> bool:
    """A size of 0 or 1 gets a kernel of its own, and the other sizes keep theirs."""
    sizes = zip(met.size, entry.size) if isinstance(met.size, tuple) and isinstance(entry.size, tuple) else ()
    return any(size in (0, 1) and assumed != size for size, assumed in sizes)


def _plain_entry(entry: Entry) -> tuple[object, ...]:
    return tuple(_plain(getattr(entry, field)) for field in _FIELDS)


def _plain(value: object) -> object:
    guide = compat.shape_guide()
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, guide.InferStride):
        return [value.dim]
    return value if isinstance(value, (int, float)) else "unset" if value is guide.auto_unset else "dynamic"


def _joined(shape: tuple[object, ...], met: Entry) -> Entry:
    guide = compat.shape_guide()

    def revived(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(revived, value))
        if isinstance(value, list):
            return guide.InferStride(*value)
        return {"unset": guide.auto_unset, "dynamic": guide.auto_dynamic}.get(str(value), value)

    entry = guide.FrameStateSizeEntry(**dict(zip(_FIELDS, map(revived, shape))))
    entry |= met
    return entry
