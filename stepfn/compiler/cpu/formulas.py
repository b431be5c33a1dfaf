"""Other formulas for some operations, from which Inductor generates faster CPU code than from its own."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stepfn.body.mean import at_least_float32
from stepfn.compiler.trace.tracing import Rewrite, Rewriting, in_backward

from .layouts import stored

aten = torch.ops.aten

# tanh's Taylor series in x², after its leading x.
TANH_SERIES = (-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075, -929569 / 638512875)
# For each type, up to where the series is used and how many terms are then enough.
TANH_NEAR_ZERO = {torch.float32: (0.5, 7), torch.bfloat16: (0.04, 1), torch.float16: (0.04, 1)}
# An image batch with more elements than this does not stay in a core's cache.
CACHED_ELEMENTS = 2**17
BATCH_NORM = (aten._native_batch_norm_legit.default, aten.native_batch_norm_backward.default)


def _tanh(tensor: Tensor) -> Any:
    """Half of the library's time. The form with `exp` would lose digits near 0."""
    if tensor.dtype not in TANH_NEAR_ZERO:
        return NotImplemented
    limit, terms = TANH_NEAR_ZERO[tensor.dtype]
    wide = tensor.float()
    size, square = wide.abs(), wide * wide
    series: Any = 0
    for coefficient in reversed(TANH_SERIES[:terms]):
        series = (series + coefficient) * square
    far = 1 - 2 / ((2 * size).exp() + 1)
    result = torch.where(size < limit, wide * (1 + series), torch.where(wide < 0, -far, far))
    return stored(result.to(tensor.dtype))  # or backward would keep the `exp`, and repeat the rest


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is all masked shows in its maximum, which saves a pass."""
    if dtype is not None or scores.dtype != torch.float32 or not statically_known_true(scores.numel() > 0):
        return NotImplemented
    largest = scores.amax(dim, keepdim=True)
    masked = largest == -torch.inf
    weights = (scores - torch.where(masked, 0, largest)).exp()
    return (weights / torch.where(masked, 1, weights.sum(dim, keepdim=True))).contiguous()


def _batch_norm(op: Any, images: Tensor, *rest: Any) -> Any:
    """Inductor would walk the whole batch once for every sixteen channels. Image by image, it is read only once."""
    large = statically_known_true(images.numel() > CACHED_ELEMENTS) and statically_known_true(images.size(0) > 1)
    if images.ndim != 4 or images.dtype != torch.float32 or not large:
        return NotImplemented
    with Rewriting([_ImageByImage()]):
        return decomposition_table[op](images, *rest)


class _ImageByImage(Rewrite):
    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op not in (aten.sum.dim_IntList, aten.var_mean.correction) or args[1:] != ([0, 2, 3],):
            return NotImplemented
        images = args[0]
        if op is aten.sum.dim_IntList:
            return NotImplemented if kwargs else images.sum((2, 3)).sum(0)
        if kwargs != {"correction": 0, "keepdim": True}:
            return NotImplemented
        means = images.mean((2, 3), keepdim=True)
        variances = (images - means).square().mean((2, 3), keepdim=True)
        mean = means.mean(0, keepdim=True)
        return (variances + (means - mean).square()).mean(0, keepdim=True), mean


class RecomputedSilu(Rewrite):
    """A gated layer's backward pass needs silu(x). It finds the sigmoid of x anyway, so the result need not be kept."""

    def __init__(self) -> None:
        self._results: list[tuple[Tensor, Tensor]] = []  # each with its argument

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.silu.default:
            self._results.append((op(*args), args[0].clone()))
            return self._results[-1][0]
        if op is aten.mul.Tensor and in_backward():
            for result, argument in self._results:
                if args[1] is result and not result._version:
                    wide = at_least_float32(argument)
                    return args[0] * (wide * wide.sigmoid()).to(result.dtype)
        return NotImplemented


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.tanh.default: _tanh,
    aten._safe_softmax.default: _safe_softmax,
    **{op: partial(_batch_norm, op) for op in BATCH_NORM},
}
