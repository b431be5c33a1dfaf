"""Tracing a function of tensors, backward and in-place updates included, into one graph of ATen operations."""

from __future__ import annotations

import collections
from typing import Any, Callable, NamedTuple, Sequence

import optree
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from .scalars import Scalars, drop_scalar_reads
from .stand_ins import StandIns

Body = Callable[[list[Any], Any], Any]


class NotYet(Exception):  # noqa: N818
    """This call cannot be traced, for a reason that passes or that the eager path reports better."""


class Rewrite:
    """Replaces some operations as they are traced."""

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of `op`, or `NotImplemented` to leave it alone."""
        raise NotImplementedError

    def keep_alive(self) -> list[Tensor]:
        """Results that must be computed though nothing uses them."""
        return []


class Trace(NamedTuple):
    module: fx.GraphModule
    arguments: list[Any]  # stand-ins for the module's arguments
    used: list[int]  # where those arguments are among the inputs and the state
    written: list[int]  # which of the inputs and the state are changed in place
    assemble: Callable[[Sequence[Any], list[Any]], Any]  # the body's result, from the module's outputs
    size_guard: Callable[[], Any]  # to be called after compiling, which may assume more about the sizes


def trace(
    body: Body,
    inputs: Sequence[Any],
    examples: Sequence[Any],
    state: list[Tensor],
    structure: optree.PyTreeSpec,
    rewrites: Sequence[Rewrite],
) -> Trace:
    mode = FakeTensorMode(shape_env=ShapeEnv(specialize_zero_one=True), allow_non_fake_inputs=True)
    stand_ins = StandIns(mode, inputs, examples)
    fakes = [*stand_ins.inputs, *(stand_ins.tensor(tensor, tensor) for tensor in state)]
    used = [index for index, fake in enumerate(fakes) if fake is not None]
    layouts: list[Any] = []

    def flat(*_: Any) -> list[Any]:
        scalars = Scalars(stand_ins.integers)
        with _Rewriting(rewrites), scalars:
            result = body(fakes[: len(inputs)], structure.unflatten(fakes[len(inputs) :]))
            outputs, assemble = _flatten_result(result, fakes, scalars)
        layouts.append(assemble)
        return [*outputs, *(tensor for rewrite in rewrites for tensor in rewrite.keep_alive())]

    with mode, enable_python_dispatcher():
        module = make_fx(flat, _allow_non_fake_inputs=True)(*(fakes[index] for index in used))
        arguments = [fakes[index].detach() if isinstance(fakes[index], Tensor) else fakes[index] for index in used]
    drop_scalar_reads(module)
    written = [index for index in used if isinstance(fakes[index], Tensor) and fakes[index]._version]
    _refuse_shared_memory([*inputs, *state], written)
    return Trace(module, arguments, used, written, layouts[0], stand_ins.size_guard)


class _Rewriting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        super().__init__()
        self._rewrites = rewrites

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.OpOverload):
            for rewrite in self._rewrites:
                result = rewrite(op, args, kwargs or {})
                if result is not NotImplemented:
                    return result
        return op(*args, **(kwargs or {}))


def _flatten_result(result: Any, fakes: list[Any], scalars: Scalars) -> tuple[list[Any], Any]:
    """The graph's outputs, and a function that rebuilds `result` from them and from the real arguments."""
    leaves, structure = optree.tree_flatten(result)
    position = {id(fake): index for index, fake in enumerate(fakes)}
    outputs: list[Any] = []
    getters: list[Callable[[Sequence[Any], list[Any]], Any]] = []

    def add(leaf: Any) -> None:
        index = len(outputs)
        if id(leaf) in position:
            source = position[id(leaf)]
            getters.append(lambda results, values: values[source])
        elif isinstance(leaf, (torch.SymFloat, torch.SymBool)):
            outputs.append(scalars.as_tensor(leaf))
            getters.append(lambda results, values: results[index].item())
        elif isinstance(leaf, (Tensor, torch.SymInt)):
            outputs.append(leaf)
            getters.append(lambda results, values: results[index])
        elif isinstance(leaf, (int, float, str, torch.dtype, torch.device)):
            getters.append(lambda results, values: leaf)
        else:
            raise NotImplementedError(f"a graph cannot return a {type(leaf).__name__}")

    for leaf in leaves:
        add(leaf)
    return outputs, lambda results, values: structure.unflatten([get(results, values) for get in getters])


def _refuse_shared_memory(values: list[Any], written: list[int]) -> None:
    """The compiler takes its inputs to be separate, and could read one after writing to the other."""
    addresses = [value.untyped_storage()._cdata if isinstance(value, Tensor) else None for value in values]
    users = collections.Counter(addresses)
    if any(users[addresses[index]] > 1 for index in written):
        raise NotImplementedError("a tensor that is changed in place shares its memory with another")
