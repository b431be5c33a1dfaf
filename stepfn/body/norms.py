"""The norm of a gradient, and clipping by it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from stepfn.core import internals
from stepfn.core.shards import is_sharded, sharded_norm
from stepfn.core.trees import leaves_of

from .mean import at_least_float32


def global_norm(tensors: Any) -> Tensor:
    """The L2 norm of all the tensors in a tree, as if they were one vector, in float32 or better."""
    return norm_of(leaves_of(tensors))


def norm_of(tensors: list[Tensor]) -> Tensor:
    dense = [at_least_float32(tensor.coalesce().values() if tensor.is_sparse else tensor) for tensor in tensors]
    if any(map(is_sharded, dense)):
        return sharded_norm(dense)
    return internals.joint_norm(dense) if dense else torch.zeros(())


def clip_factor(norm: Tensor, clip_norm: float) -> Tensor:
    """The arithmetic of `torch.nn.utils.clip_grad_norm_`."""
    return (norm + 1e-6).reciprocal_().mul_(clip_norm).clamp_max_(1.0)


def clip_(grads: list[Tensor], norm: Tensor, clip_norm: float) -> None:
    if not (internals.is_free_to_read(norm) and norm.item() + 1e-6 < clip_norm):
        internals.scale_all_(grads, clip_factor(norm, clip_norm))


def is_nonfinite(norm: Tensor) -> Tensor:
    if internals.is_free_to_read(norm):
        return torch.scalar_tensor(not math.isfinite(norm.item()), dtype=torch.bool, device=norm.device)
    return ~(norm < torch.inf)
