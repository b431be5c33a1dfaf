"""Gradient rules: pure functions from a window's gradient to the one that is applied."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Dict, Mapping

import torch
from torch import Tensor

from ..core import internals
from ..core.errors import StepError, check_choice, check_number
from ..core.gradients import Gradients
from .mean import Mean
from .norms import global_norm, is_nonfinite

Named = Dict[str, Tensor]
GradAt = Callable[[Named], Named]
GradRule = Callable[[Named, Named, GradAt], Named]


@dataclasses.dataclass(frozen=True)
class Sam:
    rho: float
    adaptive: bool

    def __call__(self, params: Named, grads: Named, grad_at: GradAt) -> Named:
        return grad_at(self.worst_nearby(params, grads))

    def worst_nearby(self, params: Named, grads: Named) -> Named:
        weighted = (params[name].abs() * grad for name, grad in grads.items()) if self.adaptive else grads.values()
        scale = self.rho / (global_norm(list(weighted)) + 1e-12)
        return {name: self._ascend(param, scale * grads[name]) for name, param in params.items()}

    def _ascend(self, param: Tensor, ascent: Tensor) -> Tensor:
        return param + (ascent * param * param if self.adaptive else ascent)


def sam(rho: float = 0.05, adaptive: bool = False) -> GradRule:
    """Sharpness-aware minimisation: apply the gradient from the worst nearby weights.

    Args:
        rho: The radius of the neighbourhood.
        adaptive: Measure that radius relative to each weight's size (ASAM). Typical values of `rho` are then 0.5 to 2.
    """
    check_choice("adaptive", adaptive, (False, True))
    return Sam(check_number("rho", rho, zero_allowed=True), adaptive)


def apply_rule(
    rule: GradRule,
    names: Mapping[Tensor, str],
    replay: Callable[[Gradients], Mean],
    check_finite: bool,
    grads: Gradients,
) -> Tensor | None:
    """Replace `grads` by what `rule` returns. The result is whether any pass was non-finite, which it might hide.

    `replay` gives the window's unscaled mean with some parameters at other values.
    """
    params = {name: param for param, name in names.items() if param in grads}
    tainted = is_nonfinite(global_norm(list(grads.values()))) if check_finite else None
    weights = {name: param.detach() for name, param in params.items()}
    stamp = internals.edit_stamp(weights.values())

    def grad_at(other: Named) -> Named:
        nonlocal tainted, stamp
        _check_unedited(weights, stamp)
        _check_like("What grad_rule passed to grad_at", other, params)
        found = replay({param: _safe_weights(param, other[name], tainted) for name, param in params.items()}).grads
        stamp = internals.edit_stamp(weights.values())  # a replay writes to sharded ones
        result = {name: found[param] if param in found else torch.zeros_like(param) for name, param in params.items()}
        if tainted is not None:
            tainted = tainted | is_nonfinite(global_norm(list(result.values())))
        return result

    given = {name: grads.pop(param) for name, param in params.items()}
    if type(rule) is Sam:  # called directly, it must leave its caller's dict alone
        nearby = rule.worst_nearby(weights, given)
        given.clear()
        result = grad_at(nearby)
    else:
        result = rule(dict(weights), given, grad_at)
    _check_unedited(weights, stamp)
    _check_like("What grad_rule returned", result, params)
    # Copies, since clipping works in place and a rule may return anything, the weights included.
    grads.update({param: _copy_like(param, result[name]) for name, param in params.items()})
    return tainted


def _check_unedited(weights: Named, stamp: list[tuple[int, int]]) -> None:
    for name, now, before in zip(weights, internals.edit_stamp(weights.values()), stamp):
        if now != before:
            raise StepError(
                f"grad_rule edited params[{name!r}] in place, which has changed the model's own weight. Pass new "
                "tensors to grad_at, as in `param + change`."
            )


def _safe_weights(param: Tensor, other: Tensor, tainted: Tensor | None) -> Tensor:
    """After an overflow `other` is NaN, on which a loss may raise. The window is lost anyway, so use the real ones."""
    if tainted is not None:
        if not internals.is_free_to_read(tainted):
            other = torch.where(tainted, param.detach(), other)
        elif tainted:
            other = param
    fits = (other.dtype, other.device, other.stride()) == (param.dtype, param.device, param.stride())
    return other.detach() if fits else _copy_like(param, other)


def _copy_like(param: Tensor, values: Tensor) -> Tensor:
    return values.detach().clone() if values.is_sparse else torch.empty_like(param).copy_(values.detach())


def _check_like(what: str, given: Any, params: Named) -> None:
    fix = "It must be a dict with the keys and shapes of `params`."
    if not isinstance(given, Mapping):
        raise StepError(f"{what} is a {type(given).__name__}. {fix}")
    for name in given:
        if name not in params:
            raise StepError(f"{what} has the unknown key {name!r}. {fix}")
    for name, param in params.items():
        if name not in given:
            raise StepError(f"{what} lacks the key {name!r}. {fix}")
        value = given[name]
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise StepError(f"{what} has {found} under the key {name!r}, not shape {tuple(param.shape)}. {fix}")
