"""Running a call's loss as the plan says. Whatever declines has changed nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..body.close import Outcome
from ..body.health import Health
from ..core import internals
from ..core.batches import Batch
from ..core.counts import is_zero_on_host
from ..core.trees import detached, detached_tensor
from ..parts.backend import Backend, Compilers
from ..parts.losses import Forward
from ..parts.optimizers import Owned
from ..parts.plan import FORWARD, GRADIENT, WHOLE_STEP, Planner
from ..parts.recipe import Closing, Pass
from . import bodies
from .bodies import FlatMean
from .dynamo.frontend import CapturedGraph
from .dynamo.graphs import LossGraphs, Traced
from .dynamo.rules import CapturedRule, RuleGraphs
from .programs import Programs
from .trace.tracing import Call
from .updates import Updates

# The loss graph's outputs, and what else a program made.
Ran = tuple[list[Any], Any]


class Captured:
    def __init__(
        self, forward: Forward, backend: Backend, compilers: Compilers, planner: Planner, updates: Updates | None
    ) -> None:
        self._backend = backend
        self._graphs = LossGraphs(forward, planner)
        self._compilers = compilers
        self._planner = planner
        self._updates = updates
        self._programs: dict[tuple[CapturedGraph, ...], Programs] = {}
        rule = None if updates is None else updates.recipe.grad_rule
        self._rules = None if rule is None else RuleGraphs(rule, planner)

    def ran_eagerly(self) -> bool:
        """Note that a call which was left to the eager path has worked. Returns whether that is now the rule."""
        self._graphs.confirm_failure()
        return self._graphs.gave_up

    def evaluate(self, batch: Batch) -> tuple[Tensor, Any] | None:
        result = self._run_loss(batch, self._evaluate_graph)
        return None if result is None else (detached_tensor(result[0]), result[1])

    def train(self, batch: Batch, owned: Owned, health: Health, closing: Closing | None) -> Pass | None:
        rule = None
        if self._rules is not None:  # it is captured first, since a capture cannot begin inside another's graph
            rule = self._rules.current(owned) if closing is not None and self._planner.plan.joined else None
            closing = closing if rule else None
        result = self._run_loss(batch, partial(self._train_graph, owned, health, closing, rule))
        if result is None:
            return None
        loss, aux, made = result
        if isinstance(made, Outcome):
            return Pass(loss, aux, {}, made)
        return Pass(loss, aux, {param: grad for param, grad in zip(owned.params, made or ()) if grad is not None})

    def _run_loss(
        self, batch: Batch, run_graph: Callable[[CapturedGraph, Sequence[Any]], Ran | None]
    ) -> tuple[Tensor, Any, Any] | None:
        """The loss, the aux, and what else `run_graph` made. If it declines, the captured graph runs as it is."""
        ran: Ran = ([], None)
        given: Sequence[Any] = ()

        def execute(graph: CapturedGraph, inputs: Sequence[Any]) -> Sequence[Any]:
            nonlocal ran, given
            result = run_graph(graph, inputs)
            if result is None:
                with self._backend.eager_context():
                    return graph.module.forward(*inputs)  # type: ignore[no-any-return]
            ran, given = result, inputs
            return ran[0]

        traced = self._graphs.run(batch, execute)
        if traced is None:
            return None
        return traced.loss, None if traced.aux is None else _aux(traced, ran[0], given), ran[1]

    def _evaluate_graph(self, graph: CapturedGraph, inputs: Sequence[Any]) -> Ran | None:
        programs = self._programs_of(graph)
        call = partial(Call, partial(bodies.forward_only, graph.module), ())
        ran: Ran | None = programs.run(FORWARD, FORWARD, inputs, [], call)
        self._planner.learn(interpreted=FORWARD in programs.failed)
        return ran

    def _train_graph(
        self,
        owned: Owned,
        health: Health,
        closing: Closing | None,
        rule: CapturedRule | None,
        graph: CapturedGraph,
        inputs: Sequence[Any],
    ) -> Ran | None:
        planner, updates, first = self._planner, self._updates, not self._programs
        assert updates is not None
        programs, reason, policy = self._programs_of(graph), _needs_autograd(inputs), updates.recipe.policy
        if reason is not None:
            planner.decline(GRADIENT, reason)
        planner.learn(elements=graph.elements, pure=graph.pure, interpreted=bool(reason) or GRADIENT in programs.failed)
        if planner.plan.loss != "graph":
            return None
        if first and planner.plan.update == "tensorwise":
            updates.start_tensorwise(owned, health)
        slots = tuple(map(owned.position.get, map(id, inputs)))
        others = [value if slot is None else None for value, slot in zip(inputs, slots)]
        state = [*owned.params, *health.tensors()]
        ran: Ran | None = None
        if closing is not None and planner.plan.joined:
            optimizers, (earlier, items) = updates.describe(), _window(updates, closing, owned)
            window = [*(earlier.tensors() if earlier else ()), *(() if items is None else (items,))]
            ran = (self._programs_of(graph, rule.graph) if rule else programs).run(
                WHOLE_STEP,
                (slots, optimizers.key, earlier and earlier.key(), len(window), rule and (rule.names, rule.roles)),
                others + rule.extras if rule else others,
                [*state, *optimizers.tensors, *window],
                lambda: Call(
                    partial(bodies.whole_step, graph, slots, policy, optimizers.layout, rule),
                    (owned.params, health, optimizers.states, optimizers.scheduled, earlier, items),
                ),
            )
        return ran or programs.run(
            GRADIENT,
            (slots, len(state)),
            others,
            state,
            lambda: Call(partial(bodies.forward_backward, graph.module, slots, policy), (owned.params, health)),
        )

    def _programs_of(self, *graphs: CapturedGraph) -> Programs:
        programs = self._programs.get(graphs)
        if programs is None:
            examples = [example for graph in graphs for example in graph.examples]
            cause = graphs[-1].cause or graphs[0].cause
            programs = self._programs[graphs] = Programs(self._compilers, self._planner, examples, cause)
        return programs


def _window(updates: Updates, closing: Closing, owned: Owned) -> tuple[FlatMean | None, Tensor | None]:
    earlier, items = closing
    if earlier is None or is_zero_on_host(earlier.items):
        return None, items if isinstance(items, Tensor) else None
    return updates.flat(earlier, owned, weighted=True), updates.as_tensor(items)


def _needs_autograd(inputs: Sequence[Any]) -> str | None:
    for value in inputs:
        if getattr(value, "requires_grad", False):
            if not value.is_leaf:
                return "a tensor that the loss reads was computed, with a gradient, outside the step"
            if internals.has_gradient_hooks(value):
                return "a parameter has a gradient hook"
    return None


def _aux(traced: Traced, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    given = set(map(id, inputs))
    safe = {id(output): output for output in outputs if id(output) not in given}
    safe.update({id(weight): copy.detach() for weight, copy in traced.weights_in_aux})
    return detached(traced.aux, safe)
