"""What a rank's model holds between steps that a checkpoint of rank 0's `state_dict` leaves out.

That is gradients that are still needed, the sums inside metrics, buffers that differ from rank 0's, DDP's buckets,
pruning masks, and what training has changed of the layers' modes, `requires_grad` and the user's plain data.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from ..._base import tensors, tree
from ..._base.errors import failing_to
from ..._base.risks import Reason
from ..._session.part import Captured, Transaction
from ..._session.snapshot import OPTIONAL_ROOM
from ..._state.changes import Objects
from .. import compat, compiling, determinism, objects, old_attributes
from ..objects import ROOT
from ..settings import Settings
from . import order, pruning
from .buckets import BucketLayout

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer


class Stored(TypedDict, total=False):
    modes: dict[str, bool]
    trainable: dict[str, bool]
    syncs_buffers: bool | None
    buckets: list[int]
    shapes: compiling.Shapes
    steps: int
    orders: list[order.Order]
    keeps_gradients: bool | None
    pending: bool  # in a loop of the user's: the gradients await a step
    rewound: list[bool]  # Lightning


def _assign(owner: object, name: str, value: object, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _has_rnn_dropout(layer: Module) -> bool:
    drops = isinstance(layer, torch.nn.RNNBase) and layer.dropout and layer.num_layers > 1
    drops = drops and not determinism.reseeds_rnn_dropout()
    return bool(drops and torch.backends.cudnn.enabled and next(layer.parameters()).is_cuda)


class ModelState:
    """Make it before the first backward pass. Changes of modes are measured from `begin`.

    `model` may be DDP or hold it, and `module` is the user's own inside it. `replicated` says that there are other
    ranks. The first model of a run has its `attributes`. A subclass says which gradients are pending, and
    which optimizers there are.
    """

    def __init__(self, model: Module, module: Module, replicated: bool, attributes: Objects | None = None) -> None:
        self.ddp, self.module, self.attributes = self.find_ddp(model), module, attributes
        self.buckets = BucketLayout(self.ddp)
        self.settings: Settings | None = None
        self.steps = 0
        self.keeps_gradients: bool | None = False  # from one step to the next; None until a second has shown
        self.awaits_first_step = False
        self._replicated = replicated
        self._shards: dict[str, Any] = {}
        self.begin()

    @staticmethod
    def find_ddp(model: Module) -> Any:
        """torch.compile and the frameworks wrap DDP in modules of their own."""
        return next((m for m in model.modules() if isinstance(m, torch.nn.parallel.DistributedDataParallel)), None)

    def parameters(self) -> dict[str, Any]:
        """After a forward pass, FSDP may have left whole parameters in the place of this rank's shards."""
        named = dict(self.module.named_parameters())
        self._shards |= {name: each for name, each in named.items() if tensors.is_sharded(each)}
        return named | {name: each for name, each in self._shards.items() if name in named}

    def begin(self) -> None:
        self._modes = {name: layer.training for name, layer in self.module.named_modules()}
        self._trainable = {name: each.requires_grad for name, each in self.parameters().items()}
        self._pruned = {name for name, _, _ in pruning.pruned(self.module)}

    def close(self) -> None:
        self.buckets.close()

    def pending(self) -> Collection[int]:
        """The ids of the parameters whose gradients await a step."""
        raise NotImplementedError

    def optimizers(self) -> Iterable[Any]:
        raise NotImplementedError

    def roots(self) -> Mapping[str, object]:
        return {ROOT: self.module}

    def restore_order(self, saved: list[order.Order], undo: contextlib.ExitStack) -> None:
        order.restore(saved, self.optimizers(), self.parameters(), undo)

    def before_first_step(self, optimizers: list[Optimizer]) -> None:
        pass

    def modes(self) -> dict[str, bool]:
        return {name: layer.training for name, layer in self.module.named_modules()}

    def _metrics(self) -> dict[str, Any]:
        base = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        return {name: layer for name, layer in self.module.named_modules() if isinstance(layer, base)}

    def _is_synced(self, name: str) -> bool:
        """Whether DDP's next forward pass replaces a buffer with rank 0's."""
        syncs = self.ddp is not None and self.ddp.will_sync_module_buffers()
        return syncs and name not in getattr(self.ddp, "parameters_to_ignore", ())

    def checked_buffers(self) -> dict[str, Any]:
        """Whether DDP is about to replace them must not matter, since that is not restored until later."""
        if self.ddp is not None and self.ddp.broadcast_buffers and self.ddp.process_group.rank():
            return {}
        layers = self.module.named_modules()
        named = (
            (f"{path}.{n}", each) for path, layer in layers for n, each in compat.persistent_buffers(layer).items()
        )
        return {name.removeprefix("."): each for name, each in named}

    # ---- Saving.

    def capture(self) -> Captured[Stored]:
        parameters, pending = self.parameters(), self.pending()
        state = Stored(
            modes={name: mode for name, mode in self.modes().items() if self._modes.get(name, mode) != mode},
            trainable={n: p.requires_grad for n, p in parameters.items() if self._trainable.get(n) != p.requires_grad},
            syncs_buffers=getattr(self.ddp, "require_forward_param_sync", None),
            buckets=self.buckets.order(),
            shapes=compiling.read(),
            steps=self.steps,
            orders=order.read(self.optimizers(), parameters),
            keeps_gradients=self.keeps_gradients,
        )
        captured = Captured(state, risks=list(self.buckets.risks))
        captured.risks += [Reason.RNN_DROPOUT()] * any(map(_has_rnn_dropout, self.module.modules()))
        self.buckets.comm_hooks.capture(captured)
        for name, parameter in parameters.items():
            needed = self.keeps_gradients or id(parameter) in pending
            if not needed and self.keeps_gradients is None and tensors.is_dense(parameter.grad):
                captured.optional.add(f"gradient:{name}")
                needed = parameter.grad.nbytes < OPTIONAL_ROOM // 64
            if needed and parameter.grad is not None:
                gradient = tensors.own_part(parameter.grad)
                if not (gradient.is_sparse or tensors.is_dense(gradient)):
                    captured.risks.append(Reason.TOO_LARGE(f"a gradient of the type {type(gradient).__name__}"))
                    break
                captured.data[f"gradient:{name}"] = tree.encode(gradient)
        for name, metric in self._metrics().items():
            captured.data[f"metric:{name}"] = tree.encode(compat.metric_state(metric))
        for name, layer, own_name in pruning.pruned(self.module):
            if name not in self._pruned:
                captured.data[f"pruned:{name}"] = tree.encode(pruning.read(layer, own_name))
        captured.risks += [Reason.TOO_LARGE("a gradient that FSDP has yet to reduce")] * any(
            map(compat.holds_unreduced_gradient, self.module.modules() if self._shards else ())
        )
        if self.attributes:
            objects.capture(self.attributes, captured)
        if self.settings:
            self.settings.capture(captured)
        if self._replicated:
            self._capture_buffers(captured)
        return captured

    def _capture_buffers(self, captured: Captured[Stored]) -> None:
        """Those that DDP's next forward pass replaces with rank 0's matter only to code that bypasses DDP."""
        for name, buffer in self.module.named_buffers():
            optional = self._is_synced(name)
            if tensors.is_dense(buffer) and not (optional and buffer.nbytes > OPTIONAL_ROOM // 2):
                key = f"buffer:{name}"
                captured.data[key] = tree.encode(buffer)
                captured.replicas.update([] if self._shards else [key])  # a sharded checkpoint has any rank's
                captured.optional.update([key] * optional)

    # ---- Restoring.

    def restore(self, saved: Captured[Stored], transaction: Transaction) -> None:
        state, undo = saved.state, transaction.undo
        if self.attributes:
            objects.restore(self.attributes, saved, transaction)
        if self.settings:
            self.settings.restore(saved, transaction, bool(self.attributes and self.attributes.is_own_run))
        for key in (each for each in saved.data if each.startswith("pruned:")):
            with failing_to(f'restore the pruning of "{key.partition(":")[2]}"'):
                pruning.restore(self.module, key.partition(":")[2], tree.decode(saved.data[key]), undo)
        old_attributes.restore(self.roots(), saved, transaction)
        self.buckets.restore(state["buckets"], transaction)
        self.buckets.comm_hooks.restore(saved, transaction)
        transaction.on_commit.append(lambda: compiling.write(state.get("shapes", {})))
        self.restore_order(state.get("orders", []), undo)
        _assign(self, "steps", state["steps"], undo)
        _assign(self, "keeps_gradients", state.get("keeps_gradients", False), undo)
        if self.ddp is not None and state["syncs_buffers"] is not None:
            _assign(self.ddp, "require_forward_param_sync", state["syncs_buffers"], undo)
        if not self._is_changed(ROOT):
            self._restore_modes(state, undo)
        self._restore_data(saved, transaction)

    def _is_changed(self, name: str) -> bool:
        return any(each.startswith(f"{name}.") for each in (self.attributes.mentioned if self.attributes else ()))

    def _restore_modes(self, state: Stored, undo: contextlib.ExitStack) -> None:
        parameters = dict(self.module.named_parameters())
        for name, layer in self.module.named_modules():
            if name in state["modes"]:
                _assign(layer, "training", state["modes"][name], undo)
        for name in parameters.keys() & state["trainable"].keys():
            with failing_to(f'restore requires_grad of "{name}"'):
                _assign(parameters[name], "requires_grad", state["trainable"][name], undo)

    def _restore_data(self, saved: Captured[Stored], transaction: Transaction) -> None:
        undo = transaction.undo
        places = {
            "gradient": self.parameters(),
            "buffer": dict(self.module.named_buffers()),
            "metric": self._metrics(),
        }
        for key, encoded in saved.data.items():
            kind, _, name = key.partition(":")
            if kind not in places:
                continue
            value, place = tree.decode(encoded), places[kind].get(name)
            if kind == "metric" and place is not None:
                if not self._is_changed(f"{ROOT}.{name}") and compat.fits_metric(place, value):
                    undo.callback(compat.set_metric_state, place, compat.metric_state(place))
                    compat.set_metric_state(place, value)
            elif place is None or tensors.own_part(place).shape != value.shape:
                transaction.risks.append(Reason.UNMATCHED(f'the {kind} "{name}", in its saved shape,'))
            else:
                with failing_to(f'restore the {kind} "{name}"'):
                    self._set(kind, place, value, undo)

    @staticmethod
    def _set(kind: str, place: Any, value: Any, undo: contextlib.ExitStack) -> None:
        if kind == "gradient":
            gradient = value if value.is_sparse else torch.empty_like(place.detach())
            if gradient is not value:
                tensors.own_part(gradient).copy_(value)
            _assign(place, "grad", gradient, undo)
        else:
            before = place.detach().clone()
            place.detach().copy_(value)
            undo.callback(place.detach().copy_, before)
