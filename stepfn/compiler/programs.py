"""Compiled programs, found by what they were specialised on."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch._C import _increment_version
from torch._C._dynamo.guards import TensorGuards

from stepfn.core.errors import first_line
from stepfn.ipu.graph import Trace
from stepfn.parts.backend import Compiled, GraphCompiler
from stepfn.parts.report import Report, logger

from .trace.tracing import Call, NotYet, memory_of, trace

MOST_PROGRAMS = 8


class Program(NamedTuple):
    state_fits: Callable[..., bool]
    sizes_fit: Callable[[Sequence[Any]], bool] | None
    run: Callable[[list[Any]], Any] | None  # `None` records a failure, so that it is not repeated


class Programs:
    """The programs of one loss graph, or of the update."""

    def __init__(
        self,
        compiler: GraphCompiler,
        report: Report,
        decline: Callable[[str, str], None],
        examples: Sequence[Any] = (),
        cause: str | None = None,
    ) -> None:
        self._compiler = compiler
        self._report = report
        self._decline = decline
        self._examples = examples
        self._cause = cause
        self._programs: dict[Hashable, list[Program]] = {}
        self._parts_compiled: set[str] = set()
        self._attempts = 0

    def run(
        self, part: str, key: Hashable, inputs: Sequence[Any], state: list[Tensor], call: Callable[[], Call]
    ) -> Any:
        """The result of `call()`, compiled. `None` if it cannot be, and then nothing has run.

        Args:
            part: What it does, in the user's words.
            key: All that the call depends on, besides `inputs` and `state`.
            inputs: The loss graph's inputs, which Dynamo has guarded.
            state: All other tensors in the call, which are guarded here. Flattening a tree each time would be slower.
            call: Asked for only to compile.
        """
        candidates = self._programs.get(key, ())
        for program in candidates:
            if program.state_fits(*state) and (program.sizes_fit is None or program.sizes_fit(inputs)):
                break
        else:
            if self._attempts >= MOST_PROGRAMS:
                reason = "the optimizer's settings, the sizes or the parameters that get a gradient keep changing"
                self._report.decline(f"more variants of {part}", reason)
                return None
            program = self._build(part, inputs, state, call())
            self._programs[key] = [*candidates, program]
        return None if program.run is None else program.run([*inputs, *state])

    def _build(self, part: str, inputs: Sequence[Any], state: list[Tensor], call: Call) -> Program:
        self._attempts += 1
        state_fits: Callable[..., bool] = always
        again = part in self._parts_compiled
        cause = "the optimizer, the sizes or the set of gradients changed" if again else self._cause
        with stepping_down(part, self._decline):
            state_fits = guard(state)
            gradients = torch.is_grad_enabled()
            with self._report.compiling(part, cause), torch.inference_mode(False), torch.set_grad_enabled(gradients):
                traced = trace(call, inputs, self._examples, state, self._compiler.rewrites())
                values = [*inputs, *state]
                pending = self._compiler.compile(traced.module, traced.arguments, [values[i] for i in traced.used])
                program = Program(state_fits, traced.size_guard(), _bind(traced, pending()))
            self._parts_compiled.add(part)
            return program
        return Program(state_fits, None, None)


@contextlib.contextmanager
def stepping_down(part: str, decline: Callable[[str, str], None]) -> Iterator[None]:
    """Around an attempt to compile. If it fails, the code after the block goes on without it."""
    try:
        yield
    except NotYet:
        pass
    except Exception as error:
        logger.debug("Compiling %s failed", part, exc_info=True)
        decline(part, first_line(error))


def guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors have the same types, sizes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def always(*state: Tensor) -> bool:
    return True


def _bind(traced: Trace, compiled: Compiled) -> Callable[[list[Any]], Any]:
    used, written, assemble = traced.used, traced.written, traced.assemble
    shared: list[int] | None = None

    def run(values: list[Any]) -> Any:
        nonlocal shared
        outputs = list(compiled([values[index] for index in used]))
        if written:  # so that autograd notices, as it does after an eager update
            _increment_version([values[index] for index in written])
        if shared is None:
            shared = _sharing_memory(outputs, values)
        for index in shared:
            outputs[index] = outputs[index].detach().clone()
        return assemble(outputs, values)

    return run


def _sharing_memory(outputs: list[Any], values: list[Any]) -> list[int]:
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
