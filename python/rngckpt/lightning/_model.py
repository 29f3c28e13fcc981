"""What a rank's model holds between steps that Lightning's checkpoint leaves out.

That is gradients which are half summed, the sums inside metrics, buffers that differ from rank 0's, and what training
has changed of the module's plain attributes, its layers' modes and its parameters' `requires_grad`.
"""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .. import _tree
from . import _private

MAX_VALUE_BYTES = 256 << 20

_EPOCH_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end")
_TOO_MUCH = MAX_VALUE_BYTES + 1


def _size(value: Any, depth: int = 0) -> int:
    """About how many bytes a value takes, or too many if it would not come back as the same types."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return 64
    if _tree.is_dense(value):
        return 64 + int(value.numel() * value.element_size())
    if type(value).__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufc":
        return 64 + int(value.nbytes)
    if depth < 8 and (type(value) in (list, tuple, dict) or (depth == 0 and isinstance(value, dict))):
        total = 0
        for item in value.items() if isinstance(value, dict) else value:
            if (total := total + _size(item, depth + 1)) >= _TOO_MUCH:
                break
        return total
    return _TOO_MUCH


def is_plain(value: Any) -> bool:
    return _size(value) < _TOO_MUCH


def _digest(value: Any) -> bytes | None:
    return hashlib.sha256(_tree.encode(value)).digest() if is_plain(value) else None


class Model:
    """Make it when training begins: that is what later changes are measured against."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._modes = self.modes()
        self._trainable = {name: each.requires_grad for name, each in self._module.named_parameters()}
        self._digests = {name: _digest(value) for name, value in self._attributes()}

    def modes(self) -> dict[str, bool]:
        return {name: layer.training for name, layer in self._module.named_modules()}

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        """Numbers and tensors, and the lists and dicts that the module sums up at an epoch's end."""
        codes = (getattr(inspect.unwrap(getattr(type(self._module), hook)), "__code__", None) for hook in _EPOCH_HOOKS)
        summed = {name for code in codes if code for name in code.co_names}
        for name, value in vars(self._module).items():
            if isinstance(value, (list, dict)):
                if name in summed:
                    yield name, value
            elif type(value) is not bool and isinstance(value, (int, float, tuple, torch.Tensor)):
                yield name, value

    def _metrics(self) -> dict[str, Any]:
        base = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        return {name: layer for name, layer in self._module.named_modules() if isinstance(layer, base)}

    def flags(self, modes: dict[str, bool]) -> dict[str, Any]:
        parameters = self._module.named_parameters()
        return {
            "modes": {name: mode for name, mode in modes.items() if self._modes.get(name, mode) != mode},
            "trainable": {
                name: p.requires_grad for name, p in parameters if self._trainable.get(name) != p.requires_grad
            },
            "syncs_buffers": getattr(self._trainer.strategy.model, "require_forward_param_sync", None),
        }

    def set_flags(self, flags: dict[str, Any]) -> None:
        for name, layer in self._module.named_modules():
            layer.training = flags["modes"].get(name, layer.training)
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad_(flags["trainable"].get(name, parameter.requires_grad))
        if flags["syncs_buffers"] is not None and hasattr(self._trainer.strategy.model, "require_forward_param_sync"):
            self._trainer.strategy.model.require_forward_param_sync = flags["syncs_buffers"]

    def data(self, unspent: list[Any]) -> tuple[dict[str, bytes], list[str]]:
        """The rank's data by name, and doubts. `unspent` are the optimizers whose gradients await a step."""
        data, doubts = {}, []
        waiting = {id(each) for optimizer in unspent for group in optimizer.param_groups for each in group["params"]}
        for name, parameter in self._module.named_parameters():
            if id(parameter) in waiting and parameter.grad is not None:
                data[f"gradient:{name}"] = _tree.encode(parameter.grad)
        for name, metric in self._metrics().items():
            data[f"metric:{name}"] = _tree.encode(_private.metric_state(metric))
        for name, value in self._attributes():
            digest = _digest(value)
            if digest is not None and digest != self._digests.get(name):
                data[f"attribute:{name}"] = _tree.encode(value)
            elif digest is None and self._digests.get(name) is not None:
                doubts.append(f"self.{name} is too large or holds objects; keep tensors in it, or use self.log")
        return data, doubts

    def buffers(self) -> dict[str, bytes]:
        """The buffers, unless DDP is about to replace them with rank 0's anyway."""
        ddp = self._trainer.strategy.model
        if not isinstance(ddp, torch.nn.parallel.DistributedDataParallel) or ddp.will_sync_module_buffers():
            return {}
        buffers = self._module.named_buffers()
        return {f"buffer:{name}": _tree.encode(buffer) for name, buffer in buffers if _tree.is_dense(buffer)}

    def set_data(self, data: dict[str, bytes]) -> list[str]:
        """Return the names that the module no longer has."""
        places: dict[str, dict[str, Any]] = {
            "gradient": dict(self._module.named_parameters()),
            "buffer": dict(self._module.named_buffers()),
            "metric": self._metrics(),
        }
        gone = []
        for key, encoded in data.items():
            kind, _, name = key.partition(":")
            value = _tree.decode(encoded)
            if kind == "attribute":
                self._set_attribute(name, value)
            elif (place := places.get(kind, {}).get(name)) is None:
                gone.append(key)
            elif kind == "metric":
                _private.set_metric_state(place, value)
            elif kind == "buffer":
                place.detach().copy_(value)
            else:
                place.grad = value if value.is_sparse else torch.empty_like(place).copy_(value)
        return gone

    def _set_attribute(self, name: str, value: Any) -> None:
        present = vars(self._module).get(name)
        if isinstance(present, list) and isinstance(value, list):
            present[:] = value
        elif isinstance(present, dict) and isinstance(value, dict):
            present.clear()
            present.update(value)
        else:
            vars(self._module)[name] = value
