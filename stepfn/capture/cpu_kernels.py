"""Faster forms of some CPU operations. The choice goes by processor and shape, never by timing, so runs repeat."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .opaque import define
from .tracing import Rewrite

aten = torch.ops.aten

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
SMALLEST_ONEDNN_PRODUCT = 2**21


class FastKernels(Rewrite):
    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.mm.default:
            return _matmul(*args)
        if op is aten.addmm.default and not kwargs and args[0].ndim == 1:
            return _matmul(args[1], args[2], bias=args[0])
        if torch.Tag.pointwise in op.tags:
            return _with_scalars_stored(op, args, kwargs)
        return NotImplemented


def _with_scalars_stored(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inductor would repeat a scalar's arithmetic, such as Adam's bias correction, for every element."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not any(tensor.ndim for tensor in tensors) or all(tensor.ndim for tensor in tensors):
        return NotImplemented
    # A strided view needs memory to look at.
    stored = [arg.clone().as_strided((), ()) if isinstance(arg, Tensor) and not arg.ndim else arg for arg in args]
    return op(*stored, **kwargs)


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    rows, inner, columns = (_typical(size) for size in (*left.shape, right.shape[1]))
    if left.dtype != torch.float32 or min(rows, inner, columns) < 2 or not _prefers_onednn():
        return NotImplemented
    if rows * inner * columns < SMALLEST_ONEDNN_PRODUCT or (bias is not None and _typical(bias.shape[0]) != columns):
        return NotImplemented
    weight = right.t() if right.is_contiguous() or right.t().is_contiguous() else right.t().contiguous()
    return _onednn_linear(left.contiguous(), weight, None if bias is None else bias.contiguous())


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return result


# Inductor's own lowering of this operation would copy a transposed weight.
_onednn_linear = define("onednn_linear", "(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor", _linear)


def _typical(size: Any) -> int:
    """A size's value in the call being traced, without making the graph depend on it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _prefers_onednn() -> bool:
    """MKL, behind `torch.mm`, does not use AVX-512 on AMD processors, and oneDNN does."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()


@functools.cache
def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()
