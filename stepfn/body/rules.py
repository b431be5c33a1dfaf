"""Applying a gradient rule to a window."""

from __future__ import annotations

from typing import Callable, Mapping

import torch
from torch import Tensor

from ..core import internals
from ..core.errors import StepError
from ..core.gradients import Gradients
from .links import Named, Rule, Spare, check_like
from .mean import Mean
from .memory import Memory
from .norms import is_nonfinite, norm_of


def apply_rule(
    rule: Rule,
    names: Mapping[Tensor, str],
    replay: Callable[[Gradients], Mean],
    check_finite: bool,
    memory: Memory | None,
    grads: Gradients,
) -> Tensor | None:
    """Replace `grads` by what `rule` returns. The result is whether any pass was non-finite, which it might hide.

    `replay` gives the window's unscaled mean with some parameters at other values. `memory` is told the next state.
    """
    reached = {name: param for param, name in names.items() if param in grads}
    # A state has its entries from the start, so its rule gets zeros for a parameter that this window did not reach.
    params = reached if memory is None else {name: param for param, name in names.items() if param.requires_grad}
    tainted = is_nonfinite(norm_of(list(grads.values()))) if check_finite and not rule.only_clips else None
    in_place = rule.only_clips and all(map(internals.is_free_to_read, grads.values()))
    reached = {name: param for name, param in reached.items() if name in params}  # one may have been frozen since
    weights = {name: param.detach() for name, param in params.items()}
    stamp = internals.edit_stamp(weights.values())

    def grad_at(other: Named) -> Named:
        nonlocal tainted, stamp
        _check_unedited(weights, stamp)
        check_like("What grad_rule passed to grad_at", other, params)
        found = replay({param: _safe_weights(param, other[name], tainted) for name, param in params.items()}).grads
        stamp = internals.edit_stamp(weights.values())  # a replay writes to sharded ones
        result = _named(found, params)
        if tainted is not None:
            tainted = tainted | is_nonfinite(norm_of(list(result.values())))
        return result

    given = Spare(_named(grads, params)) if in_place else _named(grads, params)
    result, state = rule.apply(dict(weights), given, grad_at, () if memory is None else memory.copy())
    _check_unedited(weights, stamp)
    check_like("What grad_rule returned", result, params)
    if check_finite and isinstance(result, Spare) and result.overflowed is not None:
        tainted = torch.tensor(result.overflowed, device="cpu")
    if memory is not None:
        memory.propose(state)
    # Copies, since clipping works in place and a rule may return anything, the weights included.
    grads.update(
        {param: result[name] if rule.only_clips else _copy_like(param, result[name]) for name, param in reached.items()}
    )
    return tainted


def _named(grads: Gradients, params: Named) -> Named:
    """Taken out of `grads`, so that a rule can free them."""
    return {name: grads.pop(param) if param in grads else torch.zeros_like(param) for name, param in params.items()}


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
