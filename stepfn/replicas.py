"""Data parallelism: making every replica's window the mean over all of them."""

from __future__ import annotations

import abc

import torch
from torch import Tensor

from .window import Mean, at_least_float32


class Replicas(abc.ABC):
    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @property
    @abc.abstractmethod
    def rank(self) -> int: ...

    @abc.abstractmethod
    def sum_(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the replicas, in one collective."""

    @torch.no_grad()
    def average_(self, tensors: list[Tensor]) -> None:
        self.sum_(tensors)
        for tensor in tensors:
            tensor.div_(self.size)

    def average(self, mean: Mean, params: list[Tensor]) -> Mean:
        """The count-weighted mean of all replicas' windows."""
        loss = at_least_float32(mean.loss)
        items = mean.items if isinstance(mean.items, Tensor) else loss.new_zeros(()) + mean.items
        trained = [param for param in params if param.requires_grad]
        # Every replica must send the same tensors, whichever gradients it has.
        grads = [mean.grads[param] if param in mean.grads else torch.zeros_like(param) for param in trained]
        total, loss, *grads = sums = [items.clone(), loss * items, *(at_least_float32(grad) * items for grad in grads)]
        self.sum_(sums)
        share = torch.where(total > 0, total, 1.0).reciprocal()
        return Mean(loss * share, {param: (grad * share).to(param.dtype) for param, grad in zip(trained, grads)}, total)
