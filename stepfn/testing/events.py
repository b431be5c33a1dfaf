"""Recording what hooks see."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from ..core.errors import bad_argument, check_choice
from ..distributed import plain_parameters
from ..parts.hooks import HookEvent, Hooks

HOOK_NAMES = tuple(field.name for field in dataclasses.fields(Hooks))


class RecordedEvent(NamedTuple):
    """One call of a hook.

    Attributes:
        hook: Its name, such as `"on_after_backward"`.
        event: What it was told.
        grads: Unscaled copies, on the host, of the `.grad`s that it saw, by parameter name.
    """

    hook: str
    event: HookEvent
    grads: dict[str, Tensor]


def record_events(*names: str) -> tuple[Hooks, list[RecordedEvent]]:
    """Hooks to build a step with, and the list that they fill. `names` picks some of the three."""
    events: list[RecordedEvent] = []

    def record(name: str, event: HookEvent) -> None:
        seen = {key: param.grad for key, param in parameters_of(event.model).items() if param.grad is not None}
        grads = {key: (grad.detach() / event.grad_scale).cpu() for key, grad in seen.items()}
        events.append(RecordedEvent(name, event, grads))

    for name in names:
        check_choice("names", name, HOOK_NAMES)
    return Hooks(**{name: partial(record, name) for name in names or HOOK_NAMES}), events


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    if not isinstance(model, nn.Module):
        raise bad_argument("model", model, "pass the nn.Module that is trained")
    return plain_parameters(model)
