"""Tracing optimizers' own `step`, with the numbers that vary as one vector of inputs."""

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.optim import Optimizer

from ...parts.optimizers import step_each
from ..bodies import FlatMean
from ..trace.tracing import Call, Trace, trace
from .branches import Branches
from .calls import PlainCalls
from .contents import Contents, Reading, is_numeric, map_numbers, spread
from .functions import following_numbers, is_a_formula
from .memory import drop_what_is_unused, settle_names
from .numbers import Formulas, Number, Tape, is_number
from .pieces import FREE, SHARED, Owner
from .quick import picker
from .runner import Schedule, schedule

# A vector has room for this many numbers, and this many more for each group.
ROOM, ROOM_FOR_A_GROUP = 32, 16


class Update(NamedTuple):
    pieces: Schedule
    assemble: Callable[[list[Any], list[Any]], Any]
    changed: Sequence[int]
    writes: Mapping[int, Any]  # by slot: numbers and registers, or `RESULT` for the graph's next


class Register(int):
    """The place of a number that the formulas work out."""


class Traced(NamedTuple):
    """Its graphs take the parameters, their gradients, the state, the vector, the clip factor and the loss."""

    formulas: Formulas
    equal: list[Callable[..., Any]]  # for each input of the formulas, what picks the numbers that it stands for
    vector: Sequence[int]  # the registers, as the graphs take them
    room: int
    taken: list[bool]  # the way that each branch on a tensor went
    lookahead: Schedule | None
    update: Update | None = None  # `None` if it makes or drops a slot, which is left to the real `step`

    def registers(self, numbers: Sequence[Any]) -> list[Any] | None:
        inputs = [set(pick(numbers)) for pick in self.equal]
        return self.formulas.run([values.pop() for values in inputs]) if set(map(len, inputs)) <= {1} else None


class MoreVary(BaseException):
    """Its argument names numbers that `step` writes to. It is no failure, so it passes the handlers of those."""


RESULT = ...


class _Numbers:
    """Those that vary: the tape's inputs, and which of its registers the graph reads from its vector."""

    def __init__(self, contents: Contents, reading: Reading) -> None:
        names = [contents.slots[at].name for at in contents.numbers for _ in spread([reading.values[at]])]
        equal: dict[Any, list[int]] = {}  # all parameters' counters are one input, for as long as they agree
        for place, (name, value) in enumerate(zip(names, reading.numbers)):
            equal.setdefault((name, type(value), value), []).append(place)
        self.tape, self.pickers = Tape([value for *_, value in equal]), list(map(picker, equal.values()))
        inputs = {place: number for number, places in zip(self.tape.inputs, equal.values()) for place in places}
        self.inputs = [inputs[place] for place in range(len(inputs))]
        self.room = ROOM + ROOM_FOR_A_GROUP * sum(len(optimizer.param_groups) for optimizer in contents.optimizers)
        self.vector: Any = None  # the graph's argument
        self.used: list[Number] = []
        self._read: dict[int, Any] = {}

    def read(self, number: Number) -> Any:
        if number.place not in self._read:
            if len(self.used) == self.room:
                raise NotImplementedError("the optimizer works out too many different numbers")
            self._read[number.place] = self.vector[len(self.used)].item()
            self.used.append(number)
        return self._read[number.place]


