"""A gradient rule inside the whole-step graph.

Dynamo captures the rule on its own, with `grad_at` as a single node, so the Python state that it reads is guarded like
the loss's. When the step is traced, that node becomes another pass through the captured loss.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...body.norms import global_norm
from ...body.rules import GradAt, GradRule, Named
from ...parts.optimizers import Owned
from ...parts.plan import RULE, Planner
from .frontend import CapturedGraph, CaptureError, Frontend, mark

MOST_CAPTURES = 8


class CapturedRule(NamedTuple):
    graph: CapturedGraph
    names: tuple[str | None, ...]  # of the optimizers' parameters; `None` for a frozen one
    roles: tuple[tuple[int, str] | None, ...]  # for each input: (0, name) is a weight, (1, name) a gradient
    extras: list[Any]  # the inputs that have no role, such as a changing radius, and `None` for the others

    def bound(self, extras: Sequence[Any]) -> GradRule:
        """The rule as a function again, for tracing."""
        names = [name for name in self.names if name is not None]

        def rule(params: Named, grads: Named, grad_at: GradAt) -> Named:
            if list(params) != names:
                raise NotImplementedError("some trainable parameters get no gradient, so a rule runs between graphs")
            inputs = [(params, grads)[role[0]][role[1]] if role else extra for role, extra in zip(self.roles, extras)]
            passes = _Passes(self.graph.module, lambda *weights: list(grad_at(dict(zip(names, weights))).values()))
            return dict(zip(names, passes.run(*inputs)))

        return rule


class RuleGraphs:
    def __init__(self, rule: GradRule, planner: Planner) -> None:
        self._rule = rule
        self._planner = planner
        self._frontend = Frontend(_entry)
        self._captures = 0
        self._key: Any = None
        self._names: tuple[str | None, ...] = ()
        self._examples: tuple[Named, Named] = ({}, {})
        self._roles: dict[int, tuple[int, str]] = {}

    def current(self, owned: Owned) -> CapturedRule | None:
        """The rule's graph under today's Python state, without running it."""
        self._refresh_examples(owned)
        found: list[CapturedRule] = []

        def execute(graph: CapturedGraph, inputs: Sequence[Any]) -> Sequence[Any]:
            roles = tuple(map(self._roles.get, map(id, inputs)))
            extras = [None if role else value for role, value in zip(roles, inputs)]
            found.append(CapturedRule(graph, self._names, roles, extras))
            return [None] * graph.outputs

        arguments = (self._rule, *self._examples)
        if not (self._captures and self._frontend.run_cached(arguments, execute)):
            self._capture(arguments, execute)
        return found[0] if found else None

    def _capture(self, arguments: tuple[Any, ...], execute: Any) -> None:
        if self._captures >= MOST_CAPTURES:
            return
        self._captures += 1
        try:
            self._frontend.capture_and_run(arguments, execute, objection=_objection)
        except CaptureError as error:
            self._captures = MOST_CAPTURES
            self._planner.decline(RULE, str(error))

    def _refresh_examples(self, owned: Owned) -> None:
        key = (owned, [param.requires_grad for param in owned.params])
        if key != self._key:
            self._key = key
            self._names = tuple(owned.names[param] if param.requires_grad else None for param in owned.params)
            trained = [(name, param) for name, param in zip(self._names, owned.params) if name is not None]
            self._examples = ({name: p.detach() for name, p in trained}, {name: p.detach() for name, p in trained})
            self._roles = {id(t): (kind, name) for kind in (0, 1) for name, t in self._examples[kind].items()}


def _objection(graph: CapturedGraph) -> str | None:
    if not graph.pure:
        return "the rule changes Python state"
    if graph.validates:
        return "the rule validates a distribution"
    return "the rule reads a changing integer" if any(isinstance(x, torch.SymInt) for x in graph.examples) else None


def _another_pass(*weights: Tensor) -> list[Tensor]:
    return [torch.empty_like(weight) for weight in weights]


torch.compiler.allow_in_graph([_another_pass, global_norm])


def _entry(rule: GradRule, params: Named, grads: Named) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no cached graph fits

    def in_order(tensors: Named) -> list[Tensor]:
        if len(tensors) != len(params):
            raise ValueError("the eager path names the key")
        return [tensors[name] for name in params]

    result = rule(dict(params), dict(grads), lambda other: dict(zip(params, _another_pass(*in_order(other)))))
    return (mark(*in_order(result)),)


class _Passes(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, another_pass: Callable[..., list[Tensor]]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._another_pass = another_pass

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(self._another_pass if target is _another_pass else target, args, kwargs)
