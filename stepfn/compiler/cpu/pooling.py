"""Max pooling on the CPU. Inductor's own is not vectorised, and torch's keeps its input for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..layouts import channels_last, stored
from ..trace.opaque import define, twin
from ..trace.rectified import Pooled, RectifiedPooling

aten = torch.ops.aten


class MaxPooling(RectifiedPooling):
    def pool(self, images: Tensor, settings: tuple[Any, ...]) -> Pooled:
        layout = suggest_memory_format(images)
        # torch's kernel is vectorised when channels come last.
        maxima, indices = twin(aten.max_pool2d_with_indices.default)(channels_last(images), *settings)
        copies = maxima.clone(memory_format=layout), indices.clone(memory_format=layout)
        narrow = statically_known_true(images.size(2) * images.size(3) < 2**31)
        return Pooled(images, maxima, stored(indices.int()) if narrow else indices, settings, copies)

    def spread(self, grad: Tensor, pooled: Pooled) -> Tensor:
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
