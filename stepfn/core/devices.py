"""What differs between devices, and moving a model to one, with its ties, its optimizers and their state."""

from __future__ import annotations

import contextlib
from typing import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import internals
from .errors import StepError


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
        if moved.setdefault(tensor, holder[name]) is not tensor and isinstance(tensor, nn.Parameter):
            # The same object stays the parameter, so that other steps and optimizers that hold it stay right.
            with contextlib.suppress(RuntimeError, AttributeError):  # where torch cannot, the optimizer is rebound
                torch.utils.swap_tensors(tensor, moved[tensor])
                moved[tensor] = tensor
        holder[name] = moved[tensor]
    for optimizer in optimizers:
        _follow(optimizer, moved)


def _follow(optimizer: Optimizer, moved: dict[Tensor, Tensor]) -> None:
    state = optimizer.state_dict() if getattr(optimizer, "state", None) else None
    for group in optimizer.param_groups:
        group["params"][:] = [moved[param] for param in group["params"]]
    if state is not None:
        optimizer.load_state_dict(state)  # torch knows which entries follow their parameter


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "xla") else torch.float64


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """From a CUDA device to pinned memory. The result waits only if the copy has not arrived by then."""
    copy = tensor.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(tensor.device).record_event()

    def arrived() -> Tensor:
        wait_for(arrival)
        return copy

    return arrived


def wait_for(event: torch.cuda.Event) -> None:
    if not event.query():
        event.synchronize()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A small host tensor that nothing will change. CUDA takes it without waiting for the device."""
    return tensor.to(device, non_blocking=device.type == "cuda")
