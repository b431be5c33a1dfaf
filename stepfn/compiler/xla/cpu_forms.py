"""Faster forms of convolutions, and of the sums between them, on XLA's CPU device."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

aten = torch.ops.aten

# Below these, a form's own cost is more than it saves.
FEWEST_ELEMENTS, FEWEST_SUMMED = 2**12, 2**15
# One stage of a sum adds up so many numbers, in order. More would gather rounding.
STAGE = range(256, 7, -1)
FEW_CHANNELS = 4
MOST_PATCH_BYTES = 2**25
MOST_PHASES = 4
UNSTRIDED = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class WithForms(fx.Interpreter):
    """Runs a graph on lazy tensors, whose sizes are known.

    XLA's convolutions want the channels last. So do the operations between them here, and the transposes cancel.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._images: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        op: Any = node.target
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        on_images = not self._images.isdisjoint(node.all_input_nodes)
        result = NotImplemented
        if op in FORMS and _is_worth_it(args[0]):
            result = FORMS[op](*args, **kwargs)
        elif on_images and op in SUMS and _is_worth_it(args[0]) and kwargs.get("dtype") is None:
            result = SUMS[op](*args, **kwargs)
        elif on_images and _is_pointwise(op) and not any(isinstance(value, Tensor) for value in kwargs.values()):
            result = _channels_last(op, args, kwargs)
        result = op(*args, **kwargs) if result is NotImplemented else result
        first = next((part for part in result if part is not None), None) if isinstance(result, tuple) else result
        if (on_images or op is aten.convolution.default) and isinstance(first, Tensor) and first.ndim == 4:
            self._images.add(node)
        return result


