"""An elementwise update sees each tensor as a vector, so a few elements of each can stand for the whole."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..body.norms import norm_of
from ..core.trees import map_leaves
from .bodies import UpdateState

SAMPLED = 2**12


def is_flat(tensors: Sequence[Tensor]) -> bool:
    """Whether a parameter, and all after it that have its shape, lie densely and in the same order."""
    param = tensors[0]
    dense = _order(torch.empty_like(param, device="meta"))
    return param.ndim > 0 and all(_order(tensor) == dense for tensor in tensors if tensor.shape == param.shape)


def miniature(state: UpdateState) -> UpdateState:
    """Copies of evenly spaced elements of each tensor, which the kernels take as they do the whole."""
    params, grads, states = list(state.params), list(state.window.grads), list(state.states)
    norm = norm_of([grad for grad in grads if grad is not None]) if state.norm is None else state.norm
    for place, (param, grad, held) in enumerate(zip(params, grads, states)):
        if grad is not None:
            sample = partial(_sample, param.shape if is_flat([param, grad, *held.values()]) else None)
            params[place], grads[place], states[place] = map_leaves(sample, (param, grad, held))
    return state._replace(params=params, states=states, window=state.window._replace(grads=grads), norm=norm)


def spaced(vector: Tensor) -> Tensor:
    return vector[:: len(vector) // SAMPLED | 1].clone()


def _sample(flat_shape: torch.Size | None, tensor: Tensor) -> Tensor:
    if tensor.shape != flat_shape:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
    return spaced(tensor.detach().as_strided((tensor.numel(),), (1,)))


def _order(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
