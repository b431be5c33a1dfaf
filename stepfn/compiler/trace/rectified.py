"""Only the maxima of a pooling have a gradient, so a ReLU before it needs nothing else to be kept for backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .tracing import Rewrite, memory_of

aten = torch.ops.aten


class Pooled(NamedTuple):
    images: Tensor
    maxima: Tensor
    indices: Tensor
    settings: tuple[Any, ...]
    handed_out: tuple[Tensor, Tensor]  # copies of the results, which the caller may edit in place


class RectifiedPooling(Rewrite):
    def __init__(self) -> None:
        self._pooled: dict[int, Pooled] = {}  # by the memory of the indices that were handed out
        self._latest_backward: tuple[Tensor, Tensor, Pooled] | None = None

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            op is aten.max_pool2d_with_indices.default
            and args[0].ndim == 4
            and args[0].is_floating_point()
            and not kwargs
        ):
            pooled = self.pool(args[0], _settings(*args[1:]))
            self._pooled[memory_of(pooled.handed_out[1])] = pooled
            return pooled.handed_out
        if op is aten.max_pool2d_with_indices_backward.default and memory_of(args[-1]) in self._pooled:
            pooled = self._pooled[memory_of(args[-1])]
            self._latest_backward = (self.spread(args[0], pooled), args[0].clone(), pooled)
            return self._latest_backward[0]
        if op is aten.threshold_backward.default and self._latest_backward is not None:
            spread, grad, pooled = self._latest_backward
            if args[0] is spread and not spread._version and _place(args[1]) == _place(pooled.images):
                return self.spread(op(grad, pooled.maxima, args[2]), pooled)
        return NotImplemented

    def pool(self, images: Tensor, settings: tuple[Any, ...]) -> Pooled:
        maxima, indices = aten.max_pool2d_with_indices.default(images, *settings)
        return Pooled(images, maxima, indices, settings, (maxima.clone(), indices.clone()))

    def spread(self, grad: Tensor, pooled: Pooled) -> Tensor:
        """The backward pass. It reads only the size and the layout of the images."""
        like = torch.empty_like(pooled.images)
        spread: Tensor = aten.max_pool2d_with_indices_backward.default(grad, like, *pooled.settings, pooled.indices)
        return spread


def _settings(kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False) -> Any:
    kernel, stride, padding, dilation = (
        list(sizes) * (3 - len(sizes)) for sizes in (kernel, stride or kernel, padding, dilation)
    )
    return kernel, stride, padding, dilation, ceil


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.stride()
