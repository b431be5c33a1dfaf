"""The device only ever repeats the loss's first run in Python. This runs it again, to see whether that is right.

A tensor is known by the call that made it, and a call by its function and its arguments. So two runs compute the same
if their results, and their edits of the weights, are known alike. A later run needs no device: each call that the first
has made gives it placeholders.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.trees import CONSTANTS, leaves_of, map_leaves, map_tensors
from . import host
from .inputs import tensors_of
from .tracer import METADATA, VIEWS, edited_by, is_poptorchs, name_of

DRAWS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("normal", "normal_", "uniform_", "bernoulli", "bernoulli_"),
}
TAKE_A_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class Differs(Exception):
    """A later run computes something that the first did not."""


@dataclasses.dataclass
class Memory:
    """What a tensor shares with its views."""

    run: int | None  # that made it, unless it is the model's
    varies: bool  # with the arguments, the training or the device's random stream
    edit: int | None = None  # the latest call that wrote to it


class Known(NamedTuple):
    tensor: Tensor  # kept, so that no `id` is used twice
    real: Tensor  # the device's, for which that may be a placeholder
    origin: Hashable
    memory: Memory


class Call(NamedTuple):
    number: int
    result: Any
    places: Mapping[int, int]  # of the tensors among the arguments, by `id`, since it may return one


class Runs(TorchFunctionMode):
    """`twins` maps the `id` of each of the model's tensors to the device's, of which `trained` get gradients."""

    def __init__(self, twins: Mapping[int, Tensor], trained: Iterable[Tensor]) -> None:
        super().__init__()
        self._run = -1
        self._outcome = ""
        self._calls: dict[Hashable, Call] = {}
        self._known: dict[int, Known] = {}
        varying = set(map(id, trained))
        for own, twin in twins.items():
            self._known[own] = self._known[id(twin)] = Known(twin, twin, own, Memory(None, id(twin) in varying))
        self._weights = [self._known[own].memory for own in twins]

    def run(self, loss: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor]) -> Any:
        """`loss(inputs)`. Every run but the first may raise `Differs`."""
        self._run += 1
        for memory in self._weights:
            memory.edit = None
        given = [self._note(tensor, f"input {at}", Memory(self._run, True)) for at, tensor in enumerate(inputs)]
        with self:
            result = loss(given)
        constants = [leaf for leaf in leaves_of(result) if isinstance(leaf, CONSTANTS)]
        outcome = self._describe((tensors_of(result), constants, [memory.edit for memory in self._weights]))
        if self._run and outcome != self._outcome:
            raise Differs("its results, or its edits of the model's tensors, are not those of the first run")
        self._outcome = outcome
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in METADATA:
            return self._execute(func, args, kwargs)
        tensors = tensors_of((args, kwargs))
        if self._run and not tensors and is_poptorchs(func):  # such as the start of a stage
            return None
        key = (func, torch.is_grad_enabled(), self._describe((args, kwargs)))
        sources = self._memories(_operands(name, tensors))
        varies = any(memory.varies for memory in sources)
        call = self._calls.get(key) if self._run else None
        if call is None:
            if self._run and varies:
                raise Differs(f"the first run made no such call of `{name}`")
            result = self._execute(func, args, kwargs)
            if not any(map(self._is_on_device, (*tensors, *tensors_of(result)))):
                return result  # the host's work is done in every run
            number = self._calls[key].number if key in self._calls else len(self._calls)
            places = {id(self._real(tensor)): at for at, tensor in enumerate(tensors)}
            call = self._calls[key] = Call(number, result, places)
        varies = varies or name in DRAWS
        for memory in self._memories(edited_by(name, args, kwargs)):
            memory.edit, memory.varies = call.number, memory.varies or varies
        return self._result(call, tensors, sources[0] if name in VIEWS and len(sources) == 1 else None, varies)

    def _execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_tensors(self._real, (args, kwargs)) if self._run else (args, kwargs)
        return func(*args, **kwargs)

    def _result(self, call: Call, arguments: list[Tensor], base: Memory | None, varies: bool) -> Any:
        places = itertools.count()

        def answer(real: Tensor) -> Tensor:
            origin: Hashable = (call.number, next(places))
            if id(real) in call.places:
                return arguments[call.places[id(real)]] if self._run else real
            if not host.is_traced(real):
                return real
            origin = self._known[id(real)].origin if id(real) in self._known else origin
            return self._note(real, origin, base or Memory(self._run, varies))

        return map_tensors(answer, call.result)

    def _note(self, real: Tensor, origin: Hashable, memory: Memory) -> Tensor:
        tensor = host.placeholder(real) if self._run else real
        self._known.setdefault(id(tensor), Known(tensor, real, origin, memory))
        return tensor

    def _describe(self, tree: Any) -> str:
        return repr(map_leaves(self._describe_leaf, tree))

    def _describe_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return type(leaf) if callable(leaf) else leaf
        if not self._is_on_device(leaf):
            return host.sample(leaf)
        *_, origin, memory = self._look_up(leaf)
        is_left_over = memory.varies and memory.run not in (None, self._run)
        return origin, memory.edit, is_left_over

    def _memories(self, tensors: list[Tensor]) -> list[Memory]:
        return [self._look_up(tensor).memory for tensor in tensors if self._is_on_device(tensor)]

    def _look_up(self, tensor: Tensor) -> Known:
        """One that no call was seen to make, as by `nn.Parameter`, is known by its shape."""
        if id(tensor) not in self._known:
            self._known[id(tensor)] = Known(tensor, tensor, host.peek(tensor, "shape"), Memory(self._run, False))
        return self._known[id(tensor)]

    def _real(self, tensor: Tensor) -> Tensor:
        return self._known[id(tensor)].real if id(tensor) in self._known else tensor

    def _is_on_device(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known or host.is_traced(tensor)


def _operands(name: str, tensors: list[Tensor]) -> list[Tensor]:
    """Those whose values matter, and not only their sizes and dtypes."""
    if name.startswith("new_") or name.endswith("_like"):
        return tensors[1:]
    return tensors[:1] if name in TAKE_A_TEMPLATE else tensors
