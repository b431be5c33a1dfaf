"""The functions that are traced: a captured loss, joined to the same window and update code that runs eagerly.

Gradients cross the boundary as lists in the order of the optimizers' parameters, with `None` where there is none.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, fx

from ..counts import Count
from ..gradients import Gradients
from ..skips import Health
from ..update import Outcome, Policy, apply_update, grad_scale, unscale_
from ..window import Mean, merge
from .optimizers import Layout, traced_step
from .tracing import NotYet

# For each input of the loss graph, its index among the optimizers' parameters, if it is one of them.
Slots = Sequence["int | None"]


class FlatMean(NamedTuple):
    loss: Tensor
    grads: list[Tensor | None]
    items: Tensor | None  # `None` stands for a count that is above 0 and is not needed as a weight


class OptimizerState(NamedTuple):
    states: list[dict[str, Any]]
    scheduled: Tensor


def forward_only(module: fx.GraphModule, inputs: list[Any], state: None) -> list[Any]:
    return _handed_out(module(*inputs), inputs)


def forward_backward(
    module: fx.GraphModule, slots: Slots, policy: Policy, inputs: list[Any], state: tuple[list[Tensor], Health]
) -> tuple[list[Any], list[Tensor | None]]:
    params, health = state
    outputs, _, grads = _differentiate(module, slots, inputs, params, grad_scale(health, policy))
    return outputs, [grads.get(param) for param in params]


def whole_step(
    module: fx.GraphModule,
    slots: Slots,
    policy: Policy,
    layout: Layout,
    inputs: list[Any],
    state: tuple[list[Tensor], Health, OptimizerState, FlatMean | None, Tensor | None],
) -> tuple[list[Any], Outcome]:
    params, health, optimizer, earlier, items = state
    scale = grad_scale(health, policy)
    outputs, loss, grads = _differentiate(module, slots, inputs, params, scale)
    mean = merge(earlier and _mean(earlier, params), Mean(loss.clone(), grads, _count(items)))
    unscale_(mean.grads, scale)
    return outputs, apply_update(mean, health, policy, partial(traced_step, layout, params, *optimizer))


def update_only(
    policy: Policy, layout: Layout, inputs: list[Any], state: tuple[list[Tensor], Health, OptimizerState, FlatMean]
) -> Outcome:
    params, health, optimizer, flat = state
    mean = _mean(flat, params)
    # Copies cost nothing here, and spare the graph from writing the clipped gradients back.
    mean = mean._replace(grads={param: grad.clone() for param, grad in mean.grads.items()})
    return apply_update(mean, health, policy, partial(traced_step, layout, params, *optimizer))


def _differentiate(
    module: fx.GraphModule, slots: Slots, inputs: list[Any], params: list[Tensor], scale: Tensor | None
) -> tuple[list[Any], Tensor, Gradients]:
    inputs = [value if slot is None else params[slot] for value, slot in zip(inputs, slots)]
    outputs = module(*inputs)
    loss = outputs[0]
    trained = [params[slot] for slot in sorted({*slots} - {None}) if params[slot].requires_grad]  # type: ignore[type-var, index]
    if not (trained and loss.requires_grad):
        raise NotYet("the loss has no gradient")
    handed_out = _handed_out(outputs, inputs)
    found = torch.autograd.grad(loss if scale is None else loss * scale, trained, allow_unused=True)
    if any(grad is not None and grad.is_sparse for grad in found):
        raise NotImplementedError("the model has sparse gradients")
    # Like `.grad`, each gets memory of its own, laid out as its parameter is.
    grads = {
        param: torch.empty_like(param).copy_(grad.detach()) for param, grad in zip(trained, found) if grad is not None
    }
    if not grads:
        raise NotYet("the loss has no gradient")
    return handed_out, loss.detach(), grads


def _handed_out(outputs: Sequence[Any], inputs: list[Any]) -> list[Any]:
    """Copies, so that no output is a view of a weight. The compiler drops the ones that are not needed."""
    given = set(map(id, inputs))
    return [
        value.detach().clone() if isinstance(value, Tensor) and id(value) not in given else value for value in outputs
    ]


def _mean(flat: FlatMean, params: list[Tensor]) -> Mean:
    grads = {param: grad for param, grad in zip(params, flat.grads) if grad is not None}
    return Mean(flat.loss, grads, _count(flat.items))


def _count(items: Tensor | None) -> Count:
    return 1 if items is None else items
