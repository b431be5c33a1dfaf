"""Closing a window: the one place that has the order of its parts."""

from __future__ import annotations

from typing import Callable, NamedTuple, Optional

import torch
from torch import Tensor

from ..core import internals
from ..core.gradients import Gradients
from .health import Health, next_health
from .mean import Mean
from .norms import Policy, Verdict, judge

# Clips the gradients and applies them, unless they are skipped.
# It may return true, if it met a non-finite gradient of its own and undid its work.
Optimize = Callable[[Gradients, Verdict], Optional[Tensor]]


class Outcome(NamedTuple):
    window_loss: Tensor
    grad_norm: Tensor
    skipped: Tensor
    health: Health
    averaged: bool | None = None  # whether the update has seen to the targets of a `Move`


def close_window(
    mean: Mean,
    scale: Tensor | None,
    update: Callable[[Mean, Tensor | None], Outcome],
    reduce: Callable[[Mean], Mean] | None = None,
    rule: Callable[[Gradients], Tensor | None] | None = None,
    show: Callable[[Mean, Tensor | None], None] | None = None,
) -> Outcome:
    """Update from a whole window, whose gradients carry `scale`.

    Args:
        update: `apply_update`, eager or compiled.
        reduce: Averages over the ranks.
        rule: Replaces the gradients, and returns whether one of its passes was not finite, if it has looked.
        show: Runs `on_before_optimizer_step`, and is told what the rule returned.
    """
    mean = settled(mean, scale, reduce)
    tainted = rule(mean.grads) if rule is not None and mean.grads else None
    if show is not None:
        show(mean, tainted)
    return update(mean, tainted)


def settled(mean: Mean, scale: Tensor | None, reduce: Callable[[Mean], Mean] | None = None) -> Mean:
    """A whole window's mean, or a replay's, reduced across the ranks and unscaled."""
    mean = mean if reduce is None else reduce(mean)
    if scale is not None:
        internals.scale_all_(list(mean.grads.values()), scale.reciprocal())
    return mean


def grad_scale(health: Health, policy: Policy) -> Tensor | None:
    """What the loss is multiplied by before backward: as in a hand-written loop, the loss scale over n."""
    return None if health.scale is None else health.scale.value / policy.accumulate


def apply_update(
    health: Health, policy: Policy, optimize: Optimize, mean: Mean, tainted: Tensor | None, norm: Tensor | None = None
) -> Outcome:
    if not mean.grads:
        norm = torch.zeros_like(mean.loss, dtype=torch.float32)
    verdict = judge(list(mean.grads.values()), policy, mean.items, tainted, norm)
    nonfinite, skipped = verdict.nonfinite, verdict.nonfinite if verdict.skipped is None else verdict.skipped
    undone = optimize(mean.grads, verdict)
    if undone is not None:
        nonfinite = skipped = undone
    return Outcome(mean.loss, verdict.norm, skipped, next_health(health, mean.loss, nonfinite, skipped))
