"""The weights' gradient of a wide depthwise convolution, for which oneDNN has only a general and slow kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layouts import stored

WIDEST_IN_ONEDNN = 3


def suits(images: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, *rest: Any) -> bool:
    transposed, _, groups = rest
    if weight.ndim != 4 or weight.dtype != torch.float32 or not all(isinstance(size, int) for size in images.shape):
        return False
    plain = not transposed and set(dilation) == {1} and len(stride) == len(padding) == 2 and images.numel() > 0
    return plain and weight.shape[:2] == (groups, 1) and groups > 1 and weight.size(3) > WIDEST_IN_ONEDNN


def weight_gradient(
    grad: Tensor, images: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    padded = stored(F.pad(images.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0])))
    patches = padded.unfold(1, weight.size(2), stride[0]).unfold(2, weight.size(3), stride[1]).movedim(3, 5)
    products = patches * stored(grad.permute(0, 2, 3, 1).contiguous())[:, :, :, None, None]
    # First over what stays in the cache: a long row, or a small image.
    by_row = grad.size(3) >= math.prod(weight.shape[2:])
    sums = stored(products.sum(2 if by_row else (1, 2), keepdim=True).contiguous()).sum((0, 1, 2))
    return torch.empty_like(weight).copy_(sums.permute(2, 0, 1).unsqueeze(1))
