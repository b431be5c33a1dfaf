"""Compiled programs, found by what they were specialised on."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version
from torch._C._dynamo.guards import TensorGuards

from ..core.errors import first_line
from ..core.interrupts import holding
from ..parts.backend import Compiled, Compilers, GraphCompiler, Pending
from ..parts.plan import FORWARD, GRADIENT, TUNING, UPDATE, WHOLE_STEP, Planner
from ..parts.report import Report, logger
from .patches import sparing_streams
from .saved import saved_or_built
from .trace.tracing import Call, Effects, NotYet, Wiring, memory_of, trace

MOST_PROGRAMS = 8
MOST_KEPT = 64  # a per-tensor update has a cheap variant for every set of gradients


UNSETTLED = "the optimizer's settings, the sizes or the parameters that get a gradient keep changing"
TENSORS_CHANGED = "a weight, a gradient or a state changed its size, dtype or layout, or was frozen or unfrozen"
OPTIMIZER, PARAMETERS = "the optimizer's settings or state", "the parameters that get a gradient"
# What each entry of a part's key stands for.
ASPECTS = {
    WHOLE_STEP: (PARAMETERS, OPTIMIZER, "the window's earlier micro-batches or their count", "the rule's inputs"),
    GRADIENT: (PARAMETERS, "the optimizer's parameters", "the need for a count"),
    FORWARD: (),
    UPDATE: (OPTIMIZER, f"{PARAMETERS}, or the kind of count,", "what the optimizer reads", "the update's route"),
}

# A program's arguments are the loss graph's inputs and then the state, flat, and the same again as a call.
Run = Callable[[list[Any], Callable[[], Call]], Any]


class Unsettled(Exception):
    """There have been too many variants to compile another."""


@dataclasses.dataclass(eq=False)
class Program:
    run: Run | None = None  # `None` records a failure, so that it is not repeated
    sizes_fit: Callable[[Sequence[Any]], bool] | None = None
    effects: Effects = Effects()  # noqa: RUF009
    elementwise: bool = False  # an update that can run on a `miniature` of its state as well
    state_fits: Callable[..., bool] = lambda *_: True
    due: float = 0  # the call from which on it must be checked before it is used


class Ready(NamedTuple):
    """A program, and a call that it fits."""

    program: Program
    part: str
    values: list[Any]
    call: Callable[[], Call]

    def run(self) -> Any:
        return self.program.run(self.values, self.call)  # type: ignore[misc]

    def changed(self) -> list[Tensor]:
        return [self.values[index] for index in self.program.effects.changed]

    def edited(self) -> list[Tensor]:
        return [self.values[index] for index in self.program.effects.edited]


class Programs:
    """The programs of one loss graph, or of the update."""

    def __init__(
        self, compilers: Compilers, planner: Planner, examples: Sequence[Any] = (), cause: str | None = None
    ) -> None:
        self.failed: set[str] = set()
        self._compilers = compilers
        self._planner = planner
        self._examples = examples
        self._cause = cause
        self._programs: dict[Hashable, list[Program]] = {}
        self._parts_compiled: set[str] = set()
        self._attempts = 0
        self._keys: dict[str, tuple[Any, bool]] = {}  # of each part's latest compile, and whether that was tuned
        self._change = cause

    def find(
        self, part: str, key: Hashable, inputs: Sequence[Any], state: list[Tensor], call: Callable[[], Call]
    ) -> Ready | None:
        """`call()`, compiled. `None` if it cannot be.

        Args:
            part: What it does, in the user's words.
            key: All that the call depends on, besides `inputs` and `state`.
            inputs: The loss graph's inputs, which Dynamo has guarded.
            state: All other tensors in the call, which are guarded here. Flattening a tree each time would be slower.
            call: Asked for only when it is needed.
        """
        program = self.built(key, inputs, state)
        if program is None:
            self._change = self._what_changed(part, key, state)
            with holding(part == UPDATE):  # by then the window's gradients cannot be given back
                program = self._build(part, inputs, state, call())
            if sum(map(len, self._programs.values())) < MOST_KEPT:
                self._programs.setdefault((key, self._planner.plan.tuned), []).append(program)
        return None if program.run is None else Ready(program, part, [*inputs, *state], call)

    def built(self, key: Hashable, inputs: Sequence[Any], state: list[Tensor]) -> Program | None:
        for program in self._programs.get((key, self._planner.plan.tuned), ()):
            if program.state_fits(*state) and (program.sizes_fit is None or program.sizes_fit(inputs)):
                return program
        return None

    def _what_changed(self, part: str, key: Any, state: list[Tensor]) -> str | None:
        """Since `part` was last compiled."""
        tuned = self._planner.plan.tuned
        if part not in self._parts_compiled:
            self._keys[part] = key, tuned
            return self._cause
        (before, was_tuned), self._keys[part] = self._keys[part], (key, tuned)
        if tuned != was_tuned:
            return "its faster CPU forms were dropped"
        if siblings := self._programs.get((key, tuned)):
            fits = any(program.state_fits(*state) for program in siblings)
            return "the sizes left the range that it was made for" if fits else TENSORS_CHANGED
        changes = [aspect for aspect, old, new in zip(ASPECTS[part], before, key) if old != new]
        return " and ".join(dict.fromkeys(changes)) + " changed"

    def _build(self, part: str, inputs: Sequence[Any], state: list[Tensor], call: Call) -> Program:
        """With the tuned compiler, and failing that with the plain one."""
        planner, fits, errors = self._planner, Program().state_fits, list[str]()
        for compiler in self._compilers.in_order(planner.plan.tuned):
            try:
                fits = TensorGuards(*state, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
                program = dataclasses.replace(self._compile(compiler, part, inputs, state, call), state_fits=fits)
            except NotYet:
                return Program(state_fits=fits)
            except Unsettled:
                planner.report.decline(f"more variants of {part}", UNSETTLED)
                return Program(state_fits=fits)
            except Exception as error:
                logger.debug("Compiling %s failed", part, exc_info=True)
                errors.append(first_line(error))
            else:
                if errors:
                    planner.decline(TUNING, errors[0])
                return program
        planner.decline(part, errors[-1])
        self.failed.add(part)
        return Program(state_fits=fits)

    def _compile(
        self, compiler: GraphCompiler, part: str, inputs: Sequence[Any], state: list[Tensor], call: Call
    ) -> Program:
        if self._attempts >= MOST_PROGRAMS:
            raise Unsettled
        self._attempts += 1
        values = [*inputs, *state]

        def build() -> tuple[Wiring, list[Pending]]:
            traced = trace(call, inputs, self._examples, state, compiler.rewrites())
            if part == WHOLE_STEP and max(traced.effects.edited, default=-1) >= len(inputs):
                raise NotYet("the loss edits a weight, which the check could not tell from the update")
            pending = compiler.compile(traced.module, traced.arguments, [values[index] for index in traced.used])
            return traced.wiring(), [pending]

        with compiling(self._planner.report, part, self._change):
            wiring, (pending,) = saved_or_built(compiler, (part, call, self._examples, len(inputs)), values, build)
            compiled = pending()
        self._parts_compiled.add(part)
        return Program(_bind(wiring, compiled), wiring.sizes_fit, wiring.effects)


@contextlib.contextmanager
def compiling(report: Report, part: str, cause: str | None) -> Iterator[None]:
    gradients = torch.is_grad_enabled()
    with report.compiling(part, cause), sparing_streams(), torch.inference_mode(False):  # noqa: SIM117
        with torch.set_grad_enabled(gradients):
            yield


def raised(error: Exception) -> str:
    logger.debug("A program raised", exc_info=error)
    return f"its generated code raised {type(error).__name__}: {first_line(error)}"


def _bind(wiring: Wiring, compiled: Compiled) -> Run:
    used, written, assemble = wiring.used, wiring.written, wiring.assemble
    shared: list[int] | None = None

    def run(values: list[Any], call: Callable[[], Call]) -> Any:
        nonlocal shared
        outputs = list(compiled([values[index] for index in used]))
        if written:  # so that autograd notices, as it does after an eager update
            _increment_version([values[index] for index in written])
        if shared is None:
            shared = sharing_memory(outputs, values)
        for index in shared:
            outputs[index] = outputs[index].detach().clone()
        return assemble(outputs, values)

    return run


def sharing_memory(outputs: list[Any], values: list[Any]) -> list[int]:
    """Outputs that the compiler has merged with an input or with each other, such as two equal gradients."""
    seen = {memory_of(value) for value in values if isinstance(value, Tensor)}
    shared = []
    for index, output in enumerate(outputs):
        if isinstance(output, Tensor):
            memory = memory_of(output)
            if memory in seen:
                shared.append(index)
            seen.add(memory)
    return shared
