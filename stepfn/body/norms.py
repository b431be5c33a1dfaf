"""Judging a gradient: its norm, whether it is skipped, and how far it is clipped."""

from __future__ import annotations

import math
from typing import Any, Iterable, NamedTuple

import torch
from torch import Tensor

from ..core import bulk, internals
from ..core.counts import Count
from ..core.gradients import Gradients
from ..core.shards import is_sharded, sharded_norm
from ..core.trees import leaves_of
from .mean import at_least_float32

USUAL = {(Tensor, torch.float32, torch.strided, True)}


class Policy(NamedTuple):
    accumulate: int
    clip_norm: float | None
    skip_nonfinite: bool


class Verdict(NamedTuple):
    norm: Tensor
    nonfinite: Tensor
    skipped: Tensor | None  # `None` if nothing can be skipped
    factor: Tensor | None  # what clips the gradients; `None` if they stay as they are


def judge(
    grads: list[Tensor], policy: Policy, items: Count = 1, tainted: Tensor | None = None, norm: Tensor | None = None
) -> Verdict:
    """`tainted`: the window was already found bad. `norm` is given if `grads` are only this rank's part."""
    norm = norm_of(grads) if norm is None else norm
    nonfinite = is_nonfinite(norm) if policy.skip_nonfinite else torch.zeros_like(norm, dtype=torch.bool)
    if tainted is not None:
        nonfinite = nonfinite | tainted
    skipped = nonfinite if policy.skip_nonfinite or tainted is not None else None
    if isinstance(items, Tensor) or items == 0:
        skipped = nonfinite | (items <= 0)
    if policy.clip_norm is None or (internals.is_free_to_read(norm) and norm.item() + 1e-6 < policy.clip_norm):
        return Verdict(norm, nonfinite, skipped, None)
    # The arithmetic of `torch.nn.utils.clip_grad_norm_`.
    return Verdict(norm, nonfinite, skipped, (norm + 1e-6).reciprocal_().mul_(policy.clip_norm).clamp_max_(1.0))


def clip_(grads: Iterable[Tensor], verdict: Verdict) -> None:
    if verdict.factor is not None:
        internals.scale_all_(list(grads), verdict.factor)


def spoil_if(bad: Tensor, grads: Gradients) -> None:
    """Make the norm NaN where `bad`. The mark then travels with the window: to other ranks, and into a checkpoint."""
    if not internals.is_free_to_read(bad) or bad:
        param = min(grads, key=lambda param: (grads[param].is_sparse, param.numel() or math.inf))
        grads[param] = grads[param] * torch.where(bad, torch.nan, 1.0).to(grads[param].dtype)


def global_norm(tensors: Any) -> Tensor:
    """The L2 norm of all the tensors in a tree, as if they were one vector, in float32 or better."""
    return norm_of(leaves_of(tensors))


def norm_of(tensors: list[Tensor]) -> Tensor:
    on_host = tensors and tensors[0].is_cpu and not bulk.pays(tensors[0])
    if on_host and {(type(tensor), tensor.dtype, tensor.layout, tensor.is_cpu) for tensor in tensors} == USUAL:
        return internals.joint_norm(tensors)  # which saves several looks at each
    if tensors and all(bulk.pays(tensor) and tensor.dtype in bulk.FUSED_DTYPES for tensor in tensors):
        norm: Tensor = torch.linalg.vector_norm(internals.wide_norms(tensors))
        return norm
    dense = [at_least_float32(tensor.coalesce().values() if tensor.is_sparse else tensor) for tensor in tensors]
    if any(map(is_sharded, dense)):
        return sharded_norm(dense)
    return internals.joint_norm(dense) if dense else torch.zeros(())


def is_nonfinite(norm: Tensor) -> Tensor:
    if internals.is_free_to_read(norm):
        return torch.scalar_tensor(not math.isfinite(norm.item()), dtype=torch.bool, device=norm.device)
    return ~(norm < torch.inf)
