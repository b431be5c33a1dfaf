"""The functions that are traced: a captured loss, joined to the same window and update code that runs eagerly.

Gradients cross the boundary as lists in the order of the optimizers' parameters, with `None` where there is none.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import optree
import torch
from torch import Tensor, fx

from ..body.average import targets_in
from ..body.close import Outcome, apply_update, close_window, grad_scale, settled
from ..body.health import Health
from ..body.mean import Mean, merge
from ..body.memory import Memory
from ..body.norms import Policy
from ..body.rules import apply_rule
from ..core.devices import widest_float
from ..core.divisors import watching
from ..core.gradients import Gradients
from ..core.trees import NAMESPACE
from ..parts.recipe import Pass
from .handover import handing_over, own_copy
from .trace.draws import SharedDraws
from .trace.optimizers import Layout, traced_step
from .trace.stand_ins import SPARSE
from .trace.tracing import NotYet

if TYPE_CHECKING:
    from .dynamo.frontend import CapturedGraph
    from .dynamo.rules import CapturedRule

# For each input of the loss graph, its index among the optimizers' parameters, if it is one of them.
Slots = Sequence[int | None]


class FlatMean(NamedTuple):
    loss: Tensor
    grads: Sequence[Tensor | None]
    items: Tensor | None = None  # `None` stands for a count that is above 0 and is not needed as a weight

    def key(self) -> tuple[bool, ...]:
        return (self.items is None, *[grad is None for grad in self.grads])

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.loss, self.items, *self.grads) if tensor is not None]

    def mean(self, params: list[Tensor]) -> Mean:
        grads = {param: grad for param, grad in zip(params, self.grads) if grad is not None}
        return Mean(self.loss, grads, 1 if self.items is None else self.items)


class UpdateState(NamedTuple):
    params: list[Tensor]
    health: Health
    states: list[dict[str, Any]]
    scheduled: Tensor
    window: FlatMean
    tainted: Tensor | None = None
    norm: Tensor | None = None


class Made(NamedTuple):
    """What a program that runs the loss gives."""

    outputs: list[Any]  # of the loss graph
    grads: Sequence[Tensor | None] = ()  # with an outcome, for the check alone: the rule's, or else this micro-batch's
    outcome: Outcome | None = None
    tainted: Tensor | None = None
    divisors: Sequence[Any] = ()
    window: Mean | None = None  # with this micro-batch in it
    remembered: Sequence[Tensor] = ()  # for the check alone: the rule's next state

    @property
    def private(self) -> Sequence[Tensor | None]:
        return self.grads if self.outcome else ()

    def gradients(self, params: list[Tensor]) -> Gradients:
        return {param: grad for param, grad in zip(params, self.grads) if grad is not None}

    def as_pass(self, loss: Tensor, aux: Any, params: list[Tensor]) -> Pass:
        grads = {} if self.outcome else self.gradients(params)
        return Pass(loss, aux, grads, self.outcome, shared=self.window, divisors=self.divisors)


def forward_only(module: fx.GraphModule, counted: bool, inputs: list[Any]) -> Made:
    with watching(counted) as divisors_of:
        outputs = module(*inputs)
    return Made(handed_out(outputs, inputs), divisors=divisors_of(outputs[0]))


def forward_backward(
    module: fx.GraphModule,
    counted: bool,
    slots: Slots,
    policy: Policy,
    inputs: list[Any],
    params: list[Tensor],
    health: Health,
    early: Sequence[int] = (),
) -> Made:
    """`early` are the places of the parameters whose gradients are handed over as soon as they are made."""
    scale = grad_scale(health, policy)
    outputs, grads, divisors = _differentiate(module, counted, slots, inputs, params, scale, early)
    return Made(outputs, [grads.get(param) for param in params], divisors=divisors)


def whole_step(
    graph: CapturedGraph,
    counted: bool,
    slots: Slots,
    policy: Policy,
    layout: Layout,
    rule: CapturedRule | None,
    inputs: list[Any],
    params: list[Tensor],
    health: Health,
    states: list[dict[str, Any]],
    scheduled: Tensor,
    earlier: FlatMean | None,
    items: Tensor | None,
    remembered: list[Tensor],
) -> Made:
    """`inputs` are the loss graph's, then the rule's. With a rule, the window has one micro-batch."""
    inputs, extras = inputs[: len(slots)], inputs[len(slots) :]
    scale, draws, passes = grad_scale(health, policy), SharedDraws(), []
    evidence: dict[str, Any] = {}
    untouched = _copies(inputs) if rule else []  # buffers as the first pass finds them

    def one_pass(inputs: list[Any], weights: list[Tensor]) -> Mean:
        with draws if rule else contextlib.nullcontext():
            outputs, grads, divisors = _differentiate(graph.module, counted, slots, inputs, weights, scale)
        if counted and len(divisors) != 1:
            raise NotYet("the count is worked out on the host")
        evidence.update(divisors=divisors)
        passes.append(outputs)
        if not rule:
            evidence.update(grads=_cloned(grads, params))
        added = FlatMean(outputs[0], list(map(grads.get, weights)), count_of(items, divisors, outputs[0])).mean(params)
        return merge(None if earlier is None else earlier.mean(params), added)

    def replay(others: Gradients) -> Mean:
        weights = [others[param].requires_grad_() if param in others else param for param in params]
        draws.rewind()
        with torch.enable_grad():
            return settled(one_pass(_copies(untouched), weights), scale)

    def update(mean: Mean, tainted: Tensor | None) -> Outcome:
        if graph.validates:  # if not valid, the call will raise, so it must change nothing
            passes[0][-1] = valid = torch.stack([outputs[-1] for outputs in passes]).all()
            tainted = ~valid if tainted is None else tainted | ~valid
        evidence.update({"grads": _cloned(mean.grads, params)} if rule else {}, tainted=tainted)
        return apply_update(health, policy, partial(traced_step, layout, params, states, scheduled), mean, tainted)

    apply, memory = None, Memory(*optree.tree_flatten(remembered, namespace=NAMESPACE))  # type: ignore[arg-type]
    if rule is not None:
        names = {param: name for param, name in zip(params, rule.names) if name is not None}
        apply = partial(
            apply_rule, rule.bound(extras), names, replay, policy.skip_nonfinite, memory if remembered else None
        )
    outcome = close_window(one_pass(inputs, params), scale, update, rule=apply)
    memory.keep_unless(outcome.skipped)
    outcome = outcome._replace(averaged=True) if targets_in(states) else outcome
    return Made(passes[0], outcome=outcome, remembered=memory.proposed, **evidence)


def count_of(given: Tensor | None, divisors: Sequence[Any], loss: Tensor) -> Tensor | None:
    return (loss.new_zeros((), dtype=widest_float(loss.device)) + divisors[0]).abs() if divisors else given


def update_only(policy: Policy, layout: Layout, inputs: list[Any], *state: Any) -> Outcome:
    params, health, states, scheduled, window, tainted, norm = UpdateState(*state)
    mean = window.mean(params)
    # Copies cost nothing here, and spare the graph from writing the clipped gradients back.
    mean = mean._replace(grads={param: grad.clone() for param, grad in mean.grads.items()})
    return apply_update(health, policy, partial(traced_step, layout, params, states, scheduled), mean, tainted, norm)


def _differentiate(
    module: fx.GraphModule,
    counted: bool,
    slots: Slots,
    inputs: list[Any],
    params: list[Tensor],
    scale: Tensor | None,
    early: Sequence[int] = (),
) -> tuple[list[Any], Gradients, Sequence[Any]]:
    inputs = [value if slot is None else params[slot] for value, slot in zip(inputs, slots)]
    with watching(counted) as divisors_of:
        outputs = module(*inputs)
    loss = outputs[0]
    trained = [params[slot] for slot in sorted({slot for slot in slots if slot is not None})]
    trained = [param for param in trained if param.requires_grad]
    if not (trained and loss.requires_grad):
        raise NotYet("the loss has no gradient")
    results = handed_out(outputs, inputs)
    with handing_over({slot: params[slot] for slot in early}, divisors_of(loss)) as handed:
        found = torch.autograd.grad(loss if scale is None else loss * scale, trained, allow_unused=True)
    if any(grad is not None and grad.is_sparse for grad in found):
        raise NotImplementedError(SPARSE)
    reached = ((param, grad) for param, grad in zip(trained, found) if grad is not None)
    grads = {param: handed[param] if param in handed else own_copy(grad, param) for param, grad in reached}
    if not grads:
        raise NotYet("the loss has no gradient")
    return results, grads, divisors_of(loss)


def _cloned(grads: Gradients, params: list[Tensor]) -> list[Tensor | None]:
    return [grads[param].clone() if param in grads else None for param in params]


def _copies(inputs: list[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, Tensor) and not value.requires_grad else value for value in inputs]


def handed_out(outputs: Sequence[Any], inputs: list[Any]) -> list[Any]:
    """Copies, so that no output is a view of a weight. The compiler drops the ones that are not needed."""
    given = set(map(id, inputs))
    copies = {id(value): value.detach().clone() for value in outputs if isinstance(value, Tensor)}
    return [value if id(value) in given else copies.get(id(value), value) for value in outputs]
