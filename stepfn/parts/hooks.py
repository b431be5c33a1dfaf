"""The three places where user code runs inside a step."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

from torch import Tensor, nn

from ..core.errors import check_callable, one_or_many


@dataclasses.dataclass(frozen=True)
class HookEvent:
    """What a hook is told.

    Attributes:
        model: The model, as it was passed.
        optimizer: The optimizer or optimizers, as they were passed.
        loss: The latest micro-batch's loss.
        micro_batch: That micro-batch's index in its window.
        window: The window's index, skipped windows included.
        pass_index: 0, except in the extra passes of a gradient rule.
        grad_scale: What `.grad` must be divided by: 1, except after an fp16 backward.
        window_loss: The window's mean loss, in the two optimizer hooks.
        grad_norm: The norm before clipping, in `on_after_optimizer_step`.
        skipped: Whether the update was withheld, in `on_after_optimizer_step`.
    """

    model: nn.Module
    optimizer: Any
    loss: Tensor
    micro_batch: int
    window: int
    pass_index: int = 0
    grad_scale: float | Tensor = 1.0
    window_loss: Tensor | None = None
    grad_norm: Tensor | None = None
    skipped: Tensor | None = None


Hook = Callable[[HookEvent], object]


@dataclasses.dataclass(frozen=True)
class Hooks:
    """Functions of one `HookEvent`. They run as ordinary Python on every call, compiled or not.

    Attributes:
        on_after_backward: After every backward pass. `.grad / event.grad_scale` is the window's mean gradient so far.
        on_before_optimizer_step: Once per window. `.grad` is final but not yet clipped, and edits to it count.
        on_after_optimizer_step: Once per window, after the scheduler, also when the update was skipped.
    """

    on_after_backward: Hook | None = None
    on_before_optimizer_step: Hook | None = None
    on_after_optimizer_step: Hook | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Hooks):
            check_callable(field.name, getattr(self, field.name))


class HookLists(NamedTuple):
    after_backward: tuple[Hook, ...]
    before_update: tuple[Hook, ...]
    after_update: tuple[Hook, ...]


def gather_hooks(hooks: Hooks | Sequence[Hooks] | None) -> HookLists:
    fix = "pass a stepfn.Hooks, such as `Hooks(on_after_backward=fn)`, or a list of them"
    given = () if hooks is None else one_or_many("hooks", hooks, Hooks, fix)
    columns = ([getattr(item, field.name) for item in given] for field in dataclasses.fields(Hooks))
    return HookLists(*(tuple(hook for hook in column if hook is not None) for column in columns))


def emit(hooks: Sequence[Hook], event: HookEvent) -> None:
    for hook in hooks:
        hook(event)
