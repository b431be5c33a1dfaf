"""The compiled ways to run a call, tried from the fastest down. Whichever declines has changed nothing."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from .. import internals
from ..batches import Batch
from ..compilation import cannot_compile
from ..counts import Count, is_zero_on_host
from ..losses import Forward
from ..optimizers import Owned
from ..outputs import detached, detached_tensor
from ..recipe import Recipe
from ..report import Report, first_line
from ..skips import Health
from ..update import Closing, Outcome, Pass
from ..window import Mean
from . import bodies
from .bodies import FlatMean, OptimizerState
from .frontend import LossGraph, Traced
from .graphs import LossGraphs
from .optimizers import Describer, Layout, obstacle
from .programs import GraphCompiler, Programs, Request

WHOLE_STEP = "the whole step (forward, backward and update)"
GRADIENT = "forward and backward"
UPDATE = "the update"
FORWARD = "the forward pass"


class Captured:
    def __init__(self, forward: Forward, compiler: GraphCompiler, report: Report, required: bool) -> None:
        self._graphs = LossGraphs(forward, report, required)
        self._compiler = compiler
        self._report = report
        self._required = required
        self._describe = Describer(compiler.device)
        self._updates = Programs(compiler, report, (), None)

    def ran_eagerly(self) -> bool:
        """Note that a call which was left to the eager path has worked. Returns whether that is now the rule."""
        self._graphs.confirm_failure()
        return self._graphs.gave_up

    def evaluate(self, batch: Batch) -> tuple[Tensor, Any] | None:
        fresh: list[Any] = []

        def execute(graph: LossGraph, inputs: Sequence[Any]) -> Sequence[Any]:
            request = Request(FORWARD, FORWARD, lambda: partial(bodies.forward_only, graph.module), inputs, None)
            outputs: list[Any] | None = self._run_loss(graph, request)
            if outputs is None:
                return graph.module(*inputs)  # type: ignore[no-any-return]
            fresh.extend(_fresh(outputs, inputs))
            return outputs

        traced = self._graphs.run(batch, execute)
        if traced is None:
            return None
        return traced.loss if fresh else detached_tensor(traced.loss), _aux(traced, fresh)

    def train(self, batch: Batch, recipe: Recipe, owned: Owned, health: Health, closing: Closing | None) -> Pass | None:
        ran: list[Any] = []

        def execute(graph: LossGraph, inputs: Sequence[Any]) -> Sequence[Any]:
            result = self._train_graph(graph, inputs, recipe, owned, health, closing)
            if result is None:
                return graph.module(*inputs)  # type: ignore[no-any-return]
            ran.extend((*result, inputs))
            return result[0]

        traced = self._graphs.run(batch, execute)
        if traced is None:
            return None
        if not ran:
            return Pass(traced.loss, _aux(traced, ()), {})
        outputs, rest, inputs = ran
        aux = None if traced.aux is None else _aux(traced, _fresh(outputs, inputs))
        if isinstance(rest, Outcome):
            return Pass(traced.loss, aux, {}, rest)
        return Pass(traced.loss, aux, {param: grad for param, grad in zip(owned.params, rest) if grad is not None})

    def update(self, mean: Mean, recipe: Recipe, owned: Owned, health: Health) -> Outcome | None:
        described = self._optimizers(recipe)
        if described is None:
            return None
        layout, optimizer = described
        if any(grad.is_sparse for grad in mean.grads.values()):
            self._report.decline(UPDATE, "the model has sparse gradients")
            return None
        flat = self._flat(mean, owned, mean.items if isinstance(mean.items, Tensor) else None)
        state = (owned.params, health, optimizer, flat)
        request = Request(UPDATE, layout, lambda: partial(bodies.update_only, recipe.policy, layout), (), state)
        outcome: Outcome | None = self._run(self._updates, request)
        return outcome

    def _train_graph(
        self,
        graph: LossGraph,
        inputs: Sequence[Any],
        recipe: Recipe,
        owned: Owned,
        health: Health,
        closing: Closing | None,
    ) -> tuple[list[Any], Any] | None:
        reason = _needs_autograd(inputs)
        if reason is not None:
            self._decline_loss(GRADIENT, reason)
            return None
        slots = tuple(map(owned.position.get, map(id, inputs)))
        others = [value if slot is None else None for value, slot in zip(inputs, slots)]
        fixed = (graph.module, slots, recipe.policy)
        described = None if closing is None else self._optimizers(recipe)
        result: tuple[list[Any], Any] | None = None
        if closing is not None and described is not None:
            layout, optimizer = described
            state = (owned.params, health, optimizer, *self._window(closing, owned))
            request = Request(WHOLE_STEP, (slots, layout), lambda: partial(bodies.whole_step, *fixed, layout), others, state)
            result = self._run(self._programs_of(graph), request)
        if result is None:
            body = lambda: partial(bodies.forward_backward, *fixed)  # noqa: E731
            result = self._run_loss(graph, Request(GRADIENT, slots, body, others, (owned.params, health)))
        return result

    def _optimizers(self, recipe: Recipe) -> tuple[Layout, OptimizerState] | None:
        for optimizer in recipe.optimizers:
            reason = obstacle(optimizer)
            if reason is not None:
                self._report.decline(UPDATE, reason)
                return None
        layout, states, scheduled = self._describe(recipe.optimizers)
        return layout, OptimizerState(states, scheduled)

    def _window(self, closing: Closing, owned: Owned) -> tuple[FlatMean | None, Tensor | None]:
        earlier, items = closing
        if earlier is None or is_zero_on_host(earlier.items):
            return None, items if isinstance(items, Tensor) else None
        return self._flat(earlier, owned, earlier.items), self._as_tensor(items)

    def _flat(self, mean: Mean, owned: Owned, items: Count | None) -> FlatMean:
        grads = list(map(mean.grads.get, owned.params))
        return FlatMean(mean.loss, grads, None if items is None else self._as_tensor(items))

    def _as_tensor(self, count: Count) -> Tensor:
        if isinstance(count, Tensor):
            return count
        device = self._compiler.device
        return torch.scalar_tensor(count, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)

    def _programs_of(self, graph: LossGraph) -> Programs:
        if graph.programs is None:
            graph.programs = Programs(self._compiler, self._report, graph.examples, graph.cause)
        programs: Programs = graph.programs
        return programs

    def _run(self, programs: Programs, request: Request) -> Any:
        result = programs.run(request)
        if programs.failure is not None:
            reason, programs.failure = first_line(programs.failure), None
            self._report.decline(request.part, reason)
        return result

    def _run_loss(self, graph: LossGraph, request: Request) -> Any:
        programs = self._programs_of(graph)
        result = programs.run(request)
        if programs.failure is not None:
            self._decline_loss(request.part, first_line(programs.failure))
            programs.failure = None
        return result

    def _decline_loss(self, part: str, reason: str) -> None:
        if self._required:
            raise cannot_compile(reason)
        self._report.decline(part, reason)


def _needs_autograd(inputs: Sequence[Any]) -> str | None:
    for value in inputs:
        if isinstance(value, Tensor) and value.requires_grad:
            if not value.is_leaf:
                return "a tensor that the loss reads was computed, with a gradient, outside the step"
            if internals.has_gradient_hooks(value):
                return "a parameter has a gradient hook"
    return None


def _fresh(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    given = set(map(id, inputs))
    return [output for output in outputs if id(output) not in given]


def _aux(traced: Traced, fresh: Sequence[Any]) -> Any:
    known = {id(tensor): tensor for tensor in fresh}
    known.update({id(weight): copy.detach() for weight, copy in traced.weights_in_aux})
    return detached(traced.aux, known)
