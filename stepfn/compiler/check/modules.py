"""Checking a compiled module against its Python, which has no side effects, with made-up gradients for its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.trees import map_tensors
from ...parts.backend import Backend
from ..dynamo.frontend import CapturedGraph
from ..modules.halves import Halves, gradients
from ..programs import raised
from .rehearsal import Parked, Rehearsal
from .sketches import Sketches, first_fault, sketch, sketches_of


def module_fault(
    graph: CapturedGraph,
    halves: Halves,
    inputs: Sequence[Any],
    python: Callable[..., Any],
    arguments: Any,
    backend: Backend,
) -> str | None:
    """`python(*arguments)` is the call that was captured; without them, the graph stands for it. Nothing is changed."""
    streams = torch.get_rng_state(), backend.random_state()
    changed = [inputs[at] for at in halves.effects.changed]
    leaves = {id(x): x.detach().requires_grad_() for x in inputs if getattr(x, "requires_grad", False)}
    apart = [leaves.get(id(value), value) for value in inputs]

    def outcome(compute: Callable[[], Any], seed: int = 0, strength: float = 0) -> Sketches:
        try:
            with Rehearsal(streams[0], seed, strength, changed) as rehearsal:
                outputs, grads = compute()
            return {
                **sketches_of({f"output {at}": value for at, value in enumerate(outputs)}),
                **sketches_of({f"the gradient of input {at}": grad for at, grad in grads.items()}),
                **{f"buffer {at}": sketch(tensor, before[tensor]) for at, tensor in enumerate(changed)},
                "torch's random stream": sketch(rehearsal.stream()),
            }
        finally:
            before.restore()
            backend.set_random_state(streams[1])

    def compiled() -> Any:
        outputs, kept = halves.forward(list(inputs))
        kept += _made_up(outputs, halves.roots)
        return outputs, dict(zip(halves.reached, halves.backward(kept)))

    def differentiated(outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
        with torch.autocast(backend.device.type, enabled=False):
            return outputs, gradients([outputs[at] for at in halves.roots], inputs, _made_up(outputs, halves.roots))

    def captured(seed: int = 0, strength: float = 0) -> Sketches:
        return outcome(lambda: differentiated(graph.module.forward(*apart), apart), seed, strength)

    def as_written() -> Any:
        given: dict[int, Tensor] = {}
        copies = map_tensors(lambda x: given.setdefault(id(x), leaves.get(id(x), x)), arguments)
        outputs = python(*copies)
        sources = [given.get(id(value), value) for value in inputs]
        # Its gradients must not reach hooks, or the graph outside.
        trained = [value for value in sources if getattr(value, "requires_grad", False)]
        is_apart = all(value.is_leaf and not internals.has_gradient_hooks(value) for value in trained)
        return (
            differentiated(outputs, sources)
            if is_apart and max(halves.roots, default=0) < graph.marked
            else (outputs, {})
        )

    try:
        before = Parked.of(changed)
        got, want = outcome(compiled), {} if arguments is None else outcome(as_written)
        if got.keys() - want.keys() - _repeats(graph):
            want = captured() | want
        got = {name: item for name, item in got.items() if name not in _repeats(graph)}
        want = {name: item for name, item in want.items() if name not in _repeats(graph)}
        return first_fault(got, want, graph.rounding, captured)
    except Exception as error:
        return raised(error)


def _repeats(graph: CapturedGraph) -> set[str]:
    return {f"output {at}" for at in range(graph.marked, graph.outputs) if at not in graph.others}


def _made_up(outputs: Sequence[Any], roots: Sequence[int]) -> list[Tensor]:
    """The same for any layout, and with the output's."""
    made: list[Tensor] = []
    for output in (outputs[at].detach() for at in roots):
        values = torch.randn(output.shape, generator=torch.Generator().manual_seed(len(made)), device="cpu")
        made.append(torch.empty_like(output).copy_(values / output.numel() ** 0.5 if output.numel() else values))
    return made
