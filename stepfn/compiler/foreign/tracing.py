"""Tracing optimizers' own `step`, with the numbers that vary as one vector of inputs."""

import builtins
import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ...parts.optimizers import step_each
from ..patches import patched
from ..trace.tracing import Call, Trace, trace
from .contents import Contents, Reading, is_numeric, map_numbers
from .numbers import Number, Tape, is_number
from .quick import picker
from .surroundings import methods_of

# A vector has room for this many numbers, and this many more for each group.
ROOM, ROOM_FOR_A_GROUP = 32, 16
MATH = ("sqrt", "exp", "log", "log2", "log10", "log1p", "expm1", "tanh", "cos", "sin", "pow")


class Traced(NamedTuple):
    """The graph takes the parameters, their gradients, the state, the vector, the clip factor and the loss."""

    tape: Tape
    equal: list[Callable[..., Any]]  # for each input of the tape, what picks the numbers that it stands for
    graph: Trace | None = None  # `None` if this update makes or drops a slot, which is left to the real `step`
    vector: Sequence[int] = ()  # the tape's registers, as the graph takes them
    room: int = 0
    writes: Mapping[int, Any] = types.MappingProxyType({})  # by slot: numbers, or `RESULT` for the graph's next

    def registers(self, numbers: Sequence[Any]) -> list[Any] | None:
        inputs = [set(pick(numbers)) for pick in self.equal]
        return self.tape.run([values.pop() for values in inputs]) if set(map(len, inputs)) <= {1} else None


class MoreVary(BaseException):
    """Its argument names numbers that `step` writes to. It is no failure, so it passes the handlers of those."""


RESULT = object()


def trace_steps(contents: Contents, reading: Reading, grads: Sequence[Tensor | None], loss: Tensor) -> Traced:
    names = [contents.slots[at].name for at in contents.numbers for _ in optree.tree_leaves(reading.values[at])]
    equal: dict[Any, list[int]] = {}  # all parameters' counters are one input, for as long as they agree
    for place, (name, value) in enumerate(zip(names, reading.numbers)):
        equal.setdefault((name, type(value), value), []).append(place)
    tape = Tape([value for *_, value in equal])
    inputs = {place: number for number, places in zip(tape.inputs, equal.values()) for place in places}
    room = ROOM + ROOM_FOR_A_GROUP * sum(len(optimizer.param_groups) for optimizer in contents.optimizers)
    used: dict[int, Any] = {}
    writes: list[dict[int, Any] | None] = []

    def body(_: Any, params: Any, grads: Any, tensors: Any, vector: Tensor, factor: Tensor, loss: Tensor) -> list[Any]:
        def read(number: Number) -> Any:
            if number.place not in used:
                if len(used) == room:
                    raise NotImplementedError("the optimizer works out too many different numbers")
                used[number.place] = vector[len(used)].item()
            return used[number.place]

        tape.read, values, numbers = read, list(map(_fenced, reading.values)), map(inputs.get, range(len(inputs)))
        for place in contents.numbers:
            values[place] = map_numbers(lambda _: next(numbers), values[place])
        for place, tensor in zip(contents.tensors, tensors):
            values[place] = tensor
        twin = contents.twin(values, params)
        for param, grad, real in zip(params, grads, contents.params):
            vars(param).update(vars(real))
            param.grad = None if grad is None else (grad * factor).to(grad.dtype)
        with _following_numbers(twin.optimizers), _PlainCalls(read):
            step_each(twin.optimizers, loss)
        changes = twin.changes()
        writes.append(changes and _writes(contents, values, changes))
        return [changes[place] for place, value in (writes[0] or {}).items() if changes and value is RESULT]

    scalars = [torch.zeros(size, dtype=torch.float64, device="cpu") for size in (room, ())]
    state = (list(contents.params), list(grads), list(reading.tensors), *scalars, loss)
    try:
        graph = trace(Call(body, state), [], [], optree.tree_leaves(state), ())  # type: ignore[arg-type]
    except GuardOnDataDependentSymNode as error:
        raise NotImplementedError("the optimizer branches on a tensor's value") from error
    finally:
        tape.read = float
    if contents.surroundings() != reading.surroundings:
        raise NotImplementedError("the optimizer changes something that it does not hold")
    pickers = list(map(picker, equal.values()))
    if writes[0] is None:
        return Traced(tape, pickers)
    _refuse_what_would_differ(graph)
    return Traced(tape, pickers, graph, list(used), room, writes[0])


class _Fence:
    """Stands for a function or a module that an optimizer was given, whose reads and effects a trace would miss."""

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the optimizer uses a function or a module that it was given")

    __getattr__ = __call__


def _fenced(value: Any) -> Any:
    is_own = isinstance(value, type) or isinstance(getattr(value, "__self__", None), Optimizer)
    is_torchs = not isinstance(value, torch.nn.Module) and (getattr(value, "__module__", "") or "").startswith("torch")
    return _Fence() if callable(value) and not (is_own or is_torchs) else value


def _writes(contents: Contents, before: Sequence[Any], changes: dict[int, Any]) -> dict[int, Any] | None:
    varying, writes = set(contents.numbers), {}
    more = {contents.slots[at].name for at in changes if is_numeric(before[at]) and at not in varying}
    if more:
        raise MoreVary(more)
    for place, value in changes.items():
        if isinstance(value, Tensor | torch.SymFloat) and (place in varying or isinstance(before[place], Tensor)):
            writes[place] = RESULT
        elif place in varying and is_numeric(value):
            writes[place] = value
        else:  # a flag or a container
            return None
    return writes