def _is_worth_it(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.numel() >= FEWEST_ELEMENTS


def _is_pointwise(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable or len(op._schema.returns) != 1:
        return False
    tags = op.tags
    return (
        torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags and op is not aten.clone.default
    )


def _channels_last(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if max(arg.ndim for arg in args if isinstance(arg, Tensor)) != 4:
        return NotImplemented

    def turned(arg: Any) -> Any:
        if not isinstance(arg, Tensor) or arg.ndim == 0:
            return arg
        return arg.reshape(*[1] * (4 - arg.ndim), *arg.shape).permute(TO_LAST)

    return op(*map(turned, args), **kwargs).permute(TO_FIRST)


def _column_sums(matrix: Tensor) -> Tensor:
    """As a product with two rows of ones. With one, XLA would not call its matrix library."""
    rows, columns = matrix.shape
    size = next((size for size in STAGE if rows % size == 0), None)
    if size is None or matrix.numel() < FEWEST_SUMMED:
        return matrix.sum(0)
    return _column_sums((matrix.new_ones(2, size) @ matrix.reshape(size, -1))[0].view(-1, columns))


def _sum(images: Tensor, dim: Any = None, keepdim: bool = False, dtype: None = None) -> Tensor:
    dims = [at % images.ndim for at in dim or range(images.ndim)]
    pixels, turned = images.permute(TO_LAST), sorted(TO_FIRST[at] for at in dims)
    if turned == list(range(len(turned))):
        kept = pixels.shape[len(turned) :]
        total = _column_sums(pixels.reshape(-1, math.prod(kept))).view(*[1] * len(turned), *kept)
    else:
        total = pixels.sum(turned, keepdim=True)
    result = total.permute(TO_FIRST)
    return result if keepdim else result.reshape([size for at, size in enumerate(images.shape) if at not in dims])


def _mean(images: Tensor, dim: Any = None, keepdim: bool = False, dtype: None = None) -> Tensor:
    result = _sum(images, dim, keepdim)
    return result / (images.numel() // result.numel())


def _var_mean(images: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if correction != 0:
        return NotImplemented
    mean = _mean(images, dim, keepdim=True)
    variance = _mean(_channels_last(_squared_distance, (images, mean), {}), dim, keepdim)
    return variance, mean.view(variance.shape)


def _squared_distance(tensor: Tensor, mean: Tensor) -> Tensor:
    return (tensor - mean).square()


def _is_plain(images: Tensor, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int) -> bool:
    return images.ndim == 4 and len(stride) == len(padding) == 2 and {*dilation, groups} == {1} and not transposed


def _patches(images: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor | None:
    """A row for each entry of a filter, with the pixels that it meets. XLA's own are slow for a few channels."""
    padded = F.pad(images, (padding[1], padding[1], padding[0], padding[0])).transpose(0, 1)
    height, width = (padded.shape[axis] - weight.shape[axis] + 1 for axis in (2, 3))
    if len(padded) > FEW_CHANNELS or padded.nbytes * weight[0, 0].numel() > MOST_PATCH_BYTES * math.prod(stride):
        return None
    offsets = itertools.product(*map(range, weight.shape[2:]))
    return torch.cat([padded[..., y : y + height : stride[0], x : x + width : stride[1]] for y, x in offsets])


def _convolution(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    patches = _patches(images, weight, *settings[:2]) if _is_plain(images, *settings) else None
    if patches is None:
        return NotImplemented
    rows = patches.flatten(1).T @ weight.permute(TO_LAST).flatten(1).T
    return (rows if bias is None else rows + bias).view(*patches.shape[1:], -1).permute(TO_FIRST)


def _convolution_backward(grad: Tensor, images: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Any:
    stride, padding, *_, wanted = settings
    if not _is_plain(images, *settings[:-1]):
        return NotImplemented
    rows = grad.permute(TO_LAST).flatten(0, 2)
    if not wanted[0] and (patches := _patches(images, weight, stride, padding)) is not None:
        grads = None, (patches.flatten(1) @ rows).view(*weight.shape[2:], -1, len(weight)).permute(3, 2, 0, 1)
    elif 1 < math.prod(stride) <= MOST_PHASES:
        grads = _backward_by_phases(grad, images, weight, stride, padding)
    else:
        return NotImplemented
    return tuple(part if is_wanted else None for part, is_wanted in zip((*grads, _column_sums(rows)), wanted))


def _backward_by_phases(grad: Tensor, images: Tensor, weight: Tensor, stride: Any, padding: Any) -> tuple[Any, Tensor]:
    """XLA fills a strided convolution's gradient with zeros, and multiplies those too.

    Every `stride`th pixel meets every `stride`th entry of a filter, so each such phase is a convolution with no stride.
    """
    padded = F.pad(images.permute(TO_LAST), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    filters, of_images, of_weight = weight.permute(TO_LAST), {}, {}
    for y, x in itertools.product(*(range(min(pair)) for pair in zip(stride, weight.shape[2:]))):
        taps = filters[:, y :: stride[0], x :: stride[1]]
        height, width = (grad.shape[axis + 1] + taps.shape[axis] - 1 for axis in (1, 2))
        pixels = padded[:, y :: stride[0], x :: stride[1]][:, :height, :width]
        operands = grad, pixels.permute(TO_FIRST), taps.permute(TO_FIRST)
        grads = aten.convolution_backward.default(*operands, None, *UNSTRIDED, [True, True, False])
        of_images[y, x], of_weight[y, x] = (part.permute(TO_LAST) for part in grads[:2])
    inside = (slice(margin, margin + size) for margin, size in zip(padding, images.shape[2:]))
    of_pixels = _interleaved(of_images, padded, stride)[:, next(inside), next(inside)]
    return of_pixels.permute(TO_FIRST), _interleaved(of_weight, filters, stride).permute(TO_FIRST)


def _interleaved(phases: dict[tuple[int, int], Tensor], like: Tensor, stride: Any) -> Tensor:
    """With the channels last, and zeros where no phase reaches."""
    count, height, width, channels = like.shape
    rows, columns = -(-height // stride[0]), -(-width // stride[1])

    def whole(y: int, x: int) -> Tensor:
        if (y, x) not in phases:
            return like.new_zeros(count, rows, columns, channels)
        return F.pad(phases[y, x], (0, 0, 0, columns - phases[y, x].shape[2], 0, rows - phases[y, x].shape[1]))

    lines = [torch.stack([whole(y, x) for x in range(stride[1])], 3) for y in range(stride[0])]
    return torch.stack(lines, 2).view(count, rows * stride[0], -1, channels)[:, :height, :width]


SUMS: dict[Any, Callable[..., Any]] = {
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var_mean.correction: _var_mean,
}
FORMS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
