"""The rules that come with stepfn. They use nothing that a user's rule cannot."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Callable

import torch
from torch import Tensor

from ..core import internals
from ..core.errors import check_choice, check_number
from .links import GradAt, Named, Rule, Spare, as_rule
from .mean import at_least_float32
from .norms import global_norm

KEEPS_THE_NORM_FINITE = 1e12  # in float32, of as many entries of this size as any model has


@dataclasses.dataclass(frozen=True)
class _Sam:
    rho: float
    adaptive: bool

    def __call__(self, params: Named, grads: Named, grad_at: GradAt) -> Named:
        weighted = (params[name].abs() * grad for name, grad in grads.items()) if self.adaptive else grads.values()
        scale = self.rho / (global_norm(list(weighted)) + 1e-12)
        nearby = {name: self._ascend(param, scale * grads[name]) for name, param in params.items()}
        grads.clear()  # the second pass needs their memory
        return grad_at(nearby)

    def _ascend(self, param: Tensor, ascent: Tensor) -> Tensor:
        return param + (ascent * param * param if self.adaptive else ascent)


@dataclasses.dataclass(frozen=True)
class _ByValue:
    limit: float

    def __call__(self, params: Named, grads: Named, grad_at: GradAt) -> Named:
        spare = grads if isinstance(grads, Spare) else None
        are_whole = spare is not None and all(type(grad) is Tensor for grad in grads.values())  # and not shards
        if spare is not None and are_whole and self.limit < KEEPS_THE_NORM_FINITE:
            spare.overflowed = False
        return _each(partial(self._clipped, spare), params, grads)

    def _clipped(self, spare: Spare | None, param: Tensor, grad: Tensor) -> Tensor:
        limit = min(self.limit, torch.finfo(grad.dtype).max)
        if type(grad) is Tensor and internals.runs_on_torchs_kernels(grad) and grad.numel():
            size = max(abs(bound.item()) for bound in grad.aminmax())  # a NaN is both bounds
            if size <= limit:  # as most are, which saves writing them
                return grad
            if size < torch.inf:
                return (grad.clamp if spare is None else grad.clamp_)(-limit, limit)
            if spare is not None and spare.overflowed is not None:
                spare.overflowed = True
        return _unless_overflowed(grad.abs(), grad.clamp(-limit, limit))


@dataclasses.dataclass(frozen=True)
class _ByNorm:
    limit: float

    def __call__(self, params: Named, grads: Named, grad_at: GradAt) -> Named:
        norm = global_norm(list(grads.values()))
        factor = _unless_overflowed(norm, (self.limit / (norm + 1e-6)).clamp(max=1.0))
        return {name: (grad * factor).to(grad.dtype) for name, grad in grads.items()}


@dataclasses.dataclass(frozen=True)
class _Adaptively:
    ratio: float
    eps: float

    def __call__(self, params: Named, grads: Named, grad_at: GradAt) -> Named:
        return _each(self._clipped, params, grads)

    def _clipped(self, param: Tensor, grad: Tensor) -> Tensor:
        limit, norm = _unit_norms(param).clamp(min=self.eps) * self.ratio, _unit_norms(grad)
        factor = torch.where(norm < limit, 1.0, limit / norm.clamp(min=1e-6))
        return (grad * _unless_overflowed(norm, factor)).to(grad.dtype)


def _each(clip: Callable[[Tensor, Tensor], Tensor], params: Named, grads: Named) -> Named:
    """One by one, so that only one gradient exists twice."""
    for name in list(grads):
        grad = grads[name]
        clipped = clip(params[name], grad.to_dense() if grad.is_sparse else grad)
        grads[name] = clipped.sparse_mask(grad.coalesce()) if grad.is_sparse else clipped
    return grads


def _unit_norms(tensor: Tensor) -> Tensor:
    """A unit is a row, or an output channel. A vector is one."""
    dims = tuple(range(1, tensor.ndim)) or None
    norms: Tensor = torch.linalg.vector_norm(at_least_float32(tensor), dim=dims, keepdim=True)
    return norms


def _unless_overflowed(size: Tensor, result: Tensor) -> Tensor:
    return torch.where(size < torch.inf, result, torch.nan)


def sam(rho: float = 0.05, adaptive: bool = False) -> Rule:
    """Sharpness-aware minimisation: apply the gradient from the worst nearby weights.

    Args:
        rho: The radius of the neighbourhood.
        adaptive: Measure that radius relative to each weight's size (ASAM). Typical values of `rho` are then 0.5 to 2.
    """
    check_choice("adaptive", adaptive, (False, True))
    return as_rule("rule", _Sam(check_number("rho", rho, zero_allowed=True), adaptive))


def clip_by_value(limit: float) -> Rule:
    """Clamp each entry of the gradient to `limit` either side of 0. An infinite one becomes NaN."""
    return as_rule("rule", _ByValue(check_number("limit", limit, zero_allowed=False)), only_clips=True)


def clip_by_norm(limit: float) -> Rule:
    """Scale the gradients that it is given to a joint L2 norm of at most `limit`, as `clip_grad_norm_` does."""
    return as_rule("rule", _ByNorm(check_number("limit", limit, zero_allowed=False)), only_clips=True)


def clip_adaptively(ratio: float, eps: float = 1e-3) -> Rule:
    """Hold each unit's gradient to `ratio` times the norm of its weights, which counts as at least `eps`."""
    settings = check_number("ratio", ratio, zero_allowed=False), check_number("eps", eps, zero_allowed=True)
    return as_rule("rule", _Adaptively(*settings), only_clips=True)
