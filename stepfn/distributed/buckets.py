"""Which gradients share an all-reduce, and putting them into one tensor."""

from __future__ import annotations

import dataclasses
import functools
from typing import Sequence

import torch
from torch import Tensor

from ..body.mean import Mean
from ..core.gradients import Gradients

# Filling a bucket copies its gradients, so on the CPU none holds more than this share of them, or else this many.
SHARE = 1 / 8
FEW = 2**16
# A gradient with this many elements is reduced where it is: a copy among the others costs more than a collective.
LARGE = 2**20


@dataclasses.dataclass
class Layout:
    """What a bucket holds never depends on the run so far, since a sum over three ranks rounds by position."""

    params: list[Tensor]
    buckets: list[list[Tensor]]  # in the order in which all ranks send them
    rest: list[Tensor]  # these go last, with the loss and the count
    overlaps: bool = False  # all ranks have said that they can run a window's last pass again
    # What this rank has seen in earlier passes:
    repeated: set[Tensor] = dataclasses.field(default_factory=set)  # a backward inside backward added to these
    quiet: bool = True  # the model makes no collectives of its own, as SyncBatchNorm does

    @functools.cached_property
    def early(self) -> frozenset[Tensor]:
        return frozenset(param for bucket in self.buckets for param in bucket)


def lay_out(params: list[Tensor], most_bytes: int) -> Layout:
    """From the last parameter to the first, as backward tends to go. A small model has only a rest."""
    total, room = sum(map(Tensor.numel, params)), most_bytes / 4
    if all(param.is_cpu for param in params):
        room = min(room, max(total * SHARE, FEW))
    buckets: list[list[Tensor]] = []
    filling: list[Tensor] = []
    vectors, filled = [], 0
    for param in reversed(params) if total > room else ():
        if param.numel() >= min(room / 2, LARGE):
            buckets.append([param])
        elif param.ndim < 2:  # they are many, and hold next to nothing
            vectors.append(param)
        else:
            filling.append(param)
            filled += param.numel()
            if filled >= room:
                buckets.append(filling)
                filling, filled = [], 0
    return Layout(params, buckets, [*filling, *vectors] if buckets else params)


def packed(mean: Mean, params: list[Tensor], notes: Sequence[float] = ()) -> tuple[Tensor, Gradients]:
    """One tensor of the gradients times the count, and a view of it for each. It takes them out of `mean`.

    With `notes`, there follow the loss and the first note, both times the count, and then the other notes.
    """
    dtype = functools.reduce(torch.promote_types, {param.dtype for param in params}, torch.float32)
    if not notes and len(params) == 1 and params[0] in mean.grads and params[0].dtype == dtype:
        grad = as_gradient(params[0], mean.grads.pop(params[0]).to_dense()).mul_(mean.items)
        return grad.as_strided((grad.numel(),), (1,)), {params[0]: grad}
    flat = mean.loss.new_empty(sum(map(Tensor.numel, params)) + (1 + len(notes) if notes else 0), dtype=dtype)
    views, start = {}, 0
    for param in params:
        views[param] = flat.as_strided(param.shape, _strides_of(param), start)
        start += param.numel()
    grads = [mean.grads.pop(param).to_dense() if param in mean.grads else flat.new_zeros(()) for param in params]
    torch._foreach_copy_([*views.values(), *([flat[start]] if notes else ())], [*grads, mean.loss] if notes else grads)
    if notes:
        flat[start + 1 :].copy_(torch.tensor(notes, dtype=dtype, device="cpu"), non_blocking=flat.is_cuda)
    flat[: start + 2].mul_(mean.items)
    return flat, views


def as_gradient(param: Tensor, values: Tensor) -> Tensor:
    """Of its parameter's type and layout, which fused optimizers assume."""
    if values.dtype == param.dtype and values.stride() == _strides_of(param):
        return values
    return torch.empty_like(param).copy_(values if param.is_complex() else values.real)


def _strides_of(param: Tensor) -> tuple[int, ...]:
    return param.stride() if param.is_contiguous() else torch.empty_like(param, device="meta").stride()
