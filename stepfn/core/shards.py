"""Tensors of which each rank holds a part (`DTensor`), told apart without importing torch.distributed.tensor."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor

from . import internals


def is_sharded(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def local_part(tensor: Any) -> Any:
    return internals.local_shard(tensor) if is_sharded(tensor) else tensor


def sharded_norm(tensors: list[Any]) -> Tensor:
    """The norm of the whole tensors, as a plain one, with one all-reduce for each way of splitting them."""
    by_groups = collections.defaultdict(list)
    for tensor in tensors:
        if is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements):
            tensor = tensor.full_tensor()
        placements = enumerate(tensor.placements if is_sharded(tensor) else ())
        groups = tuple(tensor.device_mesh.get_group(axis) for axis, item in placements if not item.is_replicate())
        by_groups[groups].append(local_part(tensor))
    squares = []
    for groups, parts in by_groups.items():
        squares.append(internals.joint_norm(parts).square())
        for group in groups:
            torch.distributed.all_reduce(squares[-1], group=group)
    return torch.stack(squares).sum().sqrt()
