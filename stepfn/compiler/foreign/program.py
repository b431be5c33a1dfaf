"""An update that runs as pieces, and the optimizers' contents as it takes them."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.optim import Optimizer

from ...body.close import Outcome, apply_update
from ...body.health import Health
from ...body.norms import Policy, Verdict, judge
from ...core.errors import first_line
from ...core.gradients import Gradients
from ...parts.backend import Compiled, GraphCompiler
from ...parts.optimizers import Owned
from ...parts.plan import UPDATE
from ...parts.report import Report
from ..bodies import FlatMean
from ..patches import sparing_streams
from ..programs import Program, Unsettled
from ..saved import saved_or_built
from .contents import Contents, Reading, map_numbers
from .fingerprints import fingerprints
from .quick import picker
from .runner import Kernels, in_order
from .tracing import RESULT, MoreVary, Register, Traced, as_vector, trace_steps

MOST_SAVED = 8
MOST_TRACES = 24
# Of those, for branches on tensors that went another way. Many such branches have too many ways to be worth trying.
MOST_TURNS, MOST_BRANCHES_TRACED = 12, 48
ONE = torch.ones((), dtype=torch.float64, device="cpu")


class Skipped(BaseException):
    """The branches of an update that is skipped say nothing, so it is not traced. This is no failure."""


@dataclasses.dataclass
class Found:
    """What has been worked out for one update while a program is looked for."""

    verdict: Verdict | None = None
    registers: dict[int, Any] = dataclasses.field(default_factory=dict)  # by a trace's `id`
    taken: Sequence[bool] = ()  # the first branches on tensors, up to one that a trace had wrong


class State(NamedTuple):
    contents: Contents
    reading: Reading
    health: Health
    window: FlatMean
    tainted: Tensor | None
    found: Found

    def verdict(self, policy: Policy) -> Verdict:
        if self.found.verdict is None:
            mean = self.window.mean(list(self.contents.params))
            self.found.verdict = judge(list(mean.grads.values()), policy, mean.items, self.tainted)
        return self.found.verdict

    def registers(self, traced: Traced) -> Any:
        if id(traced) not in self.found.registers:
            self.found.registers[id(traced)] = traced.registers(self.reading.numbers)
        return self.found.registers[id(traced)]

    def arguments(self, traced: Traced, verdict: Verdict) -> list[Tensor]:
        vector = as_vector(picker(traced.vector)(self.registers(traced)), traced.room)
        grads = [grad for grad in self.window.grads if grad is not None]
        return [*self.contents.params, *grads, *self.reading.tensors, vector, _factor(verdict), self.window.loss]


class ForeignUpdates:
    def __init__(self, optimizers: Sequence[Optimizer], policy: Policy, report: Report) -> None:
        self._optimizers, self._policy, self._report = optimizers, policy, report
        self._varying = {"lr", "step"}
        self._contents: Contents | None = None
        self._kernels = Kernels()
        self._has_compiled = False
        self._traces = self._turns = self._branches = 0

    def read(self, owned: Owned) -> tuple[Contents, Reading]:
        contents = self._contents
        reading = contents.read() if contents is not None and contents.params is owned.params else None
        if contents is None or reading is None:
            self._varying |= contents.changed_names() if contents else set()
            contents = self._contents = Contents(self._optimizers, owned.params, self._varying)
            reading = contents.read()
        assert reading is not None
        return contents, reading

    def compile(self, compiler: GraphCompiler, state: State) -> Program:
        """Raises `MoreVary` if the optimizers must be read again first, or `Skipped`."""
        if self._traces >= MOST_TRACES:
            raise Unsettled
        self._turns += bool(state.found.taken)
        if self._turns > MOST_TURNS or (self._turns - 2) * self._branches > MOST_BRANCHES_TRACED:
            raise NotImplementedError("the optimizer's branches on tensors' values keep going other ways")
        with sparing_streams(), torch.inference_mode(False), self._report.busy():
            traced = self._saved_or_traced(state)
            self._traces += 1
            if isinstance(traced, MoreVary):
                self._varying |= traced.args[0]
                self._contents = None
                raise traced
            self._branches = len(traced.taken)
            if traced.update is None:
                return Program(sizes_fit=_fitting(self._policy, traced))
            with self._report.compiling(UPDATE, "the optimizer took another branch" if self._has_compiled else None):
                look = traced.lookahead and self._kernels.runner(compiler, traced.lookahead)
                graph = self._kernels.runner(compiler, traced.update.pieces)
        self._has_compiled = True
        update = _bind(self._policy, traced, graph)
        return Program(lambda _, call: update(call().state), functools.partial(_fits, self._policy, traced, look))

    def _saved_or_traced(self, state: State) -> Traced | MoreVary:
        """An earlier process's trace will do if its branches go the same way."""
        contents, trace = state.contents, functools.cache(functools.partial(self._trace, state))
        tensors = [*contents.params, *state.reading.tensors, *state.window.tensors()]

        def saved(name: Any, build: Callable[[], Any]) -> Any:
            ingredients = name, state.window.key(), state.reading.sharing
            return saved_or_built(None, ingredients, tensors, lambda: (build(), []))[0]

        if (names := fingerprints(contents)) is None:
            return trace()
        if isinstance(more := saved(names.loose, lambda: trace() if type(trace()) is MoreVary else None), MoreVary):
            return more
        for variant in range(MOST_SAVED):
            traced: Traced | MoreVary = saved((names.exact, variant), trace)
            if isinstance(traced, MoreVary) or (trace.cache_info().currsize and traced is trace()):
                return traced
            if _fitting(self._policy, traced)([state._replace(found=Found(state.found.verdict))]):
                if traced.taken:
                    self._real_factor(state)  # as tracing would
                return traced
        return trace()

    def _real_factor(self, state: State) -> Tensor:
        if state.verdict(self._policy).skipped:
            raise Skipped
        return _factor(state.verdict(self._policy))

    def _trace(self, state: State) -> Traced | MoreVary:
        try:
            return trace_steps(state.contents, state.reading, state.window, functools.partial(self._real_factor, state))
        except MoreVary as more:
            return more.with_traceback(None)
        except NotImplementedError:
            raise
        except Exception as error:
            raise NotImplementedError(f"its `step` cannot be traced ({first_line(error)})") from error


