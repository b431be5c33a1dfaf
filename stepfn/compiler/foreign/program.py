"""An update that runs as pieces, and the optimizers' contents as it takes them."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.optim import Optimizer

from ...body.close import Outcome, apply_update
from ...body.health import Health
from ...body.norms import Policy, Verdict
from ...core.errors import first_line
from ...core.gradients import Gradients
from ...parts.backend import Compiled, GraphCompiler
from ...parts.optimizers import Owned
from ...parts.plan import UPDATE
from ...parts.report import Report
from ..bodies import FlatMean
from ..patches import sparing_streams
from ..programs import Program, Unsettled
from .contents import Contents, Reading, map_numbers
from .numbers import is_number
from .pieces import FREE, SHARED, Owner
from .quick import picker
from .runner import Kernels
from .tracing import RESULT, MoreVary, Traced, trace_steps

MOST_TRACES = 16


class State(NamedTuple):
    contents: Contents
    reading: Reading
    health: Health
    window: FlatMean
    tainted: Tensor | None


class ForeignUpdates:
    def __init__(self, optimizers: Sequence[Optimizer], policy: Policy, report: Report) -> None:
        self._optimizers, self._policy, self._report = optimizers, policy, report
        self._varying = {"lr"}
        self._contents: Contents | None = None
        self._kernels = Kernels()
        self._has_compiled = False
        self._traces = 0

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
        """Raises `MoreVary` if the optimizers must be read again first."""
        if self._traces >= MOST_TRACES:
            raise Unsettled
        self._traces += 1
        with sparing_streams(), torch.inference_mode(False), self._report.busy():
            try:
                traced = trace_steps(state.contents, state.reading, state.window.grads, state.window.loss)
            except MoreVary as more:
                self._varying |= more.args[0]
                self._contents = None
                raise
            except NotImplementedError:
                raise
            except Exception as error:
                raise NotImplementedError(f"its `step` cannot be traced ({first_line(error)})") from error

            # The same numbers come twice, to see whether the program fits and to run it.
            latest: list[Any] = [None, None]

            def registers(numbers: Sequence[Any]) -> Any:
                if latest[0] is not numbers:
                    latest[:] = numbers, traced.registers(numbers)
                return latest[1]

            def fits(numbers: Sequence[Any]) -> bool:
                return registers(numbers) is not None

            if traced.graph is None:
                return Program(sizes_fit=fits)
            with self._report.compiling(UPDATE, "the optimizer took another branch" if self._has_compiled else None):
                graph = self._kernels.runner(compiler, traced.graph.module.graph, _owners(state))
        self._has_compiled = True
        update = _bind(self._policy, traced, graph, registers)
        return Program(lambda _, call: update(*call().state), fits)


def _owners(state: State) -> list[Owner]:
    contents, grads = state.contents, state.window.grads
    held = [contents.slots[place].owner for place in contents.tensors]
    with_gradients = [place for place, grad in enumerate(grads) if grad is not None]
    return [*range(len(grads)), *with_gradients, *(SHARED if at is None else at for at in held), FREE, FREE, FREE]


def _bind(policy: Policy, traced: Traced, graph: Compiled, registers_for: Callable[..., Any]) -> Callable[..., Outcome]:
    assert traced.graph is not None
    assemble, pick_changed = traced.graph.assemble, picker(traced.graph.effects.changed)
    pick_numbers, padding = picker(traced.vector), [0.0] * (traced.room - len(traced.vector))
    one = torch.ones((), dtype=torch.float64, device="cpu")

    def update(contents: Contents, reading: Reading, health: Health, window: FlatMean, tainted: Any) -> Outcome:
        def optimize(grads: Gradients, verdict: Verdict) -> None:
            if verdict.skipped:
                return
            registers = registers_for(reading.numbers)
            vector = torch.frombuffer(array.array("d", [*pick_numbers(registers), *padding]), dtype=torch.float64)
            factor = one if verdict.factor is None else verdict.factor.double()
            given = [*contents.params, *grads.values(), *reading.tensors, vector, factor, window.loss]
            results = iter(assemble(list(graph(given)), given))
            _increment_version(pick_changed(given))
            now = functools.partial(_now, registers)
            for place, value in traced.writes.items():
                slot = contents.slots[place]
                slot.holder[slot.key] = next(results) if value is RESULT else map_numbers(now, value)

        with torch.no_grad():
            return apply_update(health, policy, optimize, window.mean(list(contents.params)), tainted)

    return update


def _now(registers: list[Any], number: Any) -> Any:
    return registers[number.place] if is_number(number) else number
