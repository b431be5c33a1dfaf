"""A call's arguments, and moving them to the device."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from .trees import map_leaves


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def place(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    device: torch.device,
    upload: Callable[[Tensor], Tensor] | None = None,
) -> Batch:
    """`upload` is a backend's own way to move a tensor."""
    if upload is None and is_placed(args, kwargs, device):
        return Batch(args, kwargs)
    placed: Batch = map_leaves(partial(_move, device, upload), Batch(args, kwargs))
    return placed


def is_placed(args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> bool:
    """A quick look, which knows only the usual call."""
    return not kwargs and all(type(arg) is Tensor and arg.device == device for arg in args)


def copy_batch(batch: Batch) -> Batch:
    """A copy that neither the loader nor the loss can change. Weights and other trained tensors stay themselves."""
    copied: Batch = map_leaves(_copy, batch)
    return copied


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf if leaf.requires_grad or isinstance(leaf, nn.Parameter) else leaf.clone()
    if isinstance(leaf, torch.Generator):
        return torch.Generator(leaf.device).set_state(leaf.get_state())
    return copy.deepcopy(leaf) if is_movable(leaf) or hasattr(leaf, "__array_interface__") else leaf


def is_movable(leaf: Any) -> bool:
    """Whether `leaf` is data with a `to` method. Modules are the user's to place."""
    return not isinstance(leaf, (nn.Module, type)) and callable(getattr(leaf, "to", None))


def _move(device: torch.device, upload: Callable[[Tensor], Tensor] | None, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to(device) if upload is None else upload(leaf)
    if not is_movable(leaf):
        return leaf
    twin = copy.copy(leaf)  # some `to` methods work in place
    moved = twin.to(device)
    return twin if moved is None else moved
