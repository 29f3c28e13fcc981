"""What a rank's model holds between steps that a checkpoint of rank 0's `state_dict` leaves out.

That is pending gradients, the sums inside metrics, buffers that differ from rank 0's, DDP's buckets, and what training
has changed of the module's plain attributes, its layers' modes and its parameters' `requires_grad`.
"""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Collection, Iterator
from typing import Any, TypedDict

import torch

from ..._base import tensors, tree
from ..._base.errors import failing_to
from ..._base.patches import assign_item
from ..._base.risks import Reason
from ..._session.part import Captured, Transaction
from ..._session.snapshot import OPTIONAL_ROOM
from .. import compat
from .buckets import BucketLayout

MAX_VALUE_BYTES = 256 << 20

_TOO_MUCH = MAX_VALUE_BYTES + 1


class Stored(TypedDict):
    modes: dict[str, bool]
    trainable: dict[str, bool]
    syncs_buffers: bool | None
    buckets: list[int]
    steps: int


def _size(value: Any, depth: int = 0) -> int:
    """About how many bytes a value takes, or too many if it would not come back as the same types."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return 64
    if tensors.is_dense(value):
        return 64 + int(value.numel() * value.element_size())
    if type(value).__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufc":
        return 64 + int(value.nbytes)
    if depth < 8 and isinstance(value, (list, tuple, dict)):
        total = 0
        for item in value.items() if isinstance(value, dict) else value:
            if (total := total + _size(item, depth + 1)) >= _TOO_MUCH:
                break
        return total
    return _TOO_MUCH


def is_plain(value: Any) -> bool:
    return _size(value) < _TOO_MUCH


def _digest(value: Any) -> bytes | None:
    return hashlib.sha256(tree.encode(value)).digest() if is_plain(value) else None


def _assign(owner: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _fill(container: Any, items: Any) -> None:
    """In place, since other objects may hold the container too."""
    container.clear()
    if isinstance(container, list):
        container.extend(items)
    else:
        for key, item in items.items():  # a Counter's update would add
            container[key] = item


def _is_quantity(value: Any) -> bool:
    return type(value) is not bool and isinstance(value, (int, float, tuple, torch.Tensor))


class ModelState:
    """Make it before the first backward pass. Changes are measured from `begin`.

    `model` may be DDP or hold it, and `module` is the user's own inside it. `replicated` says that there are other
    ranks, and `containers` names the module's lists and dicts that are state. A subclass says which gradients are
    pending.
    """

    def __init__(self, model: Any, replicated: bool, module: Any = None, containers: Collection[str] = ()) -> None:
        # torch.compile and the frameworks wrap DDP in modules of their own.
        self.ddp = next((m for m in model.modules() if isinstance(m, torch.nn.parallel.DistributedDataParallel)), None)
        self.module = module if module is not None else model if self.ddp is None else self.ddp.module
        self.buckets = BucketLayout(self.ddp)
        self.steps = 0
        self._replicated, self._containers = replicated, containers
        self.begin()

    def begin(self) -> None:
        self._modes = {name: layer.training for name, layer in self.module.named_modules()}
        self._trainable = {name: each.requires_grad for name, each in self.module.named_parameters()}
        self._digests = {name: _digest(value) for name, value in self._attributes()}

    def close(self) -> None:
        self.buckets.close()

    def pending(self) -> Collection[int]:
        """The ids of the parameters whose gradients await a step."""
        raise NotImplementedError

    def modes(self) -> dict[str, bool]:
        return {name: layer.training for name, layer in self.module.named_modules()}

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self.module).items():
            if name in self._containers if isinstance(value, (list, dict)) else _is_quantity(value):
                yield name, value

    def _metrics(self) -> dict[str, Any]:
        base = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        return {name: layer for name, layer in self.module.named_modules() if isinstance(layer, base)}

    # ---- Saving.

    def capture(self) -> Captured[Stored]:
        parameters, pending = dict(self.module.named_parameters()), self.pending()
        state = Stored(
            modes={name: mode for name, mode in self.modes().items() if self._modes.get(name, mode) != mode},
            trainable={n: p.requires_grad for n, p in parameters.items() if self._trainable.get(n) != p.requires_grad},
            syncs_buffers=getattr(self.ddp, "require_forward_param_sync", None),
            buckets=self.buckets.order(),
            steps=self.steps,
        )
        captured = Captured(state, risks=list(self.buckets.risks))
        for name, parameter in parameters.items():
            if id(parameter) in pending and parameter.grad is not None:
                if not (parameter.grad.is_sparse or tensors.is_dense(parameter.grad)):
                    captured.risks.append(Reason.TOO_LARGE("a sharded gradient"))
                    break
                captured.data[f"gradient:{name}"] = tree.encode(parameter.grad)
        for name, metric in self._metrics().items():
            captured.data[f"metric:{name}"] = tree.encode(compat.metric_state(metric))
        for name, value in self._attributes():
            digest = _digest(value)
            if digest is not None and digest != self._digests.get(name):
                captured.data[f"attribute:{name}"] = tree.encode(value)
            elif digest is None and self._digests.get(name) is not None:
                captured.risks.append(Reason.OBJECTS(f"self.{name}"))
        if self._replicated:
            self._capture_buffers(captured)
        return captured

    def _capture_buffers(self, captured: Captured[Stored]) -> None:
        """Those that DDP's next forward pass replaces with rank 0's matter only to code that bypasses DDP."""
        syncs = self.ddp is not None and self.ddp.will_sync_module_buffers()
        for name, buffer in self.module.named_buffers():
            optional = syncs and name not in getattr(self.ddp, "parameters_to_ignore", ())
            if tensors.is_dense(buffer) and not (optional and _size(buffer) > OPTIONAL_ROOM // 2):
                key = f"buffer:{name}"
                captured.data[key] = tree.encode(buffer)
                captured.replicas.add(key)
                captured.optional.update([key] * optional)

    # ---- Restoring.

    def restore(self, saved: Captured[Stored], transaction: Transaction) -> None:
        state, undo = saved.state, transaction.undo
        parameters = dict(self.module.named_parameters())
        self.buckets.restore(state["buckets"], transaction)
        _assign(self, "steps", state["steps"], undo)
        if self.ddp is not None and state["syncs_buffers"] is not None:
            _assign(self.ddp, "require_forward_param_sync", state["syncs_buffers"], undo)
        for name, layer in self.module.named_modules():
            if name in state["modes"]:
                _assign(layer, "training", state["modes"][name], undo)
        for name in parameters.keys() & state["trainable"].keys():
            with failing_to(f'restore requires_grad of "{name}"'):
                _assign(parameters[name], "requires_grad", state["trainable"][name], undo)
        places = {"gradient": parameters, "buffer": dict(self.module.named_buffers()), "metric": self._metrics()}
        for key, encoded in saved.data.items():
            kind, _, name = key.partition(":")
            value, place = tree.decode(encoded), places.get(kind, {}).get(name)
            if kind == "metric" and place is not None:
                undo.callback(compat.set_metric_state, place, compat.metric_state(place))
                compat.set_metric_state(place, value)
            elif kind != "attribute" and (place is None or place.shape != value.shape):
                transaction.risks.append(Reason.UNMATCHED(f'the {kind} "{name}", in its saved shape,'))
            else:
                with failing_to(f'restore the {kind} "{name}"'):
                    self._set(kind, name, place, value, undo)

    def _set(self, kind: str, name: str, place: Any, value: Any, undo: contextlib.ExitStack) -> None:
        attributes = vars(self.module)
        present = attributes.get(name)
        if kind == "gradient":
            _assign(place, "grad", value if value.is_sparse else torch.empty_like(place).copy_(value), undo)
        elif kind == "buffer":
            before = place.detach().clone()
            place.detach().copy_(value)
            undo.callback(place.detach().copy_, before)
        elif any(isinstance(present, each) and isinstance(value, each) for each in (list, dict)):
            undo.callback(_fill, present, list(present) if isinstance(present, list) else dict(present))
            _fill(present, tree.adopt_factories(value, present))
        else:
            assign_item(attributes, name, value, undo)
