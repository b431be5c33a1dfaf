"""Tracing a function of tensors, backward and in-place updates included, into one graph of ATen operations."""

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, fx
from torch._C import _current_graph_task_id
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from .draws import draws
from .scalars import BeforeAutograd, Scalars, drop_scalar_reads
from .stand_ins import StandIns

# In a traced module's `meta`: the outputs that no user gets, and whose memory the next run may reuse.
PRIVATE = "private_outputs"
EDITS = "stepfn_edits"
# Their CUDA kernels wait for a result on the host.
READING = re.compile("ctc_loss|linalg_(check_errors|eig|svd)|_local_scalar_dense|assert_scalar")


_inner: list[None] = []  # not for each thread, since autograd has its own


class Call(NamedTuple):
    """`body(inputs, *state)`, where `inputs` are the loss graph's and `state` is a tree of tensors."""

    body: Callable[..., Any]
    state: tuple[Any, ...]


class NotYet(Exception):
    """This call cannot be traced, for a reason that passes or that the eager path reports better."""


class Rewrite:
    """Replaces some operations as they are traced."""

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of `op`, or `NotImplemented` to leave it alone."""
        raise NotImplementedError

    def keep_alive(self) -> list[Tensor]:
        """Results that must be computed though nothing uses them."""
        return []


class Effects(NamedTuple):
    """What a program does besides returning. The numbers are places among the inputs and the state."""

    changed: Sequence[int] = ()
    edited: Sequence[int] = ()  # of those, by the forward pass
    draws: bool = False
    on_host: str | None = None  # an operation that a CUDA graph would not repeat


class Observer(Rewrite):
    """Versions would miss writes through `.data`, and batch norm's."""

    def __init__(self) -> None:
        self._written: dict[int, bool] = {}  # whether before backward, by memory
        self._forward, self._draws = True, False

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._forward &= bool(_inner) or not in_backward()
        self._draws |= draws(op, args, kwargs)
        given = {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}
        tracks = given.get("training", given.get("train", True))
        for argument in op._schema.arguments:
            if argument.is_write or (tracks and argument.name in ("running_mean", "running_var")):
                for tensor in optree.tree_leaves(given.get(argument.name, ())):
                    self._written.setdefault(memory_of(tensor), self._forward)
                    vars(tensor.untyped_storage())[EDITS] = edits(tensor) + 1
        return NotImplemented

    def effects(self, fakes: list[Any]) -> Effects:
        found = [self._written.get(memory_of(fake)) if isinstance(fake, Tensor) else None for fake in fakes]
        changed = [index for index, early in enumerate(found) if early is not None]
        return Effects(changed, [index for index in changed if found[index]], self._draws)


class Wiring(NamedTuple):
    """All of a trace that running its compiled form needs. It can be pickled."""

    used: list[int]
    written: list[int]
    effects: Effects
    assemble: Callable[[list[Any], list[Any]], Any]
    sizes_fit: Callable[[Sequence[Any]], bool] | None


class Trace(NamedTuple):
    module: fx.GraphModule
    arguments: list[Any]  # stand-ins for the module's arguments
    used: list[int]  # where those arguments are among the inputs and the state
    written: list[int]  # which of the inputs and the state are changed in place, as autograd would see
    effects: Effects
    assemble: Callable[[list[Any], list[Any]], Any]  # the body's result, from the module's outputs
    size_guard: Callable[[], Any]  # to be called after compiling, which may assume more about the sizes

    def wiring(self) -> Wiring:
        """To be called after compiling."""
        return Wiring(self.used, self.written, self.effects, self.assemble, self.size_guard())


def trace(
    call: Call, inputs: Sequence[Any], examples: Sequence[Any], state: list[Tensor], rewrites: Sequence[Rewrite]
) -> Trace:
    mode = FakeTensorMode(shape_env=ShapeEnv(specialize_zero_one=True), allow_non_fake_inputs=True)
    stand_ins = StandIns(mode, inputs, examples)
    fakes: list[Any] = [*stand_ins.inputs, *(stand_ins.tensor(tensor, tensor) for tensor in state)]
    fake_of = dict(zip(map(id, state), fakes[len(inputs) :]))
    fake_state: Any = optree.tree_map(lambda tensor: fake_of[id(tensor)], call.state)  # type: ignore[arg-type]
    used = [index for index, fake in enumerate(fakes) if fake is not None]
    layouts: list[Any] = []
    observer = Observer()

    def flat(*_: Any) -> list[Any]:
        scalars = Scalars(stand_ins.integers)
        with Rewriting((observer, *rewrites)), scalars, BeforeAutograd(scalars):
            result = call.body(fakes[: len(inputs)], *fake_state)
            outputs, assemble = flatten_result(result, fakes, scalars.as_tensor)
        hidden = set(map(id, getattr(result, "private", ())))
        layouts.extend([assemble, {index for index, output in enumerate(outputs) if id(output) in hidden}])
        return [*outputs, *(tensor for rewrite in rewrites for tensor in rewrite.keep_alive())]

    with compile_lock, mode, enable_python_dispatcher():
        module = make_fx(flat, _allow_non_fake_inputs=True)(*(fakes[index] for index in used))
        arguments = [fakes[index].detach() if isinstance(fakes[index], Tensor) else fakes[index] for index in used]
    drop_scalar_reads(module)
    module.meta[PRIVATE] = layouts[1]
    written = [index for index in used if isinstance(fakes[index], Tensor) and fakes[index]._version]
    _refuse_shared_memory([*inputs, *state], written)
    effects = observer.effects(fakes)._replace(on_host=next(map(str, _host_operations(module)), None))
    return Trace(module, arguments, used, written, effects, layouts[0], stand_ins.size_guard)


