"""Faster forms of some CPU operations. The choice goes by processor and shape, never by timing, so runs repeat."""

import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..layouts import stored
from ..trace.opaque import define
from ..trace.stand_ins import typical
from ..trace.tracing import Rewrite, Rewriting
from .activations import silu_backward, tanh
from .convolutions import convolve, convolve_backward

aten = torch.ops.aten

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
SMALLEST_ONEDNN_PRODUCT = 2**21
# Up to this many, a plain loop in the generated code is done before a library call would have started.
LARGEST_INLINE_PRODUCT = 2**15
VECTOR_LANES = 16
# With no more terms than this in each sum, a product is best done as part of the pass that reads it.
THINNEST = 4
# An image batch with more elements than this does not stay in a core's cache.
CACHED_ELEMENTS = 2**17
BATCH_NORM = (aten._native_batch_norm_legit.default, aten.native_batch_norm_backward.default)


class FastKernels(Rewrite):
    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = REWRITES[op](*args) if op in REWRITES and not kwargs else NotImplemented
        if result is NotImplemented and torch.Tag.pointwise in op.tags:
            return _with_scalars_stored(op, args, kwargs)
        return result


def _with_scalars_stored(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inductor would repeat a scalar's arithmetic, such as Adam's bias correction, for every element."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not any(tensor.ndim for tensor in tensors) or all(tensor.ndim for tensor in tensors):
        return NotImplemented
    narrow = {tensor.dtype for tensor in tensors if tensor.ndim} == {torch.float32}

    def prepared(arg: Any) -> Any:
        if not isinstance(arg, Tensor) or arg.ndim:
            return arg
        return stored(arg.float() if narrow and arg.dtype == torch.float64 else arg)

    return op(*map(prepared, args), **kwargs)


def _scale_each_(tensors: list[Tensor], factor: Tensor) -> None:
    factor = stored(factor)
    for tensor in tensors:
        tensor.mul_(factor)


def _matmul(left: Tensor, right: Tensor) -> Any:
    rows, inner, columns = (typical(size) for size in (*left.shape, right.shape[1]))
    lanes = max(columns, VECTOR_LANES) if columns > 1 else 1  # a short row still takes a whole vector
    if left.dtype == torch.float32 and rows * inner * lanes <= LARGEST_INLINE_PRODUCT and _is_fixed(left, right):
        # Stored, or what makes an operand would be repeated for every row or column of the other.
        return (stored(left).unsqueeze(2) * stored(right).unsqueeze(0)).sum(1)
    if left.dtype == torch.float32 and isinstance(left.size(1), int) and 0 < inner <= THINNEST:
        left, right = stored(left), stored(right.contiguous())
        return functools.reduce(torch.add, (left[:, at, None] * right[at] for at in range(inner))).contiguous()
    large = min(rows, inner, columns) > 1 and rows * inner * columns >= SMALLEST_ONEDNN_PRODUCT
    if left.dtype != torch.float32 or not large or not _prefers_onednn():
        return NotImplemented
    if _is_transposed(left) and rows > 2 * columns:
        # oneDNN wants its left operand in rows. Here it is cheaper to transpose the other one, and the result.
        return _onednn_product(right.t(), left.t()).t().contiguous()
    return _onednn_product(left, right)


def _matmul_with_bias(bias: Tensor, left: Tensor, right: Tensor) -> Any:
    product = _matmul(left, right)
    return NotImplemented if product is NotImplemented else product + bias  # the sum fuses into what comes next


def _product(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = _matmul(left, right)
    return left @ right if product is NotImplemented else product


def _choose(condition: Tensor, chosen: Tensor, other: Tensor) -> Any:
    """Generated code reads bools slowly, so a mask that becomes numbers, as attention's does, is stored as those."""
    numbers = condition.ndim and not (chosen.ndim or other.ndim)
    return stored(torch.where(condition, chosen, other)) if numbers else NotImplemented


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


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    dense = right if right.is_contiguous() or _is_transposed(right) else right.contiguous()
    product: Tensor = _onednn_linear(left.contiguous(), dense.t())
    return product


def _is_fixed(*matrices: Tensor) -> bool:
    return all(isinstance(size, int) for matrix in matrices for size in matrix.shape)


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.t().is_contiguous() and not matrix.is_contiguous()


def _linear(inputs: Tensor, weight: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")
    return result


# Inductor's own lowering of this operation would copy a transposed weight.
_onednn_linear = define("onednn_linear", "(Tensor inputs, Tensor weight) -> Tensor", _linear)

REWRITES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _matmul,
    aten.addmm.default: _matmul_with_bias,
    aten.convolution.default: partial(convolve, _product),
    aten.convolution_backward.default: partial(convolve_backward, _product),
    aten.tanh.default: tanh,
    aten.silu_backward.default: silu_backward,
    aten._safe_softmax.default: _safe_softmax,
    **{op: partial(_batch_norm, op) for op in BATCH_NORM},
    aten.where.self: _choose,
    aten._foreach_mul_.Tensor: _scale_each_,
}


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _prefers_onednn() -> bool:
    """MKL, behind `torch.mm`, does not use AVX-512 on AMD processors, and oneDNN does."""
    return has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()


@functools.cache
def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()
