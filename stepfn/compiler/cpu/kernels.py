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

from ...body.mean import at_least_float32
from ..layouts import stored
from ..trace.opaque import define, is_in_place, twin
from ..trace.stand_ins import typical
from ..trace.tracing import Rewrite, Rewriting, in_backward
from .convolutions import convolve, convolve_backward

aten = torch.ops.aten

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
SMALLEST_ONEDNN_PRODUCT = 2**21
# Up to this many, a plain loop in the generated code is done before a library call would have started.
LARGEST_INLINE_PRODUCT = 2**15
VECTOR_LANES = 16
# tanh's Taylor series in x², after its leading x.
TANH_SERIES = (-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075, -929569 / 638512875)
# For each type, up to where the series is used and how many terms are then enough.
TANH_NEAR_ZERO = {torch.float32: (0.5, 7), torch.bfloat16: (0.04, 1), torch.float16: (0.04, 1)}
# An image batch with more elements than this does not stay in a core's cache.
CACHED_ELEMENTS = 2**17
ADDING_AT_INDICES = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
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


class Rows(Rewrite):
    """Whole rows by a vector of indices, as in a graph net. torch's general indexing goes element by element."""

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        adds = op in ADDING_AT_INDICES and len(args) > 3 and args[3] and in_backward()
        if not (adds or op is aten.index.Tensor) or kwargs or len(args[1]) != 1:
            return NotImplemented
        table, (indices,) = args[:2]
        plain = table.dtype == torch.float32 and table.ndim == 2 and table.is_contiguous()
        if not plain or indices is None or indices.ndim != 1 or indices.dtype != torch.int64:
            return NotImplemented
        rows = torch.where(indices < 0, indices + table.size(0), indices)  # what is out of range stays so
        if not adds:
            return twin(aten.index_select.default)(table, 0, rows)
        result = twin(aten.index_add.default)(table, 0, rows, args[2].expand(rows.size(0), table.size(1)).contiguous())
        return table.copy_(result) if is_in_place(op) else result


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
    aten.tanh.default: _tanh,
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
