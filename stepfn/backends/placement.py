"""Moving a model to a device, with its ties, its optimizers and their state."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import internals
from ..errors import StepError


def move(model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device) -> None:
    slots = internals.tensor_slots(model)
    before = [(holder, name, tensor) for holder in slots for name, tensor in holder.items() if tensor is not None]
    if any(tensor.is_meta for *_, tensor in before):
        raise StepError("The model has tensors on the meta device, which hold no values. Load its weights first.")
    if all(tensor.device == device for *_, tensor in before):
        return
    model.to(device)
    # `to` makes a new object for every buffer, and on some devices for every parameter, once for each use.
    moved: dict[Tensor, Tensor] = {}
    for holder, name, tensor in before:
        holder[name] = moved.setdefault(tensor, holder[name])
    for optimizer in optimizers:
        _follow(optimizer, moved)


def _follow(optimizer: Optimizer, moved: dict[Tensor, Tensor]) -> None:
    state = optimizer.state_dict() if optimizer.state else None
    for group in optimizer.param_groups:
        group["params"][:] = [moved[param] for param in group["params"]]
    if state is not None:
        optimizer.load_state_dict(state)  # torch knows which entries follow their parameter
