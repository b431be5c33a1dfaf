"""The weights' average as part of a compiled update, where each parameter's target rides in a copy of its state."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Sequence

from torch import Tensor

TARGET, RATE = "the average", "the average's rate"

State = Dict[str, Any]


class Move(NamedTuple):
    """What the average is to do after the window in hand."""

    rate: float | Tensor
    targets: Sequence[Tensor | None]  # for each of the optimizers' parameters, if an update may move it


def with_targets(states: Sequence[State], targets: Sequence[Tensor | None], rate: Tensor) -> list[State]:
    return [
        state if target is None else {**state, TARGET: target, RATE: rate} for state, target in zip(states, targets)
    ]


def without_target(state: State) -> State:
    return {name: value for name, value in state.items() if name not in (TARGET, RATE)} if TARGET in state else state


def targets_in(states: Sequence[State]) -> list[Tensor]:
    return [state[TARGET] for state in states if TARGET in state]


def move_target_(param: Tensor, state: State) -> None:
    if TARGET in state:
        target = state[TARGET]
        target.lerp_(param, state[RATE].to(target.dtype))
