"""nn.LSTM, nn.GRU and nn.RNN as one node each: torch's own forward and backward, or `gru.py`.

Traced through, they would unroll over time: slow to compile, slower to run, and tied to one length.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch._dynamo import utils as dynamo_utils

from ...core import internals
from ..patches import patched
from ..trace.opaque import define
from .gru import TWICE, gru

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RNN_LIMITS = "an LSTM, GRU or RNN is captured only on the CPU, unpacked and without autocast"
SETTINGS = "bool[] fleeting, bool biased, int layers, float dropout, bool bidirectional"


def as_single_nodes() -> contextlib.AbstractContextManager[Any]:
    """Around a capture. Dynamo finds each node's result through `run_node`, so the node is changed just before."""
    run_node = dynamo_utils.run_node

    def run(tracer: Any, node: fx.Node, args: Any, *rest: Any) -> Any:
        kind = next((kind for kind in KINDS if node.target is getattr(torch, kind)), None)
        if kind is not None:
            node.target, node.args, args = recur, (kind, *node.args), (kind, *args)
        return run_node(tracer, node, args, *rest)

    return patched(dynamo_utils, "run_node", run)


def recur(kind: str, inputs: Tensor, *arguments: Any) -> Any:
    if not internals.is_being_traced(inputs):
        return getattr(torch, kind)(inputs, *arguments)
    hidden, weights, biased, layers, dropout, training, bidirectional, batch_first = arguments
    if isinstance(biased, (list, tuple)) or not inputs.is_cpu or torch.is_autocast_enabled("cpu"):
        raise NotImplementedError(RNN_LIMITS)
    if kind == "gru" and inputs.dtype in (torch.float32, torch.float64):
        steps, rate = inputs.transpose(0, 1) if batch_first else inputs, dropout if training else 0.0
        outputs, last = gru(steps, hidden, weights, biased, rate, 1 + bidirectional)
        return outputs.transpose(0, 1) if batch_first else outputs, last
    hidden = list(hidden) if kind == "lstm" else [hidden]
    tensors = [inputs.transpose(0, 1) if batch_first else inputs, *hidden, *weights]
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # The compiler may reuse the memory of a computed argument, and compute it again for the backward pass.
    fleeting = [differentiated and not _is_parameter(tensor, weights) for tensor in tensors]
    settings = (kind, differentiated, fleeting, biased, layers, dropout if training else 0.0, bidirectional)
    outputs, *final = _Recurrence.apply(settings, *tensors)
    return outputs.transpose(0, 1) if batch_first else outputs, *final


def _is_parameter(tensor: Tensor, weights: list[Tensor]) -> bool:
    return tensor.is_leaf and tensor.requires_grad and any(tensor is weight for weight in weights)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        context.handle, *results = _forward_op(tensors[0], list(tensors[1:]), *settings)
        context.save_for_backward(*tensors, *results)
        return tuple(result.clone() for result in results)  # the caller may edit them in place

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(TWICE)
        # The results are passed so that the compiler does not reuse their memory.
        return None, *_backward_op(context.handle, list(grads), list(context.saved_tensors))


def _with_autograd(function: Any) -> Any:
    def run(*args: Any) -> Any:
        # The dispatcher switches these off inside an operation.
        excluding = _SetExcludeDispatchKeyGuard
        with excluding(DispatchKey.AutogradFunctionality, False), excluding(DispatchKey.ADInplaceOrView, False):
            return function(*args)

    return run


@_with_autograd
def _forward(inputs: Tensor, rest: list[Tensor], kind: str, differentiated: bool, *settings: Any) -> list[Tensor]:
    fleeting, biased, layers, dropout, bidirectional = settings
    kept = [tensor.data.clone() if copies else tensor.data for tensor, copies in zip((inputs, *rest), fleeting)]
    leaves = [tensor.requires_grad_(differentiated) for tensor in kept]
    hidden, weights = (leaves[1:3], leaves[3:]) if kind == "lstm" else (leaves[1], leaves[2:])
    with torch.set_grad_enabled(differentiated):
        results = getattr(torch, kind)(leaves[0], hidden, weights, biased, layers, dropout, True, bidirectional, False)
    handle = torch.empty(0, dtype=torch.uint8)
    vars(handle)["graph"] = results, leaves
    return [handle, *(result.data.contiguous() for result in results)]


def _fake_forward(inputs: Tensor, rest: list[Tensor], kind: str, _: bool, *settings: Any) -> list[Tensor]:
    hidden, directions = rest[: 2 if kind == "lstm" else 1], 2 if settings[-1] else 1
    outputs = inputs.new_empty(*inputs.shape[:2], directions * hidden[0].shape[2])
    return [inputs.new_empty(0, dtype=torch.uint8), outputs, *(state.new_empty(state.shape) for state in hidden)]


@_with_autograd
def _backward(handle: Tensor, grads: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
    # The graph is kept, since the compiler may have merged two equal forward passes.
    results, leaves = vars(handle)["graph"]
    found = torch.autograd.grad(results, leaves, grads, retain_graph=True)
    # Two biases may get one tensor as their gradient, and the compiler writes over what it takes to be separate.
    return [grad.clone() if grad.ndim == 1 else grad.contiguous() for grad in found]


def _fake_backward(handle: Tensor, grads: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[: -len(grads)]]


_forward_op = define(
    "recur",
    f"(Tensor inputs, Tensor[] rest, str kind, bool differentiated, {SETTINGS}) -> Tensor[]",
    _forward,
    torch.Tag.nondeterministic_seeded,
    fake=_fake_forward,
)
_backward_op = define(
    "recur_backward", "(Tensor handle, Tensor[] grads, Tensor[] saved) -> Tensor[]", _backward, fake=_fake_backward
)
