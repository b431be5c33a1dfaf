"""Copies of a model's buffers, to undo the forward passes of a skipped window."""

from __future__ import annotations

from typing import List, NamedTuple

import torch
from torch import Tensor, nn

from . import internals


class SavedBuffer(NamedTuple):
    slots: internals.Slots
    name: str
    tensor: Tensor | None
    values: Tensor | None


Snapshot = List[SavedBuffer]


def snapshot(model: nn.Module) -> Snapshot:
    return [
        SavedBuffer(slots, name, tensor, None if tensor is None else tensor.detach().clone())
        for slots in internals.buffer_slots(model)
        for name, tensor in slots.items()
        if not isinstance(tensor, nn.parameter.UninitializedBuffer)
    ]


@torch.no_grad()
def restore(saved: Snapshot) -> None:
    for slots, name, tensor, values in saved:
        slots[name] = tensor  # a forward may have rebound it
        if tensor is not None and values is not None and _is_writable(tensor):
            (tensor if tensor.shape == values.shape else tensor.resize_as_(values)).copy_(values)


def restore_if(condition: Tensor, saved: Snapshot) -> None:
    """Restore where `condition` holds, without waiting for an accelerator if that can be avoided."""
    if not saved:
        return
    if condition.device.type == "cpu" or not all(_can_select(buffer, condition.device) for buffer in saved):
        if condition:
            restore(saved)
        return
    with torch.no_grad():
        for slots, name, _, values in saved:
            current = slots[name]
            if current is not None and values is not None and _is_writable(current):
                current.copy_(torch.where(condition, values, current))


def _is_writable(tensor: Tensor) -> bool:
    # Nothing can write to an expanded buffer (BERT's position ids) or an inference tensor, so it has not changed.
    if tensor.is_inference():
        return False
    return tensor.layout != torch.strided or tensor.is_contiguous() or 0 not in tensor.stride()


def _can_select(buffer: SavedBuffer, device: torch.device) -> bool:
    current, values = buffer.slots.get(buffer.name), buffer.values
    if current is None or values is None:
        return current is values
    return current.shape == values.shape and current.layout == torch.strided and current.device == device