def trace_steps(
    contents: Contents, reading: Reading, window: FlatMean, factor: Callable[[], Tensor], blends: bool = True
) -> Traced:
    """`factor` gives the real one, for a branch. If it `blends`, `max` of a tensor and a number is no branch."""
    numbers = _Numbers(contents, reading)
    branches = Branches(
        lambda: [*leaves[:-3], as_vector([item.value for item in numbers.used], numbers.room), factor(), window.loss]
    )
    calls = PlainCalls(numbers.read, branches)
    blended: list[Tensor] = []
    changes: Any = None
    writes: dict[int, Any] | None = None

    def body(_: Any, params: Any, grads: Any, tensors: Any, vector: Tensor, factor: Tensor, loss: Tensor) -> list[Any]:
        nonlocal changes, writes
        numbers.vector, numbers.tape.read = vector, numbers.read
        values = _stand_ins(contents, reading, numbers.inputs, tensors)
        twin = contents.twin(values, params)
        for param, grad, real in zip(params, grads, contents.params):
            vars(param).update(vars(real))
            param.grad = None if grad is None else (grad * factor).to(grad.dtype)
        with following_numbers(twin.optimizers, branches, blended if blends else None), calls:
            step_each(twin.optimizers, loss)
        changes = twin.changes()
        writes = changes and _writes(contents, values, changes)
        return [changes[place] for place, value in (writes or {}).items() if value is RESULT]

    scalars = [torch.zeros(size, dtype=torch.float64, device="cpu") for size in (numbers.room, ())]
    state: Any = (list(contents.params), list(window.grads), list(reading.tensors), *scalars, window.loss)
    leaves: list[Tensor] = optree.tree_leaves(state)
    try:
        graph = trace(Call(body, state), [], [], leaves, ())
    except GuardOnDataDependentSymNode as error:
        raise NotImplementedError("the optimizer needs a tensor's value as a size or in Python's own code") from error
    finally:
        numbers.tape.read, numbers.vector = float, None
    if contents.surroundings() != reading.surroundings:
        raise NotImplementedError("the optimizer changes something that it does not hold")
    if not set(map(id, blended)).isdisjoint(map(id, (changes or {}).values())):  # it is kept, so its type matters
        return trace_steps(contents, reading, window, factor, blends=False)
    if writes is not None or branches.taken:
        settle_names(graph.module.graph)
    vector, ahead = [number.place for number in numbers.used], branches.lookahead(graph.module)
    owners = _owners(contents, reading, window)
    lookahead = None if ahead is None else schedule(ahead.graph, owners)
    traced = Traced(numbers.tape.formulas, numbers.pickers, vector, numbers.room, branches.taken, lookahead)
    if writes is None:
        return traced
    _refuse_what_would_differ(graph)
    calls.refuse_inexact_copies(graph.module.graph)
    if branches.taken:
        drop_what_is_unused(graph.module.graph)
    pieces = schedule(graph.module.graph, owners)
    return traced._replace(update=Update(pieces, graph.assemble, graph.effects.changed, writes))


def _owners(contents: Contents, reading: Reading, window: FlatMean) -> list[Owner]:
    owner_of = {id(reading.values[place]): contents.slots[place].owner for place in contents.tensors}
    held = [SHARED if (owner := owner_of[id(tensor)]) is None else owner for tensor in reading.tensors]
    with_gradients = [place for place, grad in enumerate(window.grads) if grad is not None]
    return [*range(len(window.grads)), *with_gradients, *held, FREE, FREE, FREE]


def _stand_ins(contents: Contents, reading: Reading, numbers: Sequence[Number], tensors: Sequence[Tensor]) -> list[Any]:
    """For the value of every slot."""
    values, upcoming = list(map(_fenced, reading.values)), iter(numbers)
    for place in contents.numbers:
        values[place] = map_numbers(lambda _: next(upcoming), values[place])
    for place, which in zip(contents.tensors, reading.sharing or range(len(tensors))):
        values[place] = tensors[which]
    return values


def as_vector(numbers: Sequence[Any], room: int) -> Tensor:
    return torch.frombuffer(array.array("d", [*numbers, *[0.0] * (room - len(numbers))]), dtype=torch.float64)


class _Fence:
    """Stands for a function or a module that an optimizer was given, whose reads and effects a trace would miss."""

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the optimizer uses a function or a module that it was given")

    __getattr__ = __call__


def _fenced(value: Any) -> Any:
    is_own = isinstance(value, type) or isinstance(getattr(value, "__self__", None), Optimizer)
    is_torchs = not isinstance(value, torch.nn.Module) and (getattr(value, "__module__", "") or "").startswith("torch")
    return _Fence() if callable(value) and not (is_own or is_torchs or is_a_formula(value)) else value


def _writes(contents: Contents, before: Sequence[Any], changes: dict[int, Any]) -> dict[int, Any] | None:
    varying, writes = set(contents.numbers), {}
    more = {contents.slots[at].name for at in changes if is_numeric(before[at]) and at not in varying}
    if more:
        raise MoreVary(more)
    for place, value in changes.items():
        if isinstance(value, Tensor | torch.SymFloat) and (place in varying or isinstance(before[place], Tensor)):
            writes[place] = RESULT
        elif place in varying and is_numeric(value):
            writes[place] = map_numbers(lambda item: Register(item.place) if is_number(item) else item, value)
        else:  # a flag or a container
            return None
    return writes


def _refuse_what_would_differ(graph: Trace) -> None:
    for node in graph.module.graph.nodes:
        if node.op == "get_attr" and any(
            user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users
        ):
            raise NotImplementedError("the optimizer uses a tensor that it does not hold")
        if node.meta.get("unbacked_bindings") or getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            raise NotImplementedError(f"the optimizer needs the result of {node.target} on the host")
