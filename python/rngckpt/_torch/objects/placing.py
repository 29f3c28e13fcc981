"""Puts a saved value where it belongs, and notes how to undo that."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
from typing import Any

import torch

from ..._base import tensors, tree
from ..._base.patches import assign_item
from .walk import Place


def _fill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # a Counter's update would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _overwrite(present: Any, value: Any, undo: contextlib.ExitStack) -> bool:
    """Other objects may hold it too, and a loader's workers may share its memory."""
    numpy = sys.modules.get("numpy")
    is_array = numpy and type(present) is type(value) is numpy.ndarray and present.flags.writeable
    if is_array or (tensors.is_dense(present) and tensors.is_dense(value)):
        if (present.shape, present.dtype) != (value.shape, value.dtype):
            return False
        target = present if is_array else present.detach()
        write = functools.partial(target.__setitem__, ...)
        before = target.copy() if is_array else target.to("cpu", copy=True)
        with torch.inference_mode(not is_array and target.is_inference()):
            write(value)
        undo.callback(write, before)
        return True
    kind = next((each for each in (list, dict, set, collections.deque) if isinstance(present, each)), None)
    if kind is None or not isinstance(value, kind) or getattr(present, "maxlen", 0) != getattr(value, "maxlen", 0):
        return False
    undo.callback(_fill, present, copy.copy(present))
    _fill(present, value)
    return True


def put(place: Place, value: Any, in_place: bool, undo: contextlib.ExitStack) -> None:
    holder, key, present = place.holder, place.key, place.value
    tree.adopt_factories(value, present)
    is_parameter = isinstance(present, torch.nn.Parameter)
    if (in_place or is_parameter) and _overwrite(present, value, undo):
        return
    if is_parameter:
        value = torch.nn.Parameter(value, present.requires_grad)
    elif tensors.is_dense(value) and tensors.is_dense(present) and value.device.type == present.device.type:
        value = value.to(present.device)
    if isinstance(holder, dict):
        assign_item(holder, key, value, undo)
    elif isinstance(holder, list):
        undo.callback(holder.__setitem__, key, present)
        holder[key] = value
    elif not isinstance(holder, tuple):
        undo.callback(object.__setattr__, holder, key, present)
        object.__setattr__(holder, key, value)
