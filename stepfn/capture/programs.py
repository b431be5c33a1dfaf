"""Compiled programs, found by what they were specialised on."""

from __future__ import annotations

from typing import Any, Callable, Hashable, NamedTuple, Protocol, Sequence

import optree
import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import TensorGuards

from ..report import Report, first_line
from .tracing import Body, NotYet, Rewrite, Trace, trace

MOST_PROGRAMS = 8


class GraphCompiler(Protocol):
    device: torch.device

    def rewrites(self) -> Sequence[Rewrite]:
        """Changes to single operations, for one trace."""

    def compile(self, module: fx.GraphModule, examples: list[Any]) -> Callable[[list[Any]], Sequence[Any]]:
        """A function that does what `module` does, to its inputs too."""


class Request(NamedTuple):
    """A call of `body(inputs, state)`."""

    part: str  # what it does, in the user's words
    key: Hashable  # all that `body` depends on, besides its arguments
    body: Callable[[], Body]  # called only to compile
    inputs: Sequence[Any]  # of the loss graph, which Dynamo has guarded
    state: Any  # a tree of tensors, guarded here


class Program(NamedTuple):
    state_fits: Callable[..., bool]
    sizes_fit: Callable[[Sequence[Any]], bool] | None
    run: Callable[[list[Any]], Any] | None  # `None` records a failure, so that it is not repeated


class Programs:
    """The programs of one loss graph, or of the update."""

    def __init__(self, compiler: GraphCompiler, report: Report, examples: Sequence[Any], cause: str | None) -> None:
        self._compiler = compiler
        self._report = report
        self._examples = examples
        self._cause = cause
        self._programs: dict[Hashable, list[Program]] = {}
        self._parts_compiled: list[str] = []
        self._attempts = 0
        self.failure: Exception | None = None

    def run(self, request: Request) -> Any:
        """The result of the request, or `None` if it cannot be compiled. Then nothing has run."""
        state, structure = optree.tree_flatten(request.state)
        candidates = self._programs.get((request.key, structure), ())
        for program in candidates:
            if program.state_fits(*state) and (program.sizes_fit is None or program.sizes_fit(request.inputs)):
                break
        else:
            if self._attempts >= MOST_PROGRAMS:
                reason = "its optimizer settings, its sizes or the parameters that get a gradient keep changing"
                self._report.decline(f"further variants of {request.part}", reason)
                return None
            program = self._build(request, state, structure)
            self._programs[request.key, structure] = [*candidates, program]
        return None if program.run is None else program.run([*request.inputs, *state])

    def _build(self, request: Request, state: list[Any], structure: optree.PyTreeSpec) -> Program:
        self._attempts += 1
        state_fits: Callable[..., bool] = lambda *state: True  # noqa: E731
        again = request.part in self._parts_compiled
        cause = "the optimizer, the sizes or the set of gradients changed" if again else self._cause
        try:
            state_fits = TensorGuards(*state, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            with self._report.compiling(request.part, cause):
                traced = trace(request.body(), request.inputs, self._examples, state, structure, self._compiler.rewrites())
                compiled = self._compiler.compile(traced.module, traced.arguments)
        except NotYet:
            return Program(state_fits, None, None)
        except Exception as error:
            self.failure = error.with_traceback(None)
            return Program(state_fits, None, None)
        self._parts_compiled.append(request.part)
        return Program(state_fits, traced.size_guard(), _bind(traced, compiled))


def _bind(traced: Trace, compiled: Callable[[list[Any]], Sequence[Any]]) -> Callable[[list[Any]], Any]:
    used, assemble, written = traced.used, traced.assemble, traced.written

    def run(values: list[Any]) -> Any:
        outputs = compiled([values[index] for index in used])
        if written:  # so that autograd notices, as it does after an eager update
            torch._C._increment_version([values[index] for index in written])
        return assemble(outputs, values)

    return run
