"""An optimizer's calls of torch, in forms that can be traced and cut."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ..trace.tracing import latest_node, memory_of
from .branches import Branches, as_scalar
from .memory import memories
from .numbers import Number, is_number


class PlainCalls(TorchFunctionMode):
    """Hands torch traced floats for the numbers, and one call for each tensor of a multi-tensor one."""

    def __init__(self, read: Callable[[Number], Any], branches: Branches) -> None:
        super().__init__()
        self._read, self._branches = read, branches
        self._assignments: list[fx.Node] = []
        self._rounds_factors = _rounds_factors()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ == "data":
            return self._assign(*args)
        if name in ("__bool__", "is_nonzero") and getattr(args[0], "constant", None) is None:
            return self._branches.on_tensor(args[0])
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], optree.tree_map(lambda at: int(at) if is_number(at) else at, args[1]), *args[2:])
        given: Any = args, kwargs or {}
        args, kwargs = optree.tree_map(lambda leaf: self._read(leaf) if is_number(leaf) else leaf, given)
        if name == "item":  # the tensor that stands for the number must have no dimensions
            return args[0].reshape(()).item() if args[0].ndim else func(*args)
        if name == "allclose":
            return self._branches.on_tensor(torch.isclose(*args, **kwargs).all())
        if name.startswith("_foreach_"):
            return _one_by_one(name.removeprefix("_foreach_"), args, kwargs, self._rounds_factors)
        if name == "__setitem__" and _fills_a_mask(*args):
            return args[0].masked_fill_(*args[1:])
        if name in ("tensor", "as_tensor") and any(isinstance(x, torch.SymFloat) for x in optree.tree_leaves(args[0])):
            return _tensor_of(args[0], kwargs.get("dtype") or torch.get_default_dtype())
        return func(*args, **kwargs)

    def _assign(self, tensor: Tensor, value: Tensor) -> None:
        """`tensor.data = value`, as a copy."""
        old, new = ((item.dtype, item.shape, item.stride()) for item in (tensor, value))
        is_in_place = memory_of(tensor) == memory_of(value)
        if old != new or (is_in_place and tensor.storage_offset() != value.storage_offset()):
            raise NotImplementedError("the optimizer gives a tensor `.data` of another shape, layout or dtype")
        if not is_in_place:
            with torch.no_grad():
                tensor.copy_(value)
            self._assignments.append(latest_node())

    def refuse_inexact_copies(self, graph: fx.Graph) -> None:
        """A copy does for an assignment if nothing else goes on using the old memory, or the new."""
        place_of = {node: place for place, node in enumerate(graph.nodes)}
        for copy in self._assignments:
            tensor, involved = copy.args[0], memories(*copy.all_input_nodes)
            earlier = [node for node, place in place_of.items() if place < place_of[copy] and node is not tensor]
            for node in (node for node in earlier if not involved.isdisjoint(memories(node))):
                if node.op == "placeholder" or any(place_of[user] > place_of[copy] for user in node.users):
                    raise NotImplementedError("the optimizer assigns to `.data` of memory that it goes on using")


def _tensor_of(numbers: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(numbers, list | tuple):
        return torch.stack([_tensor_of(item, dtype) for item in numbers])
    return as_scalar(numbers, dtype)


def _fills_a_mask(tensor: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape
    return is_mask and not getattr(value, "ndim", 0)


def _rounds_factors() -> bool:
    """Whether `_foreach_mul_` first rounds a number to its tensors' 16 bits, which `mul_` does not."""
    many, one = (torch.full((1,), 1.5, dtype=torch.bfloat16, device="cpu") for _ in range(2))
    torch._foreach_mul_([many], 1.0035)
    return not many.equal(one.mul_(1.0035))


def _times_rounded_(tensor: Tensor, factor: Any) -> Tensor:
    is_rounded = tensor.dtype in (torch.bfloat16, torch.float16) and not isinstance(factor, Tensor)
    return tensor.mul_(as_scalar(factor, tensor.dtype) if is_rounded else factor)


def _one_by_one(name: str, args: Sequence[Any], kwargs: dict[str, Any], rounds_factors: bool) -> Any:
    length = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(
        name.rstrip("_"), name.rstrip("_")
    ) + "_" * name.endswith("_")
    if name.startswith("addc") and len(args) == 4:
        args, kwargs = args[:3], {"value": list(args[3]) if getattr(args[3], "ndim", 0) else args[3]}
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor if name.endswith("_") else torch, name)
    function = _times_rounded_ if name == "mul_" and rounds_factors else function

    def nth(value: Any, index: int) -> Any:
        return value[index] if isinstance(value, list | tuple) else value

    return [
        function(*(nth(arg, index) for arg in args), **{key: nth(value, index) for key, value in kwargs.items()})
        for index in range(length)
    ]
