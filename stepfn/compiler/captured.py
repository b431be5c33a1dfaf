"""The compiled ways to run a call, tried from the fastest down. Whichever declines has changed nothing."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from stepfn.body.close import Outcome
from stepfn.body.health import Health
from stepfn.body.mean import Mean
from stepfn.body.norms import norm_of
from stepfn.core import internals
from stepfn.core.batches import Batch
from stepfn.core.counts import Count, is_zero_on_host
from stepfn.core.devices import widest_float
from stepfn.core.errors import cannot_compile
from stepfn.core.shards import local_part
from stepfn.core.trees import detached, detached_tensor, map_leaves
from stepfn.parts.backend import Backend, GraphCompiler
from stepfn.parts.losses import Forward
from stepfn.parts.optimizers import Owned
from stepfn.parts.recipe import Closing, Pass, Recipe
from stepfn.parts.replicas import Replicas
from stepfn.parts.report import Report

from . import bodies
from .bodies import FlatMean
from .cpu import tensorwise as tensorwise
from .dynamo.frontend import CapturedGraph
from .dynamo.graphs import LossGraphs, Traced
from .dynamo.rules import PART as RULE
from .dynamo.rules import CapturedRule, RuleGraphs
from .programs import Programs
from .trace.optimizers import Described, Describer, obstacle
from .trace.tracing import Call

WHOLE_STEP = "the whole step (forward, backward and update)"
GRADIENT = "forward and backward"
UPDATE = "the update"
FORWARD = "the forward pass"
LARGE = "The update is apart from backward, since that compiles sooner for a model of this size."

# The loss graph's outputs, and what else a program made.
Ran = tuple[list[Any], Any]


class Captured:
    def __init__(
        self,
        forward: Forward,
        backend: Backend,
        compiler: GraphCompiler,
        report: Report,
        required: bool,
        replicas: Replicas | None = None,
    ) -> None:
        self._backend = backend
        self._graphs = LossGraphs(forward, report, required)
        self._sharded = replicas is not None and replicas.sharded
        if replicas is not None and replicas.loss_obstacle is not None:
            self._graphs.give_up(replicas.loss_obstacle)
        self._compiler = compiler
        self._report = report
        self._decline = partial(_decline, report, required)
        self._describe = Describer(compiler.device, compiler.upload)
        self._updates = Programs(compiler, report, self._decline)
        self._tensorwise = tensorwise.TensorwiseUpdate(compiler, report, self._sharded)
        self._programs: dict[tuple[CapturedGraph, ...], Programs] = {}
        self._rules: RuleGraphs | None = None
        self._heavy = False

    def ran_eagerly(self) -> bool:
        """Note that a call which was left to the eager path has worked. Returns whether that is now the rule."""
        self._graphs.confirm_failure()
        return self._graphs.gave_up

    def evaluate(self, batch: Batch) -> tuple[Tensor, Any] | None:
        result = self._run_loss(batch, self._evaluate_graph)
        return None if result is None else (detached_tensor(result[0]), result[1])

    def train(self, batch: Batch, recipe: Recipe, owned: Owned, health: Health, closing: Closing | None) -> Pass | None:
        rule = None
        if closing is not None and recipe.grad_rule is not None and not self._is_large(owned):
            self._rules = self._rules or RuleGraphs(recipe.grad_rule, self._report)
            rule = self._rules.current(owned)
            closing = closing if rule else None
        result = self._run_loss(batch, partial(self._train_graph, recipe, owned, health, closing, rule))
        if result is None:
            return None
        loss, aux, made = result
        if isinstance(made, Outcome):
            return Pass(loss, aux, {}, made)
        if closing is not None and made is not None and self._is_large(owned):
            self._report.remark(LARGE)
        return Pass(loss, aux, {param: grad for param, grad in zip(owned.params, made or ()) if grad is not None})

    def update(
        self, mean: Mean, recipe: Recipe, owned: Owned, health: Health, tainted: Tensor | None
    ) -> Outcome | None:
        optimizers = self._optimizers(recipe)
        if optimizers is None:
            return None
        if self._is_large(owned) and tensorwise.suits(optimizers.layout):
            return self._tensorwise.update(mean, owned.params, optimizers, health, recipe.policy, tainted)
        window = self._flat(mean, owned, weighted=False)
        key = (optimizers.key, window.key(), tainted is None)
        norm = norm_of(list(mean.grads.values())) if self._sharded else None
        state: Any = (owned.params, health, optimizers.states, optimizers.scheduled, window, tainted, norm)
        tensors = [*owned.params, *health.tensors(), *optimizers.tensors, *window.tensors()]
        tensors += [tensor for tensor in (tainted, norm) if tensor is not None]
        if self._sharded:  # once the norm is known, the update of each element needs no other
            tensors, state = list(map(local_part, tensors)), map_leaves(local_part, state)
        call = partial(Call, partial(bodies.update_only, recipe.policy, optimizers.layout), state)
        outcome: Outcome | None = self._updates.run(UPDATE, key, (), tensors, call)
        return outcome

    def _start_tensorwise(self, recipe: Recipe, owned: Owned) -> None:
        if not any(obstacle(optimizer, self._sharded) for optimizer in recipe.optimizers):
            optimizers = self._describe(recipe.optimizers)
            if tensorwise.suits(optimizers.layout):
                self._tensorwise.start_compiling(owned.params, optimizers)

    def _is_large(self, owned: Owned) -> bool:
        return (self._heavy or len(owned.params) > tensorwise.FEW_TENSORS) and self._compiler.device.type == "cpu"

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
        ran: Ran | None = self._programs_of(graph).run(
            FORWARD, FORWARD, inputs, [], lambda: Call(partial(bodies.forward_only, graph.module), ())
        )
        return ran

    def _train_graph(
        self,
        recipe: Recipe,
        owned: Owned,
        health: Health,
        closing: Closing | None,
        rule: CapturedRule | None,
        graph: CapturedGraph,
        inputs: Sequence[Any],
    ) -> Ran | None:
        reason = _needs_autograd(inputs)
        if reason is not None:
            self._decline(GRADIENT, reason)
            return None
        slots = tuple(map(owned.position.get, map(id, inputs)))
        others = [value if slot is None else None for value, slot in zip(inputs, slots)]
        state = [*owned.params, *health.tensors()]
        if rule is not None and not graph.pure:
            self._decline(RULE, "the loss changes Python state, so it must really be called for each pass")
            closing = None
        if recipe.grad_rule is None and graph.elements > tensorwise.FEW_ELEMENTS:  # a rule gains more from one graph
            self._heavy = True
        if self._is_large(owned):
            closing = None
            if not self._programs:
                self._start_tensorwise(recipe, owned)
        optimizers = None if closing is None else self._optimizers(recipe)
        ran: Ran | None = None
        if closing is not None and optimizers is not None:
            earlier, items = self._window(closing, owned)
            window = [*(earlier.tensors() if earlier else ()), *(() if items is None else (items,))]
            fixed = (graph.module, slots, recipe.policy, optimizers.layout)
            ran = (self._programs_of(graph, rule.graph) if rule else self._programs_of(graph)).run(
                WHOLE_STEP,
                (slots, optimizers.key, earlier and earlier.key(), len(window), rule and (rule.names, rule.roles)),
                others + rule.extras if rule else others,
                [*state, *optimizers.tensors, *window],
                lambda: Call(
                    partial(bodies.whole_step_with_rule, *fixed, rule) if rule else partial(bodies.whole_step, *fixed),
                    (owned.params, health, optimizers.states, optimizers.scheduled, earlier, items),
                ),
            )
        return ran or self._programs_of(graph).run(
            GRADIENT,
            (slots, len(state)),
            others,
            state,
            lambda: Call(partial(bodies.forward_backward, graph.module, slots, recipe.policy), (owned.params, health)),
        )

    def _optimizers(self, recipe: Recipe) -> Described | None:
        for optimizer in recipe.optimizers:
            reason = obstacle(optimizer, self._sharded)
            if reason is not None:
                self._decline(UPDATE, reason)
                return None
        return self._describe(recipe.optimizers)

    def _window(self, closing: Closing, owned: Owned) -> tuple[FlatMean | None, Tensor | None]:
        earlier, items = closing
        if earlier is None or is_zero_on_host(earlier.items):
            return None, items if isinstance(items, Tensor) else None
        return self._flat(earlier, owned, weighted=True), self._as_tensor(items)

    def _flat(self, mean: Mean, owned: Owned, weighted: bool) -> FlatMean:
        items = self._as_tensor(mean.items) if weighted or isinstance(mean.items, Tensor) else None
        return FlatMean(mean.loss, list(map(mean.grads.get, owned.params)), items)

    def _as_tensor(self, count: Count) -> Tensor:
        if isinstance(count, Tensor):
            return count
        compiler = self._compiler
        return compiler.upload(torch.scalar_tensor(count, dtype=widest_float(compiler.device), device="cpu"))

    def _programs_of(self, *graphs: CapturedGraph) -> Programs:
        programs = self._programs.get(graphs)
        if programs is None:
            examples = [example for graph in graphs for example in graph.examples]
            cause = graphs[-1].cause or graphs[0].cause
            programs = self._programs[graphs] = Programs(self._compiler, self._report, self._decline, examples, cause)
        return programs


def _decline(report: Report, required: bool, part: str, reason: str) -> None:
    if required and part in (GRADIENT, FORWARD):
        raise cannot_compile(reason)
    report.decline(part, reason)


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
