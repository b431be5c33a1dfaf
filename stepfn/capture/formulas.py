"""Other formulas for some operations, from which Inductor generates faster CPU code than from its own."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

# tanh's Taylor series in x², after its leading x.
TANH_SERIES = (-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075, -929569 / 638512875)
# For each type, up to where the series is used and how many terms are then enough.
TANH_NEAR_ZERO = {torch.float32: (0.5, 7), torch.bfloat16: (0.04, 1), torch.float16: (0.04, 1)}
# An image batch with more elements than this does not stay in a core's cache.
CACHED_ELEMENTS = 2**17


def _tanh(tensor: Tensor) -> Any:
    """A third of the library's time. The form with `exp` would lose digits near 0."""
    if tensor.dtype not in TANH_NEAR_ZERO:
        return NotImplemented
    limit, terms = TANH_NEAR_ZERO[tensor.dtype]
    wide = tensor.float()
    size, square = wide.abs(), wide * wide
    series: Any = 0
    for coefficient in reversed(TANH_SERIES[:terms]):
        series = (series + coefficient) * square
    far = 1 - 2 / ((2 * size).exp() + 1)
    return torch.where(size < limit, wide + wide * series, torch.where(wide < 0, -far, far)).to(tensor.dtype)


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is all masked shows in its maximum, which saves a pass."""
    if dtype is not None or scores.dtype != torch.float32 or not statically_known_true(scores.numel() > 0):
        return NotImplemented
    largest = scores.amax(dim, keepdim=True)
    masked = largest == -torch.inf
    weights = (scores - torch.where(masked, 0, largest)).exp()
    return weights / torch.where(masked, 1, weights.sum(dim, keepdim=True))


def _sum(images: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **options: Any) -> Any:
    if options.get("dtype") is not None or not _is_per_channel(images, dims):
        return NotImplemented
    return images.sum((2, 3), keepdim).sum(0, keepdim)


def _var_mean(images: Tensor, dims: Sequence[int] | None = None, *, correction: Any = 1, keepdim: bool = False) -> Any:
    if correction != 0 or not _is_per_channel(images, dims):
        return NotImplemented
    means = images.mean((2, 3), keepdim=True)
    variances = (images - means).square().mean((2, 3), keepdim=True)
    mean = means.mean(0, keepdim=True)
    variance = (variances + (means - mean).square()).mean(0, keepdim=True)
    return (variance, mean) if keepdim else (variance.flatten(), mean.flatten())


def _is_per_channel(images: Tensor, dims: Sequence[int] | None) -> bool:
    """Inductor would walk the whole batch once for every sixteen channels. Image by image, it is read only once."""
    plain = images.ndim == 4 and images.dtype == torch.float32 and sorted(dims or ()) == [0, 2, 3]
    return plain and statically_known_true(images.numel() > CACHED_ELEMENTS) and statically_known_true(images.size(0) > 1)


FORMULAS: dict[Any, Callable[..., Any]] = {aten.tanh.default: _tanh, aten._safe_softmax.default: _safe_softmax}
# These show only once Inductor has taken batch norm apart.
REDUCTIONS: dict[Any, Callable[..., Any]] = {aten.sum.dim_IntList: _sum, aten.var_mean.correction: _var_mean}
