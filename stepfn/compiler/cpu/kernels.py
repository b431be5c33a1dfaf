"""Faster forms of some CPU operations. The choice goes by processor and shape, never by timing, so runs repeat."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor

from stepfn.compiler.trace.opaque import define
from stepfn.compiler.trace.stand_ins import typical
from stepfn.compiler.trace.tracing import Rewrite

from .convolutions import convolve, convolve_backward
from .formulas import FORMULAS
from .layouts import stored

aten = torch.ops.aten

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
SMALLEST_ONEDNN_PRODUCT = 2**21
# Up to this many, a plain loop in the generated code is done before a library call would have started.
LARGEST_INLINE_PRODUCT = 2**15
VECTOR_LANES = 16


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
    aten.convolution.default: functools.partial(convolve, _product),
    aten.convolution_backward.default: functools.partial(convolve_backward, _product),
    **FORMULAS,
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
