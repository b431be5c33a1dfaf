"""Faster and safer forms of some convolutions.

oneDNN rearranges a convolution's weights on every call. Late in a network they outweigh the images, and that takes
longer than the arithmetic. Cutting the images into patches, for a matrix product, lets the weights stay as they are.
Where patches do not overlap, as under a 1x1 kernel, that costs nothing and is always done.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..layouts import channels_last, is_channels_first
from ..trace.opaque import define, twin
from . import depthwise

aten = torch.ops.aten

Product = Callable[[Tensor, Tensor], Tensor]

LARGEST_KERNEL = 9
NARROW = 2
SETTINGS = "SymInt[] stride, SymInt[] padding, SymInt[] dilation"
UNTRANSPOSED = (False, [0, 0], 1)


def convolve(product: Product, images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    if not _suits(images, weight, *settings):
        if _is_narrow(images, weight, *settings):
            return twin(aten.convolution.default)(images, weight, bias, *settings)
        grey = _is_grey(images, weight, *settings[3:])
        return _grey_op(images, weight, bias, *settings[:3]).contiguous() if grey else NotImplemented
    patches = _patches(images, weight, *settings[:2])
    rows = product(_as_matrix(patches), weight.flatten(1).t())
    return _laid_out((rows if bias is None else rows + bias).unflatten(0, patches.shape[:3]), images, weight)


def convolve_backward(
    product: Product, grad: Tensor, images: Tensor, weight: Tensor, bias_size: Any, *settings: Any
) -> Any:
    stride, padding, *_, (of_images, of_weight, of_bias) = settings
    if of_weight and depthwise.suits(images, weight, *settings[:-1]):
        others = (*settings[:-1], [of_images, False, False])
        backward = aten.convolution_backward.default
        backward = twin(backward) if _is_narrow(images, weight, *settings) else backward
        image_grad = backward(grad, images, weight, bias_size, *others)[0] if of_images else None
        of_kernels = depthwise.weight_gradient(grad, images, weight, stride, padding)
        return image_grad, of_kernels, grad.sum((0, 2, 3)) if of_bias else None
    if not _suits(images, weight, *settings[:-1]):
        if _is_narrow(images, weight, *settings):
            return twin(aten.convolution_backward.default)(grad, images, weight, bias_size, *settings)
        if of_images or not _is_grey(images, weight, *settings[3:-1]):
            return NotImplemented
        of_kernels, of_channels = _grey_backward_op(channels_last(grad), images, weight, *settings[:3])
        return None, of_kernels if of_weight else None, of_channels if of_bias else None
    rows, patches = grad.permute(0, 2, 3, 1).flatten(0, 2), _patches(images, weight, stride, padding)
    image_grad = None
    if of_images:
        spread = product(rows, weight.flatten(1)).view(patches.shape)
        is_pointwise = spread.shape[1:] == (*images.shape[2:], images.size(1), 1, 1) and not any(padding)
        whole = spread.flatten(3) if is_pointwise else _overlay(spread, images.shape[2:], stride, padding)
        image_grad = _laid_out(whole, images, weight)
    weight_grad = product(rows.t(), _as_matrix(patches)).view(weight.shape) if of_weight else None
    return image_grad, weight_grad, rows.sum(0) if of_bias else None


def _suits(images: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, *rest: Any) -> bool:
    transposed, _, groups = rest
    plain = weight.ndim == 4 and not transposed and groups == 1 and set(dilation) == {1}
    if not (plain and len(stride) == len(padding) == 2 and all(isinstance(size, int) for size in images.shape)):
        return False
    sides = zip(images.shape[2:], weight.shape[2:], stride, padding)
    positions = len(images) * math.prod((size + 2 * pad - kernel) // step + 1 for size, kernel, step, pad in sides)
    dense = is_channels_first(images) and is_channels_first(weight)
    tiles = tuple(weight.shape[2:]) == tuple(stride) and not any(padding)  # then no pixel is in two patches
    is_late = math.prod(weight.shape[2:]) <= LARGEST_KERNEL and positions <= len(weight)
    return weight.dtype == torch.float32 and positions > 1 and images.numel() > 0 and (tiles or (is_late and dense))


def _is_narrow(images: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, *_: Any) -> bool:
    """Channels-last, oneDNN can crash or go wrong on a strided convolution of few columns. Those keep their layout."""
    if weight.ndim != 4 or stride[-1] == 1:
        return False
    columns = (images.size(3) + 2 * padding[-1] - dilation[-1] * (weight.size(3) - 1) - 1) // stride[-1] + 1
    return bool(images.size(3) <= NARROW or columns <= NARROW)


def _patches(images: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """By image, row and column: all that the kernel sees there, in the order of a weight's elements."""
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    return padded.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])


def _as_matrix(patches: Tensor) -> Tensor:
    return patches.reshape(math.prod(patches.shape[:3]), -1)


def _laid_out(pixels: Tensor, *arguments: Tensor) -> Tensor:
    """As torch's result would be. `contiguous` would leave an image of one pixel looking channels-last."""
    is_last = any(suggest_memory_format(argument) == torch.channels_last for argument in arguments)
    return pixels.permute(0, 3, 1, 2).clone(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _add_up(patches: Tensor, size: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """The transpose of `_patches`."""
    padded = patches.new_zeros(len(patches), size[0] + 2 * padding[0], size[1] + 2 * padding[1], patches.shape[3])
    places = padded.unfold(1, patches.shape[4], stride[0]).unfold(2, patches.shape[5], stride[1])
    for row, column in itertools.product(*map(range, patches.shape[4:])):
        places[..., row, column].add_(patches[..., row, column])
    return padded.narrow(1, padding[0], size[0]).narrow(2, padding[1], size[1]).clone()


# Generating code for it would take longer than for the rest of the network.
_overlay = define("overlay", "(Tensor patches, int[] size, int[] stride, int[] padding) -> Tensor", _add_up)


def _is_grey(images: Tensor, weight: Tensor, transposed: bool, _: Any, groups: int) -> bool:
    """Images of one channel have both layouts, and Inductor always hands them over as channels-first.

    The result would be in that layout too, and be converted for the next layer and again for the backward pass.
    """
    if weight.ndim != 4 or transposed or groups != 1 or weight.size(1) != 1 or weight.dtype != torch.float32:
        return False
    return is_channels_first(images) and is_channels_first(weight)


def _grey(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return channels_last(aten.convolution.default(images, _restrided(weight), bias, *settings, *UNTRANSPOSED))


def _grey_backward(grad: Tensor, images: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    arguments = (grad, images, _restrided(weight), weight.shape[:1], *settings, *UNTRANSPOSED)
    _, weight_grad, bias_grad = aten.convolution_backward.default(*arguments, [False, True, True])
    return weight_grad.clone(memory_format=torch.contiguous_format), bias_grad


def _restrided(weight: Tensor) -> Tensor:
    return weight.clone(memory_format=torch.channels_last)


_grey_op = define("grey", f"(Tensor images, Tensor weight, Tensor? bias, {SETTINGS}) -> Tensor", _grey)
_grey_backward_op = define(
    "grey_backward", f"(Tensor grad, Tensor images, Tensor weight, {SETTINGS}) -> (Tensor, Tensor)", _grey_backward
)
