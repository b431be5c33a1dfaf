"""Closing a window: unscale, norm, finite check, clip, optimizer. This code runs eagerly and is traced."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor

from . import internals
from .counts import Count
from .gradients import Gradients
from .shards import is_sharded, sharded_norm
from .skips import Health, next_health
from .trees import leaves_of
from .window import Mean, at_least_float32

# Applies the gradients unless the second argument is true. `None` there means that nothing can be skipped.
# It may return true, if it met a non-finite gradient of its own and undid its work.
Optimize = Callable[[Gradients, Optional[Tensor]], Optional[Tensor]]


class Policy(NamedTuple):
    accumulate: int
    clip_norm: float | None
    skip_nonfinite: bool


class Outcome(NamedTuple):
    window_loss: Tensor
    grad_norm: Tensor
    skipped: Tensor
    health: Health


class Closing(NamedTuple):
    """What a graph needs to end the window with the micro-batch in hand."""

    earlier: Mean | None
    items: Count


class Pass(NamedTuple):
    """A micro-batch that has run as far as its gradients, or as the update, or, with neither, only forward."""

    loss: Tensor
    aux: Any
    grads: Gradients
    outcome: Outcome | None = None
    routine: bool = True  # false if it ran in a way that later calls probably will not
    shared: Mean | None = None  # what it adds to the window, if the replicas have a say in that

    def mean(self, items: Count) -> Mean:
        return self.shared or Mean(self.loss, self.grads, items)


def global_norm(tensors: Any) -> Tensor:
    """The L2 norm of all the tensors in a tree, as if they were one vector, in float32 or better."""
    return norm_of(leaves_of(tensors))


def norm_of(tensors: list[Tensor]) -> Tensor:
    dense = [at_least_float32(tensor.coalesce().values() if tensor.is_sparse else tensor) for tensor in tensors]
    if any(map(is_sharded, dense)):
        return sharded_norm(dense)
    return internals.joint_norm(dense) if dense else torch.zeros(())


def grad_scale(health: Health, policy: Policy) -> Tensor | None:
    """What the loss is multiplied by before backward: as in a hand-written loop, the loss scale over n."""
    return None if health.scale is None else health.scale.value / policy.accumulate


def unscale_(grads: Gradients, scale: Tensor | None) -> None:
    if scale is not None:
        internals.scale_all_(list(grads.values()), scale.reciprocal())


def clip_factor(norm: Tensor, clip_norm: float) -> Tensor:
    """The arithmetic of `torch.nn.utils.clip_grad_norm_`."""
    return (norm + 1e-6).reciprocal_().mul_(clip_norm).clamp_max_(1.0)


def clip_(grads: list[Tensor], norm: Tensor, clip_norm: float) -> None:
    if not (internals.is_free_to_read(norm) and norm.item() + 1e-6 < clip_norm):
        internals.scale_all_(grads, clip_factor(norm, clip_norm))


def is_nonfinite(norm: Tensor) -> Tensor:
    if internals.is_free_to_read(norm):
        return torch.scalar_tensor(not math.isfinite(norm.item()), dtype=torch.bool, device=norm.device)
    return ~(norm < torch.inf)


def apply_update(
    window: Mean,
    health: Health,
    policy: Policy,
    optimize: Optimize,
    tainted: Tensor | None = None,
    norm: Tensor | None = None,
) -> Outcome:
    """Update from a window whose gradients are unscaled. `tainted`: one of a rule's passes was not finite.

    `norm` is given if the gradients are only this rank's part of the whole.
    """
    grads = list(window.grads.values())
    if norm is None:
        norm = norm_of(grads) if grads else torch.zeros_like(window.loss, dtype=torch.float32)
    nonfinite = is_nonfinite(norm) if policy.skip_nonfinite else torch.zeros_like(norm, dtype=torch.bool)
    if tainted is not None:
        nonfinite = nonfinite | tainted
    may_be_empty = isinstance(window.items, Tensor) or window.items == 0
    skipped = nonfinite | (window.items <= 0) if may_be_empty else nonfinite
    if policy.clip_norm is not None:
        clip_(grads, norm, policy.clip_norm)
    undone = optimize(window.grads, skipped if policy.skip_nonfinite or may_be_empty else None)
    if undone is not None:
        nonfinite = skipped = undone
    return Outcome(window.loss, norm, skipped, next_health(health, window.loss, nonfinite, skipped))
