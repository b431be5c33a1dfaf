"""The functions that are traced: a captured loss, joined to the same window and update code that runs eagerly.

Gradients cross the boundary as lists in the order of the optimizers' parameters, with `None` where there is none.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, fx

from stepfn.body.close import Outcome, Policy, apply_update, grad_scale, unscale_
from stepfn.body.health import Health
from stepfn.body.mean import Mean, merge
from stepfn.body.rules import apply_rule
from stepfn.core.counts import Count
from stepfn.core.gradients import Gradients

from .dynamo.rules import CapturedRule
from .trace.draws import SharedDraws
from .trace.optimizers import Layout, traced_step
from .trace.stand_ins import SPARSE
from .trace.tracing import NotYet

# For each input of the loss graph, its index among the optimizers' parameters, if it is one of them.
Slots = Sequence[Optional[int]]


class FlatMean(NamedTuple):
    loss: Tensor
    grads: list[Tensor | None]
    items: Tensor | None  # `None` stands for a count that is above 0 and is not needed as a weight

    def key(self) -> tuple[bool, ...]:
        return (self.items is None, *[grad is None for grad in self.grads])

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.loss, self.items, *self.grads) if tensor is not None]


def forward_only(module: fx.GraphModule, inputs: list[Any]) -> tuple[list[Any], None]:
    return _handed_out(module(*inputs), inputs), None


def forward_backward(
    module: fx.GraphModule, slots: Slots, policy: Policy, inputs: list[Any], params: list[Tensor], health: Health
) -> tuple[list[Any], list[Tensor | None]]:
    outputs, grads = _differentiate(module, slots, inputs, params, grad_scale(health, policy))
    return outputs, [grads.get(param) for param in params]


def whole_step(
    module: fx.GraphModule,
    slots: Slots,
    policy: Policy,
    layout: Layout,
    inputs: list[Any],
    params: list[Tensor],
    health: Health,
    states: list[dict[str, Any]],
    scheduled: Tensor,
    earlier: FlatMean | None,
    items: Tensor | None,
) -> tuple[list[Any], Outcome]:
    scale = grad_scale(health, policy)
    outputs, grads = _differentiate(module, slots, inputs, params, scale)
    mean = merge(None if earlier is None else _mean(earlier, params), Mean(outputs[0], grads, _count(items)))
    unscale_(mean.grads, scale)
    return outputs, apply_update(mean, health, policy, partial(traced_step, layout, params, states, scheduled))


def whole_step_with_rule(
    module: fx.GraphModule,
    slots: Slots,
    policy: Policy,
    layout: Layout,
    rule: CapturedRule,
    inputs: list[Any],
    params: list[Tensor],
    health: Health,
    states: list[dict[str, Any]],
    scheduled: Tensor,
    earlier: None,
    items: Tensor | None,
) -> tuple[list[Any], Outcome]:
    """A window of one micro-batch. `inputs` are the loss graph's, then the rule's."""
    inputs, extras = inputs[: len(slots)], inputs[len(slots) :]
    scale, draws = grad_scale(health, policy), SharedDraws()
    untouched = _copies(inputs)  # buffers as the first pass finds them

    def gradient(inputs: list[Any], weights: list[Tensor], draws: SharedDraws) -> tuple[list[Any], Mean]:
        with draws:
            outputs, grads = _differentiate(module, slots, inputs, weights, scale)
        grads = {param: grads[weight] for param, weight in zip(params, weights) if weight in grads}
        mean = merge(None, Mean(outputs[0], grads, _count(items)))
        unscale_(mean.grads, scale)
        return outputs, mean

    def replay(others: Gradients) -> Gradients:
        weights = [others[param].requires_grad_() if param in others else param for param in params]
        with torch.enable_grad():
            return gradient(_copies(untouched), weights, draws.rewind())[1].grads

    outputs, mean = gradient(inputs, params, draws)
    names = {param: name for param, name in zip(params, rule.names) if name is not None}
    grads, tainted = apply_rule(rule.bound(extras), names, mean.grads, replay, policy.skip_nonfinite)
    optimize = partial(traced_step, layout, params, states, scheduled)
    return outputs, apply_update(mean._replace(grads=grads), health, policy, optimize, tainted)


def update_only(
    policy: Policy,
    layout: Layout,
    inputs: list[Any],
    params: list[Tensor],
    health: Health,
    states: list[dict[str, Any]],
    scheduled: Tensor,
    window: FlatMean,
    tainted: Tensor | None,
    norm: Tensor | None,
) -> Outcome:
    mean = _mean(window, params)
    # Copies cost nothing here, and spare the graph from writing the clipped gradients back.
    mean = mean._replace(grads={param: grad.clone() for param, grad in mean.grads.items()})
    return apply_update(mean, health, policy, partial(traced_step, layout, params, states, scheduled), tainted, norm)


def _differentiate(
    module: fx.GraphModule, slots: Slots, inputs: list[Any], params: list[Tensor], scale: Tensor | None
) -> tuple[list[Any], Gradients]:
    inputs = [value if slot is None else params[slot] for value, slot in zip(inputs, slots)]
    outputs = module(*inputs)
    loss = outputs[0]
    trained = [params[slot] for slot in sorted({slot for slot in slots if slot is not None})]
    trained = [param for param in trained if param.requires_grad]
    if not (trained and loss.requires_grad):
        raise NotYet("the loss has no gradient")
    handed_out = _handed_out(outputs, inputs)
    found = torch.autograd.grad(loss if scale is None else loss * scale, trained, allow_unused=True)
    if any(grad is not None and grad.is_sparse for grad in found):
        raise NotImplementedError(SPARSE)
    # Like `.grad`, each gets memory of its own, laid out as its parameter is.
    grads = {
        param: torch.empty_like(param).copy_(grad.detach()) for param, grad in zip(trained, found) if grad is not None
    }
    if not grads:
        raise NotYet("the loss has no gradient")
    return handed_out, grads


def _copies(inputs: list[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, Tensor) and not value.requires_grad else value for value in inputs]


def _handed_out(outputs: Sequence[Any], inputs: list[Any]) -> list[Any]:
    """Copies, so that no output is a view of a weight. The compiler drops the ones that are not needed."""
    given = set(map(id, inputs))
    copies = {id(value): value.detach().clone() for value in outputs if isinstance(value, Tensor)}
    return [value if id(value) in given else copies.get(id(value), value) for value in outputs]


def _mean(flat: FlatMean, params: list[Tensor]) -> Mean:
    grads = {param: grad for param, grad in zip(params, flat.grads) if grad is not None}
    return Mean(flat.loss, grads, _count(flat.items))


def _count(items: Tensor | None) -> Count:
    return 1 if items is None else items
