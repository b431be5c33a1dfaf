"""Max pooling on the CPU. Inductor's own is not vectorised, and torch's keeps its input for the backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..trace.opaque import define, twin
from ..trace.tracing import Rewrite, memory_of
from .layouts import channels_last, stored

aten = torch.ops.aten


class _Pooled(NamedTuple):
    images: Tensor
    maxima: Tensor
    indices: Tensor
    settings: tuple[Any, ...]
    handed_out: tuple[Tensor, Tensor]  # copies of the results, which the caller may edit in place


class MaxPooling(Rewrite):
    def __init__(self) -> None:
        self._pooled: dict[int, _Pooled] = {}  # by the memory of the indices that were handed out
        self._latest_backward: tuple[Tensor, Tensor, _Pooled] | None = None

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            op is aten.max_pool2d_with_indices.default
            and args[0].ndim == 4
            and args[0].is_floating_point()
            and not kwargs
        ):
            pooled = _pool(*args)
            self._pooled[memory_of(pooled.handed_out[1])] = pooled
            return pooled.handed_out
        if op is aten.max_pool2d_with_indices_backward.default and memory_of(args[-1]) in self._pooled:
            pooled = self._pooled[memory_of(args[-1])]
            self._latest_backward = (_spread(args[0], pooled), args[0].clone(), pooled)
            return self._latest_backward[0]
        if op is aten.threshold_backward.default and self._latest_backward is not None:
            spread, grad, pooled = self._latest_backward
            if args[0] is spread and not spread._version and _place(args[1]) == _place(pooled.images):
                # Only the maxima have a gradient, so a ReLU before the pooling needs nothing else to be kept.
                return _spread(op(grad, pooled.maxima, args[2]), pooled)
        return NotImplemented


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.stride()


def _pool(
    images: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> _Pooled:
    settings, layout = (kernel, stride, padding, dilation, ceil), suggest_memory_format(images)
    # torch's kernel is vectorised when channels come last.
    maxima, indices = twin(aten.max_pool2d_with_indices.default)(channels_last(images), *settings)
    copies = maxima.clone(memory_format=layout), indices.clone(memory_format=layout)
    narrow = statically_known_true(images.size(2) * images.size(3) < 2**31)
    return _Pooled(images, maxima, stored(indices.int()) if narrow else indices, settings, copies)


def _spread(grad: Tensor, pooled: _Pooled) -> Tensor:
    """The backward pass."""
    spread: Tensor = _unpool(channels_last(grad), pooled.indices, pooled.images.shape, *pooled.settings)
    return spread.clone(memory_format=suggest_memory_format(pooled.images))


def _empty_images(grad: Tensor, indices: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    return torch.empty(size, dtype=grad.dtype, device=grad.device, memory_format=torch.channels_last)


def _run_unpool(grad: Tensor, indices: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    result = _empty_images(grad, indices, size)  # it also stands for the input, of which only the layout is read
    aten.max_pool2d_with_indices_backward.grad_input(grad, result, *settings, indices.long(), grad_input=result)
    return result


_unpool = define(
    "unpool",
    "(Tensor grad, Tensor indices, SymInt[] size, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil)"
    " -> Tensor",
    _run_unpool,
    fake=_empty_images,
)
