"""Checking a CUDA graph against the launches that it has recorded, each of which has had a check of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...core.trees import leaves_of
from ...parts.backend import Backend
from ..programs import raised
from .rehearsal import Parked
from .sketches import Sketches, first_fault, sketch

Function = Callable[[list[Any]], Any]


def replay_fault(
    replay: Function, launch: Function, written: Sequence[int], rounding: float, values: list[Any], backend: Backend
) -> str | None:
    """Nothing is changed. Atomic sums come in any order, so the noise is that between two runs of `launch`."""
    stream, changed = backend.random_state(), [values[index] for index in written]

    def outcome_of(function: Function) -> Sketches:
        try:
            results = [leaf for leaf in leaves_of(function(values)) if isinstance(leaf, Tensor)]
            return {
                **{f"a replay's result {number}": sketch(result) for number, result in enumerate(results)},
                **{f"a replay's change {number}": sketch(new, before[new]) for number, new in enumerate(changed)},
                "the random stream after a replay": sketch(backend.random_state()),
            }
        finally:
            before.restore()
            backend.set_random_state(stream)

    try:
        before = Parked.of(changed)
        return first_fault(outcome_of(replay), outcome_of(launch), rounding, lambda *_: outcome_of(launch))
    except Exception as error:
        return raised(error)
