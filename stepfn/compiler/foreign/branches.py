"""Python's branches on the values of tensors.

A trace follows the way that each goes in the update at hand. Its lookahead is a graph that works out the conditions
and changes nothing, so a later update knows whether the trace holds before it has written anything.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DisableTorchFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from ..trace.cutting import subgraph
from ..trace.scalars import Scalars
from ..trace.tracing import latest_node
from .memory import changed_by, is_draw, memories, needed


class Branches:
    """`arguments` gives the real tensors that the graph's stand for."""

    def __init__(self, arguments: Callable[[], Sequence[Tensor]]) -> None:
        self._arguments = arguments
        self._conditions: list[fx.Node] = []
        self.taken: list[bool] = []

    def on_tensor(self, tensor: Tensor) -> bool:
        tensor.reshape(()).ne(0)
        condition, root = latest_node(), get_proxy_mode().tracer.root  # type: ignore[union-attr]
        self._conditions.append(condition)
        with _disable_current_modes(), DisableTorchFunction():
            nodes = needed(condition.graph, [condition])
            real = dict(zip(condition.graph.find_nodes(op="placeholder"), self._arguments()))
            inputs = [node for node in nodes if node in real]
            (outcome,) = _harmless(root, inputs, nodes, [condition]).forward(*(real[node].detach() for node in inputs))
            self.taken.append(bool(outcome))
        return self.taken[-1]

    def on_number(self, number: torch.SymBool | torch.SymFloat) -> bool:
        """One that was read with `item()`, or is made from such."""
        tensor = tensor_behind(number)
        return bool(number.node.bool_()) if tensor is None else self.on_tensor(tensor)

    def lookahead(self, module: fx.GraphModule) -> fx.GraphModule | None:
        """It takes the module's arguments, and returns what `taken` would be for them, up to the first difference."""
        if not self.taken:
            return None
        inputs = list(module.graph.find_nodes(op="placeholder"))
        return _harmless(module, inputs, needed(module.graph, self._conditions), self._conditions)


def tensor_behind(number: Any) -> Tensor | None:
    """The graph's own form of a number that was read from tensors."""
    scalars = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Scalars)]
    is_traced = isinstance(number, torch.SymBool | torch.SymFloat) and number.node.expr.free_symbols
    return scalars[0].as_tensor(number) if scalars and is_traced else None


def as_scalar(number: Any, dtype: torch.dtype) -> Tensor:
    """`torch.full` would write into a tensor that belongs to no parameter, and so leave that one's piece."""
    tensor = tensor_behind(number)
    return torch.full((), number, dtype=dtype) if tensor is None else tensor.to(dtype, copy=True)


def _harmless(root: Any, inputs: list[fx.Node], nodes: list[fx.Node], results: list[fx.Node]) -> fx.GraphModule:
    """It works on copies of the arguments that it writes to. A kernel does not store those."""
    if any(map(is_draw, nodes)):
        raise NotImplementedError("the optimizer branches on a random number")
    module = subgraph(root, inputs, [node for node in nodes if node.op != "placeholder"], results)
    graph, changed = module.graph, changed_by(nodes)
    arguments = list(graph.find_nodes(op="placeholder"))
    for argument in arguments:
        if not changed.isdisjoint(memories(argument)):
            with graph.inserting_after(arguments[-1]):
                copy = graph.call_function(torch.ops.aten.clone.default)
            argument.replace_all_uses_with(copy)
            copy.args, copy.meta["val"] = (argument,), argument.meta["val"]
    module.recompile()
    return module
