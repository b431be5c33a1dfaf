"""Activations and losses as plain arithmetic around one `exp`, which generated code has inline."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import fma

from ...body.mean import at_least_float32
from ..layouts import stored
from ..trace.stand_ins import is_dense
from ..trace.tracing import Rewrite, edits, in_backward, memory_of

aten = torch.ops.aten

# tanh's Taylor series in x², after its leading x.
TANH_SERIES = (
    *(-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075, -929569 / 638512875),
    *(6404582 / 10854718875, -443861162 / 1856156927625, 18888466084 / 194896477400625),
    *(-113927491862 / 2900518163668125,),
)
# For each type, up to where the series is used and how many terms are then enough.
TANH_NEAR_ZERO = {torch.float32: (0.75, 11), torch.bfloat16: (0.04, 1), torch.float16: (0.04, 1)}
# Abramowitz and Stegun's formula 26.2.17 for the tail of the normal distribution. torch's own `erf` is equivalent.
TAIL_SCALE, TAIL_SERIES = 0.2316419, (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
GELU_CUBIC = 0.044715
MEAN = 1  # torch's code for `reduction`
MOST_CLASSES = 2**24  # that float32 can number


def _series(argument: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the first power up."""
    total = torch.full_like(argument, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, argument, torch.full_like(argument, coefficient))
    return total * argument


def tanh(tensor: Tensor) -> Any:
    """Half of the library's time. The form with `exp` would lose digits near 0."""
    if tensor.dtype not in TANH_NEAR_ZERO:
        return NotImplemented
    limit, terms = TANH_NEAR_ZERO[tensor.dtype]
    wide = tensor.float()
    size, series = wide.abs(), _series(wide * wide, TANH_SERIES[:terms])
    far = 1 - 2 / ((2 * size).exp() + 1)
    result = torch.where(size < limit, wide * (1 + series), torch.where(wide < 0, -far, far))
    return stored(result.to(tensor.dtype))  # or backward would keep the `exp`, and repeat the rest


def _sigmoid(tensor: Tensor) -> Tensor:
    return (1 + (-tensor).exp()).reciprocal()


def silu_backward(grad: Tensor, tensor: Tensor) -> Any:
    if tensor.dtype != torch.float32:
        return NotImplemented
    gate = _sigmoid(tensor)
    return grad * gate * (1 + tensor * (1 - gate))


def _gelu_gate(tensor: Tensor, approximate: str = "none") -> tuple[Tensor, Tensor]:
    """What GELU multiplies its argument by, and the slope of that."""
    square = tensor * tensor
    if approximate == "tanh":
        scale = math.sqrt(8 / math.pi)
        gate = _sigmoid(tensor * (scale + scale * GELU_CUBIC * square))
        return gate, gate * (1 - gate) * (scale + 3 * scale * GELU_CUBIC * square)
    density = (square * -0.5).exp() * (2 * math.pi) ** -0.5
    tail = density * _series((1 + TAIL_SCALE * tensor.abs()).reciprocal(), TAIL_SERIES)
    return torch.where(tensor < 0, tail, 1 - tail), density


class GeluSlopes(Rewrite):
    """The forward pass keeps the slope in place of the argument, since it has done nearly all the work for it."""

    def __init__(self) -> None:
        self._slopes: list[tuple[Any, Tensor, Tensor]] = []  # the argument is held, so that no other gets its memory

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.gelu.default and args[0].dtype == torch.float32 and is_dense(args[0]):
            gate, rise = _gelu_gate(*args, **kwargs)
            self._slopes.append((_identity(args[0], kwargs), args[0], stored(gate + args[0] * rise)))
            return stored(args[0] * gate)
        if op is aten.gelu_backward.default and args[0].dtype == torch.float32 and is_dense(args[0]):
            wanted = _identity(args[1], kwargs)
            return next((args[0] * slope for key, _, slope in self._slopes if key == wanted), NotImplemented)
        return NotImplemented


def _identity(tensor: Tensor, settings: dict[str, Any]) -> tuple[Any, ...]:
    """As text, since comparing sizes that vary would tie the graph to them."""
    return memory_of(tensor), edits(tensor), str((tensor.shape, tensor.stride(), tensor.storage_offset())), settings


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
                if args[1] is result and not edits(result):
                    wide = at_least_float32(argument)
                    return args[0] * (wide * _sigmoid(wide)).to(result.dtype)
        return NotImplemented


class CrossEntropy(Rewrite):
    """A row of `nll_loss`'s gradient has one entry, so the softmax's backward pass need not add the row up."""

    def __init__(self) -> None:
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None  # the gradient, each row's entry, and its class

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.nll_loss_backward.default and not kwargs:
            grad, scores, targets, weights, reduction, ignored, total = args
            classes = scores.size(-1)
            plain = weights is None and scores.ndim == 2 and scores.dtype == torch.float32
            if plain and is_dense(scores) and isinstance(classes, int) and classes <= MOST_CLASSES:
                entries = torch.where(targets != ignored, -(grad / total if reduction == MEAN else grad), 0)
                self._latest = op(*args), stored(entries).unsqueeze(1), stored(targets.float()).unsqueeze(1)
                return self._latest[0]
        if op is aten._log_softmax_backward_data.default and self._latest is not None:
            (grad, scores, dim, dtype), (made, entries, targets) = args, self._latest
            if grad is made and not edits(grad) and dim in (1, -1) and dtype == torch.float32:
                numbers = stored(torch.arange(scores.size(1), dtype=dtype, device=scores.device))
                return (torch.where(numbers == targets, entries, 0) - scores.exp() * entries).contiguous()
        return NotImplemented
