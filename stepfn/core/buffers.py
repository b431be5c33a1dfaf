"""Copies of a model's buffers, to undo the forward passes of a skipped window."""

from __future__ import annotations

from typing import Any, Container, List, NamedTuple

import torch
from torch import Tensor, nn

from . import bulk, internals

# A lazy norm layer has no values to save until its first forward pass, which starts from these.
LAZY_STATISTICS = {"running_mean": 0, "running_var": 1}


class SavedBuffer(NamedTuple):
    slots: internals.Slots
    name: str
    tensor: Tensor | None
    values: Tensor | None


Snapshot = List[SavedBuffer]


def snapshot(model: nn.Module, only: Container[Tensor | None] | None = None) -> Snapshot:
    held = [(slots, *item) for slots in internals.buffer_slots(model) for item in slots.items()]
    held = held if only is None else [item for item in held if item[2] in only]
    if not held:
        return []
    copies = iter(bulk.clones([tensor for *_, tensor in held if tensor is not None and _has_values(tensor)]))
    return [SavedBuffer(*item, next(copies) if _has_values(item[2]) else None) for item in held]


def places(model: nn.Module) -> dict[str, tuple[internals.Slots, str]]:
    """Where each buffer is held, by its full name."""
    holders = {prefix: internals.own_buffers(module) for prefix, module in model.named_modules()}
    return {f"{prefix}.{key}".lstrip("."): (slots, key) for prefix, slots in holders.items() for key in slots}


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and not nn.parameter.is_lazy(tensor)


@torch.no_grad()
def restore(saved: Snapshot) -> None:
    for slots, name, tensor, values in saved:
        slots[name] = tensor  # a forward may have rebound it
        if tensor is not None and values is not None and is_writable(tensor):
            (tensor if tensor.shape == values.shape else tensor.resize_as_(values)).copy_(values)
        elif tensor is not None and values is None and name in LAZY_STATISTICS and not nn.parameter.is_lazy(tensor):
            tensor.fill_(LAZY_STATISTICS[name])


def restore_if(condition: Tensor, saved: Snapshot) -> None:
    """Restore where `condition` holds, without waiting for an accelerator if that can be avoided."""
    if not saved:
        return
    if internals.is_free_to_read(condition) or not all(_can_select(buffer, condition.device) for buffer in saved):
        if condition:
            restore(saved)
        return
    pairs: list[Any] = [(slots[name], values) for slots, name, _, values in saved if values is not None]
    pairs = [pair for pair in pairs if is_writable(pair[0])]
    bulk.copy_all_if_(condition, [current for current, _ in pairs], [values for _, values in pairs])


def is_writable(tensor: Tensor) -> bool:
    # Nothing can write to an expanded buffer (BERT's position ids) or an inference tensor, so it has not changed.
    if tensor.is_inference():
        return False
    return tensor.layout != torch.strided or tensor.is_contiguous() or 0 not in tensor.stride()


def _can_select(buffer: SavedBuffer, device: torch.device) -> bool:
    current, values = buffer.slots.get(buffer.name), buffer.values
    if current is None or values is None:
        return current is values
    return current.shape == values.shape and current.layout == torch.strided and current.device == device