def _factor(verdict: Verdict) -> Tensor:
    return ONE if verdict.factor is None else verdict.factor.double()


def _fitting(policy: Policy, traced: Traced) -> Callable[[Sequence[State]], bool]:
    """`_fits` on torch's own kernels."""
    return functools.partial(_fits, policy, traced, traced.lookahead and in_order(traced.lookahead, {}))


def _fits(policy: Policy, traced: Traced, lookahead: Any, states: Sequence[State]) -> bool:
    """Whether every branch goes as it did in the trace."""
    (state,) = states
    if state.registers(traced) is None or any(map(operator.ne, state.found.taken, traced.taken)):
        return False
    if lookahead is None or state.verdict(policy).skipped:
        return True
    with torch.no_grad():
        taken = list(map(bool, lookahead(state.arguments(traced, state.verdict(policy)))))
    if taken != traced.taken:
        state.found.taken = taken[: list(map(operator.ne, taken, traced.taken)).index(True) + 1]
    return taken == traced.taken


def _bind(policy: Policy, traced: Traced, graph: Compiled) -> Callable[[Any], Outcome]:
    assert traced.update is not None
    _, assemble, changed, writes = traced.update
    pick_changed = picker(changed)

    def update(state: State) -> Outcome:
        def optimize(grads: Gradients, verdict: Verdict) -> None:
            if verdict.skipped:
                return
            given = state.arguments(traced, verdict)
            results = iter(assemble(list(graph(given)), given))
            _increment_version(pick_changed(given))
            now = functools.partial(_now, state.registers(traced))
            for place, value in writes.items():
                slot = state.contents.slots[place]
                slot.holder[slot.key] = next(results) if value is RESULT else map_numbers(now, value)

        mean, judged = state.window.mean(list(state.contents.params)), state.found.verdict
        with torch.no_grad():
            return apply_update(state.health, policy, optimize, mean, state.tainted, judged.norm if judged else None)

    return update


def _now(registers: list[Any], number: Any) -> Any:
    return registers[number] if isinstance(number, Register) else number