def _host_operations(module: fx.GraphModule) -> Iterator[Any]:
    """Those that read from the device, work on another one, or may run any Python."""
    values = {node: node.meta.get("val") for node in module.graph.nodes}
    on_gpu = any(isinstance(value, Tensor) and not value.is_cpu for value in values.values())
    for node, value in values.items():
        op = node.target
        if isinstance(op, torch._ops.HigherOrderOperator):
            yield from () if re.search("triton|flex_attention", op.name()) else [op]
        elif isinstance(op, torch._ops.OpOverload):
            is_apart = on_gpu and isinstance(value, Tensor) and value.is_cpu
            is_apart = is_apart and (value.ndim or node.all_input_nodes or draws(op, node.args, node.kwargs))
            reads = node.meta.get("unbacked_bindings") or READING.search(op.name())
            if (is_apart and not _is_constant(node)) or reads or op.namespace not in ("aten", "prim", "prims"):
                yield op


def _is_constant(node: fx.Node) -> bool:
    """A number written as a tensor, which the compiler puts into its kernels."""
    return node.target is torch.ops.aten.lift_fresh_copy.default and not node.meta["val"].ndim


class Rewriting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rewrites = rewrites

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An error while C++ asks a tensor for its device would abort the process.
        if isinstance(op, torch._ops.OpOverload) and op.namespace != "prim":
            for rewrite in self._rewrites:
                result = rewrite(op, args, kwargs or {})
                if result is not NotImplemented:
                    return result
        return op(*args, **(kwargs or {}))


def flatten_result(result: Any, fakes: list[Any], as_tensor: Any = None) -> tuple[list[Any], Any]:
    """The graph's outputs, and a function that rebuilds `result` from them and from the real arguments."""
    leaves, structure = optree.tree_flatten(result)
    outputs: list[Any] = []
    constants: list[Any] = []
    # Each leaf is picked from the arguments, the constants and the outputs, laid end to end. Nothing is made twice.
    places = {id(fake): ("arguments", index) for index, fake in enumerate(fakes)}
    numbers = []
    for leaf in leaves:
        if id(leaf) in places:
            continue
        if isinstance(leaf, (int, float, str, torch.dtype, torch.device)):
            places[id(leaf)] = ("constants", len(constants))
            constants.append(leaf)
            continue
        places[id(leaf)] = ("outputs", len(outputs))
        if isinstance(leaf, (torch.SymFloat, torch.SymBool)):
            numbers.append(len(outputs))
            leaf = as_tensor(leaf)
        if not isinstance(leaf, (Tensor, torch.SymInt)):
            raise NotImplementedError(f"a graph cannot return a {type(leaf).__name__}")
        outputs.append(leaf)
    starts = {"arguments": 0, "constants": len(fakes), "outputs": len(fakes) + len(constants)}
    picks = [starts[source] + index for source, index in (places[id(leaf)] for leaf in leaves)]
    return outputs, partial(_assemble, structure, picks, constants, numbers)


def _assemble(
    structure: Any, picks: list[int], constants: list[Any], numbers: list[int], results: list[Any], arguments: list[Any]
) -> Any:
    for index in numbers:
        results[index] = results[index].item()
    values = arguments + constants + results
    return structure.unflatten([values[index] for index in picks])


def inner_gradients(*args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad` inside a loss, whose forward pass goes on afterwards."""
    _inner.append(None)
    try:
        return torch.autograd.grad(*args, **kwargs)
    finally:
        _inner.pop()


def latest_node() -> fx.Node:
    return next(iter(reversed(get_proxy_mode().tracer.graph.nodes)))  # type: ignore[union-attr,no-any-return]


def in_backward() -> bool:
    return _current_graph_task_id() >= 0


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their memory, for as long as one of them lives."""
    address: int = tensor.untyped_storage()._cdata
    return address


def edits(tensor: Tensor) -> int:
    """How often the trace has written to its memory so far. Unlike a version it sees `.data`, and inference tensors."""
    count: int = vars(tensor.untyped_storage()).get(EDITS, 0)
    return count


def _refuse_shared_memory(values: list[Any], written: list[int]) -> None:
    """The compiler takes its inputs to be separate, and could read one after writing to the other."""
    addresses = [memory_of(value) if isinstance(value, Tensor) else None for value in values]
    users = collections.Counter(addresses)
    if any(users[addresses[index]] > 1 for index in written):
        raise NotImplementedError("a tensor that is changed in place shares its memory with another")
