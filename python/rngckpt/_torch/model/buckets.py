"""DistributedDataParallel's bucket layout.

From three ranks on, the order of the additions in an all-reduce depends on where a gradient lies in its bucket. So does
that in a gradient's norm under gradient_as_bucket_view, and a communication hook keeps its state by bucket. DDP
starts with a guessed layout, and after a process's first step changes to the order in which the gradients arrived.
A resumed process would take one step with the guess. So we note that order, and on a resume show it to DDP with a
backward pass of zeros.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from ..._base.risks import Reason, Risk
from ..._session.part import Transaction
from .. import compat
from .hooks import CommHooks

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


class BucketLayout:
    """Make it before the first backward pass. It does nothing for a model that is None."""

    def __init__(self, model: Module) -> None:
        self.risks: list[Risk] = []
        self.comm_hooks = CommHooks(model)
        self._ddp = model
        self._order: dict[int, None] = {}
        self._parameters: list[Any] = []
        self._hooks: list[Any] = []
        if model is None:
            return
        if model.static_graph:
            self.risks += [Reason.STATIC_GRAPH()] * self._matters()
        elif not model.find_unused_parameters:  # with it, DDP keeps its first layout
            named = model.module.named_parameters()
            self._parameters = [p for name, p in named if p.requires_grad and name not in model.parameters_to_ignore]
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(functools.partial(self._arrived, index))
                for index, parameter in enumerate(self._parameters)
            ]

    def _matters(self) -> bool:
        ddp = self._ddp
        return bool(ddp.process_group.size() >= 3 or ddp.gradient_as_bucket_view or self.comm_hooks.states())

    def _arrived(self, index: int, _parameter: object) -> None:
        if not self._order:
            self.comm_hooks.begin()
        if self._ddp.require_backward_grad_sync:
            self._order.setdefault(index)

    def poll(self) -> None:
        """Call between steps: once the order is known, the hooks come off and cost nothing more."""
        if self._hooks and len(self._order) == len(self._parameters):
            self.close()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def order(self) -> list[int]:
        self.poll()
        return list(self._order) if len(self._order) == len(self._parameters) else []

    def restore(self, order: list[int], transaction: Transaction) -> None:
        if not order or order == list(self._order) or not self._matters():
            return
        if self._order or sorted(order) != list(range(len(self._parameters))):
            transaction.risks.append(Reason.BUCKETS())
        else:
            compat.check_reducer(self._ddp)
            transaction.on_commit.append(lambda: self._rebuild(order))

    def _rebuild(self, order: list[int]) -> None:
        """Collective over the model's ranks. It leaves the gradients as they were."""
        self.close()
        gradients = [parameter.grad for parameter in self._parameters]
        embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        sparse = {id(layer.weight) for layer in self._ddp.modules() if isinstance(layer, embeddings) and layer.sparse}
        with torch.enable_grad(), compat.first_reduction(self._ddp):
            for index in order:
                _backward_zeros(self._parameters[index], id(self._parameters[index]) in sparse)
        for parameter, gradient in zip(self._parameters, gradients):
            parameter.grad = gradient
        self._order = dict.fromkeys(order)


def _backward_zeros(parameter: Tensor, sparse: bool) -> None:
    parameter.grad = None
    trainable = parameter.requires_grad  # it may have been frozen since the first step
    zeros = torch.zeros_like(parameter)
    parameter.requires_grad_().backward(zeros.to_sparse(1) if sparse else zeros)
    parameter.requires_grad_(trainable)
