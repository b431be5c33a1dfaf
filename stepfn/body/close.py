"""Closing a window: unscale, norm, finite check, clip, optimizer. This code runs eagerly and is traced."""

from __future__ import annotations

from typing import Callable, NamedTuple, Optional

import torch
from torch import Tensor

from stepfn.core import internals
from stepfn.core.gradients import Gradients

from .health import Health, next_health
from .mean import Mean
from .norms import clip_, is_nonfinite, norm_of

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


def grad_scale(health: Health, policy: Policy) -> Tensor | None:
    """What the loss is multiplied by before backward: as in a hand-written loop, the loss scale over n."""
    return None if health.scale is None else health.scale.value / policy.accumulate


def unscale_(grads: Gradients, scale: Tensor | None) -> None:
    if scale is not None:
        internals.scale_all_(list(grads.values()), scale.reciprocal())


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
