"""An elementwise update sees each tensor as a vector, so a few elements of each can stand for the whole."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..body.norms import norm_of
from ..core.trees import map_leaves
from ..parts.backend import Compiled, GraphCompiler, Pending
from .bodies import UpdateState
from .saved import saved_or_built
from .trace.tracing import Call, trace

SAMPLED = 2**12


def is_flat(tensors: Sequence[Tensor]) -> bool:
    """Whether a parameter, and all after it that have its shape, lie densely and in the same order."""
    param = tensors[0]
    dense = _order(torch.empty_like(param, device="meta"))
    return param.ndim > 0 and all(_order(tensor) == dense for tensor in tensors if tensor.shape == param.shape)


def start_kernel(
    compiler: GraphCompiler,
    body: Callable[[list[Any]], Any],
    tensors: Sequence[Tensor],
    vectors: Sequence[int],
    length: int,
) -> Pending:
    """`body` of the tensors and then the length, compiled with those at `vectors` as vectors of any one length."""
    length = max(length, 2)  # 0 or 1 would become a constant
    values: list[Any] = [item.new_empty(length) if at in vectors else item.detach() for at, item in enumerate(tensors)]
    values.append(length)

    def build() -> tuple[Any, list[Pending]]:
        examples = values
        if vectors:
            vector = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(values[vectors[0]], static_shapes=False)
            examples = [vector if at in vectors else item for at, item in enumerate(values[:-1])] + [vector.shape[0]]
        with torch.no_grad():
            traced = trace(Call(body, ()), values, examples, [], compiler.rewrites())
        pending = compiler.compile(traced.module, traced.arguments, values)
        return traced.assemble if traced.module.graph.output_node().args[0] else None, [pending]

    assemble, (pending,) = saved_or_built(compiler, (body, list(vectors)), values, build)

    def with_results(kernel: Compiled) -> Compiled:
        return lambda values: assemble(list(kernel(list(values))), values)

    return functools.cache(lambda: with_results(pending()) if assemble else pending())


def for_any_shape(pending: Pending, tensors: Sequence[Tensor], vectors: Sequence[int]) -> Pending:
    """A kernel from `start_kernel`, for tensors that have their own shape in place of the vectors.

    Flat views take longer than a small tensor's update. Code that is seen to read only addresses needs none.
    """
    if not vectors:
        return pending
    sample = [item.new_full((4, 8) if at in vectors else item.shape, 0.5) for at, item in enumerate(tensors)]

    @functools.cache
    def finish() -> Compiled:
        kernel = pending()

        def through_views(values: list[Any]) -> Sequence[Any]:
            for place in vectors:
                values[place] = values[place].as_strided((values[-1],), (1,))
            return kernel(values)

        def outcome(run: Compiled) -> list[Tensor]:
            copies = [tensor.clone() for tensor in sample]
            return [tensor.flatten().nan_to_num() for tensor in (*run([*copies, 4 * 8]), *copies)]

        if not any(tensor.is_complex() for tensor in sample):  # Inductor leaves those to torch's kernels
            with contextlib.suppress(AssertionError, RuntimeError):  # code that keeps its checks of sizes
                expected = outcome(through_views)  # first, since sizes are checked on the first run
                return kernel if all(map(torch.equal, outcome(kernel), expected)) else through_views
        return through_views

    return finish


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
