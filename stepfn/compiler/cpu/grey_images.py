"""Channels-last convolutions of images that have one channel.

Such tensors have both layouts, and Inductor always hands them over as channels-first. The result is then in that
layout too, and is converted for the next layer and again for the backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepfn.compiler.trace.opaque import define

from .layouts import channels_last, is_channels_first

aten = torch.ops.aten

SETTINGS = "SymInt[] stride, SymInt[] padding, SymInt[] dilation"
UNTRANSPOSED = (False, [0, 0], 1)


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    if not _suits(images, weight, *settings[3:]):
        return NotImplemented
    return _forward_op(images, weight, bias, *settings[:3]).contiguous()


def convolve_backward(grad: Tensor, images: Tensor, weight: Tensor, *settings: Any) -> Any:
    of_images, of_weight, of_bias = settings[-1]
    if of_images or not _suits(images, weight, *settings[3:-1]):
        return NotImplemented
    weight_grad, bias_grad = _backward_op(channels_last(grad), images, weight, *settings[:3])
    return None, weight_grad if of_weight else None, bias_grad if of_bias else None


def _suits(images: Tensor, weight: Tensor, transposed: bool, _: Any, groups: int) -> bool:
    if weight.ndim != 4 or transposed or groups != 1 or weight.size(1) != 1 or weight.dtype != torch.float32:
        return False
    return is_channels_first(images) and is_channels_first(weight)


def _forward(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return channels_last(aten.convolution.default(images, _restrided(weight), bias, *settings, *UNTRANSPOSED))


def _backward(grad: Tensor, images: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    arguments = (grad, images, _restrided(weight), weight.shape[:1], *settings, *UNTRANSPOSED)
    _, weight_grad, bias_grad = aten.convolution_backward.default(*arguments, [False, True, True])
    return weight_grad.clone(memory_format=torch.contiguous_format), bias_grad


def _restrided(weight: Tensor) -> Tensor:
    return weight.clone(memory_format=torch.channels_last)


_forward_op = define("grey", f"(Tensor images, Tensor weight, Tensor? bias, {SETTINGS}) -> Tensor", _forward)
_backward_op = define(
    "grey_backward", f"(Tensor grad, Tensor images, Tensor weight, {SETTINGS}) -> (Tensor, Tensor)", _backward
)