def _refuse_what_would_differ(graph: Trace) -> None:
    if graph.effects.draws:
        raise NotImplementedError("the optimizer draws random numbers")
    for node in graph.module.graph.nodes:
        if node.op == "get_attr" and any(
            user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users
        ):
            raise NotImplementedError("the optimizer uses a tensor that it does not hold")
        if node.meta.get("unbacked_bindings") or getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            raise NotImplementedError(f"the optimizer needs the result of {node.target} on the host")


class _PlainCalls(TorchFunctionMode):
    """Hands torch traced floats for the numbers, and one call for each tensor of a multi-tensor one."""

    def __init__(self, read: Callable[[Number], Any]) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ == "data":
            raise NotImplementedError("the optimizer assigns to a tensor's `.data`")
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], optree.tree_map(lambda at: int(at) if is_number(at) else at, args[1]), *args[2:])
        given: Any = args, kwargs or {}
        args, kwargs = optree.tree_map(lambda leaf: self._read(leaf) if is_number(leaf) else leaf, given)
        if name.startswith("_foreach_"):
            return _one_by_one(name.removeprefix("_foreach_"), args, kwargs)
        if name == "__setitem__" and _fills_a_mask(*args):
            return args[0].masked_fill_(*args[1:])
        if name in ("tensor", "as_tensor") and any(isinstance(x, torch.SymFloat) for x in optree.tree_leaves(args[0])):
            return _tensor_of(args[0], {"dtype": torch.get_default_dtype(), **kwargs})
        return func(*args, **kwargs)


def _tensor_of(numbers: Any, options: dict[str, Any]) -> Tensor:
    if isinstance(numbers, list | tuple):
        return torch.stack([_tensor_of(item, options) for item in numbers])
    return torch.full((), numbers, **options)


def _fills_a_mask(tensor: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape
    return is_mask and not getattr(value, "ndim", 0)


def _one_by_one(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    length = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(
        name.rstrip("_"), name.rstrip("_")
    ) + "_" * name.endswith("_")
    if name.startswith("addc") and len(args) == 4:
        args, kwargs = args[:3], {"value": list(args[3]) if getattr(args[3], "ndim", 0) else args[3]}
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor if name.endswith("_") else torch, name)

    def nth(value: Any, index: int) -> Any:
        return value[index] if isinstance(value, list | tuple) else value

    return [
        function(*(nth(arg, index) for arg in args), **{key: nth(value, index) for key, value in kwargs.items()})
        for index in range(length)
    ]


def _lifted(plain: Callable[..., Any], of_tensors: Callable[..., Tensor]) -> Callable[..., Any]:
    """`plain`, for operands whose value it could not read."""

    def function(*operands: Any, **keywords: Any) -> Any:
        if any(isinstance(item, torch.SymFloat) or type(item).__name__ == "FakeTensor" for item in operands):
            wide = [item.tape.read(item) if is_number(item) else item for item in operands]
            wide = [x.double() if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float64) for x in wide]
            if len(wide) == 1 and plain in (max, min):
                return plain(*operands, **keywords)
            result = of_tensors(*wide)
            is_tensor = plain in (max, min) and any(isinstance(item, Tensor) for item in operands)
            return result.to(next(x.dtype for x in operands if isinstance(x, Tensor))) if is_tensor else result.item()
        number = next(filter(is_number, operands), None)
        return plain(*operands, **keywords) if number is None else number.tape.apply(plain, *operands)

    return function


class _LikeFloat(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, float | torch.SymFloat)

    def __call__(cls, *operands: Any) -> Any:
        return _lifted(float, lambda tensor: tensor)(*operands)


BUILT_IN = {
    "float": _LikeFloat("float", (float,), {}),
    "max": _lifted(builtins.max, lambda *tensors: functools.reduce(torch.maximum, tensors)),
    "min": _lifted(builtins.min, lambda *tensors: functools.reduce(torch.minimum, tensors)),
}


@contextlib.contextmanager
def _following_numbers(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """For ordinary values the replacements do what the originals do, so other threads lose nothing."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(torch.autograd.profiler, "record_function", lambda *_: contextlib.nullcontext()))
        for name in MATH:
            stack.enter_context(patched(math, name, _lifted(getattr(math, name), getattr(torch, name))))
        for scope in _scopes(optimizers):
            for name in BUILT_IN.keys() - scope.keys():
                scope[name] = BUILT_IN[name]
                stack.callback(scope.pop, name)
        yield


def _scopes(optimizers: Sequence[Any]) -> list[dict[str, Any]]:
    """The globals of the optimizers' classes, and of the helpers that those import from their own package."""
    methods = methods_of(optimizers)
    if any({"random", "time"}.intersection(method.__code__.co_names) for method in methods):
        raise NotImplementedError("the optimizer uses Python's or numpy's random numbers, or the time")
    scopes = {method.__globals__["__name__"]: method.__globals__ for method in methods}
    packages = {name.partition(".")[0] for name in scopes} - {"torch"}
    helpers = [item for scope in scopes.values() for item in scope.values() if isinstance(item, types.FunctionType)]
    scopes |= {
        item.__globals__["__name__"]: item.__globals__
        for item in map(inspect.unwrap, helpers)
        if _package(item) in packages
    }
    return list(scopes.values())


def _package(function: Any) -> str | None:
    return function.__globals__["__name__"].partition(".")[0] if isinstance(function, types.FunctionType) else None
