"""nn.GRU with all that does not depend on the order of the steps taken out of the loop over them.

torch runs dozens of small operations for each step and direction, forward and backward. Here it is five and three, for
both directions together. The inputs' products, the gates' slopes and the weights' gradients are for all steps at once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..trace.opaque import define

aten = torch.ops.aten

TWICE = "a recurrent layer's backward pass is not differentiated in a graph"


def gru(
    inputs: Tensor, hidden: Tensor, weights: list[Tensor], biased: bool, dropout: float, directions: int
) -> tuple[Tensor, Tensor]:
    """Time comes first, and the weights are in torch's order."""
    each, finals = 4 if biased else 2, []
    for first in range(0, hidden.size(0), directions):
        own = weights[first * each : (first + directions) * each]
        inputs = F.dropout(inputs, dropout) if first and dropout else inputs
        stacked = (torch.stack(own[kind::each]) for kind in range(each))
        inputs, final = _layer(inputs, hidden[first : first + directions], *stacked)
        finals.append(final)
    return inputs, torch.cat(finals)


def _layer(
    inputs: Tensor, start: Tensor, of_inputs: Tensor, of_state: Tensor, *biases: Tensor
) -> tuple[Tensor, Tensor]:
    directions = start.size(0)
    both = torch.stack([inputs, inputs.flip(0)][:directions]).flatten(1, 2)
    on_inputs, on_state = (bias.unsqueeze(1) for bias in biases or [start.new_zeros(of_state.shape[:2])] * 2)
    fed = torch.baddbmm(on_inputs, both, of_inputs.mT).unflatten(1, inputs.shape[:2])
    states = _Steps.apply(fed, start, of_state, on_state)
    return torch.cat([states[0], states[-1].flip(0)][:directions], dim=2), states[:, -1]


class _Steps(torch.autograd.Function):
    """Tensors come and go by direction, step and row. The gates are in torch's order: reset, keep, new."""

    @staticmethod
    def forward(context: Any, fed: Tensor, start: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        states, gates, new = _forward_op(fed, start, weight, bias)
        context.save_for_backward(states, gates, new, weight)
        return states[:, 1:].clone()  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(TWICE)
        return tuple(_backward_op(grad, *context.saved_tensors))


def _empty_forward(fed: Tensor, start: Tensor, *_: Tensor) -> list[Tensor]:
    """What a step's product is added to must be dense, so the gates go by step first."""
    steps, (directions, rows, width) = fed.size(1), start.shape
    states = fed.new_empty(directions, steps + 1, rows, width)
    return [states, fed.new_empty(steps, directions, rows, 3 * width), fed.new_empty(steps, *start.shape)]


def _forward(fed: Tensor, start: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """All states from the start on, the gates with what the new one recalls of the state, and the new values."""
    states, gates, new = _empty_forward(fed, start)
    split, fed, weight, state = (
        2 * start.size(2),
        fed.transpose(0, 1),
        weight.mT.contiguous(),
        states[:, 0].copy_(start),
    )
    switches = torch.add(fed[..., :split], bias[..., :split], out=gates[..., :split])
    gates[..., split:] = bias[..., split:]
    steps = zip(gates, switches, *gates.chunk(3, 3), fed[..., split:], new, states.unbind(1)[1:])
    for gate, switch, reset, keep, recalled, given, value, later in steps:
        gate.baddbmm_(state, weight)
        switch.sigmoid_()
        state = torch.lerp(torch.addcmul(given, reset, recalled, out=value).tanh_(), state, keep, out=later)
    return [states, gates, new]


def _backward(grad: Tensor, states: Tensor, gates: Tensor, new: Tensor, weight: Tensor) -> list[Tensor]:
    of_gates, (reset, keep, recalled) = grad.new_empty(*grad.shape[:3], gates.size(3)), gates.chunk(3, 3)
    slopes, earlier = of_gates.transpose(0, 1), states[:, :-1]
    by_reset, by_keep, by_new = slopes.chunk(3, 3)
    aten.sigmoid_backward(torch.sub(earlier.transpose(0, 1), new, out=by_keep), keep, grad_input=by_keep)
    aten.tanh_backward(torch.neg(keep, out=by_new).add_(1), new, grad_input=by_new)
    aten.sigmoid_backward(torch.mul(by_new, recalled, out=by_reset), reset, grad_input=by_reset)
    by_new.mul_(reset)
    totals = _scale_by_the_states_gradients(slopes, grad.transpose(0, 1), keep, weight)
    rows = of_gates.flatten(1, 2)
    of_weight, of_bias = rows.mT @ earlier.flatten(1, 2), rows.sum(1, keepdim=True)
    # The inputs' share of the new gate is not reset.
    aten.tanh_backward(torch.addcmul(totals[1:], totals[1:], keep, value=-1, out=by_new), new, grad_input=by_new)
    return [of_gates, totals[0].clone(), of_weight, of_bias]


def _scale_by_the_states_gradients(slopes: Tensor, grad: Tensor, keeps: Tensor, weight: Tensor) -> Tensor:
    """In place. Returns the whole gradient of each state, from the start on."""
    totals = grad.new_empty(len(grad) + 1, *grad.shape[1:])
    totals[0], totals[1:] = 0, grad
    steps = zip(totals, totals[1:], totals[1:].unsqueeze(3), slopes, slopes.unflatten(3, (3, -1)), keeps)
    for earlier, total, spread, of_gates, by_gate, keep in reversed(list(steps)):
        by_gate.mul_(spread)
        earlier.addcmul_(total, keep).baddbmm_(of_gates, weight)
    return totals


def _empty_backward(grad: Tensor, states: Tensor, gates: Tensor, new: Tensor, weight: Tensor) -> list[Tensor]:
    directions, width, _ = weight.shape
    shapes = (*grad.shape[:3], width), new.shape[1:], weight.shape, (directions, 1, width)
    return [grad.new_empty(shape) for shape in shapes]


_forward_op = define(
    "gru", "(Tensor fed, Tensor start, Tensor weight, Tensor bias) -> Tensor[]", _forward, fake=_empty_forward
)
_backward_op = define(
    "gru_backward",
    "(Tensor grad, Tensor states, Tensor gates, Tensor new, Tensor weight) -> Tensor[]",
    _backward,
    fake=_empty_backward,
)
