"""All that some optimizers hold, in slots that are quick to read again, and twins of them with other values."""

import collections
import copy
import enum
import itertools
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .numbers import is_number
from .quick import Key, are_the_same, joined, picker
from .surroundings import Surroundings

IMMUTABLE = (type(None), int, float, str, bytes, slice, range, enum.Enum, torch.dtype, torch.device, torch.Size)
SEQUENCES = (list, collections.deque)


class Address(int):
    """In an outline, it stands for one of `Contents.opaque`."""


class Slot(NamedTuple):
    holder: Any  # a dict or a sequence
    key: Any
    name: Any  # the nearest key that is a string
    owner: int | None  # the parameter whose state it is part of


class Reading(NamedTuple):
    values: list[Any]  # of every slot
    tensors: Sequence[Tensor]  # each once
    numbers: Sequence[Any]  # those that vary, with tuples spread out
    surroundings: Hashable
    sharing: tuple[int, ...]  # if some slots hold the same tensor: for each slot with a tensor, which one


class Contents:
    """Numbers whose name is among `varying` may change without a new outline."""

    def __init__(self, optimizers: Sequence[Optimizer], params: Sequence[Tensor], varying: Collection[str]) -> None:
        self.optimizers, self.params = optimizers, params
        self.slots: list[Slot] = []
        self.opaque: list[Any] = []  # functions and the like, and the attributes of containers
        self._positions = {id(param): place for place, param in enumerate(params)}
        self._holders: list[Any] = []
        self._numbered: dict[int, int] = {}  # the containers, by `id`
        for optimizer in optimizers:
            self._visit(optimizer, None, None)
        self._take_stock()
        places = range(len(self.slots))
        self.tensors = [place for place in places if self._is_state(self._values[place])]
        self.numbers = [at for at in places if self.slots[at].name in varying and is_numeric(self._values[at])]
        changing = {*self.tensors, *self.numbers}
        self._fixed = [place for place in places if place not in changing]
        self._pickers = [picker(places) for places in (self._fixed, self.tensors, self.numbers)]
        self._constants = picker(self._fixed)(self._values)
        self.surroundings = Surroundings(optimizers, params, [item for item in self._values if isinstance(item, set)])
        self.outline = Key(
            (*map(self._describe, self._keys), *(self._describe(self._values[at], at in changing) for at in places))
        )

    def read(self) -> Reading | None:
        """`None` if something else has changed than a tensor or a number that varies."""
        values = self._read()
        if values is None:
            return None
        constants, tensors, numbers = (pick(values) for pick in self._pickers)
        if not (are_the_same(self._constants, constants) or all(map(_is_unchanged, self._constants, constants))):
            return None
        are_tensors = all(issubclass(kind, Tensor) for kind in set(map(type, tensors)))
        distinct = dict(zip(map(id, tensors), tensors))
        if not (are_tensors and distinct.keys().isdisjoint(self._positions)):
            return None
        if not set(map(type, numbers)) <= {int, float}:
            if not all(map(is_numeric, numbers)):
                return None
            numbers = spread(numbers)
        places = dict(zip(distinct, itertools.count())) if len(distinct) < len(tensors) else None
        sharing = () if places is None else tuple(places[id(tensor)] for tensor in tensors)
        return Reading(values, list(distinct.values()), numbers, self.surroundings(), sharing)

    def changed_names(self) -> set[str]:
        """Of the numbers that were taken to be constant, and are not."""
        fixed = ((self.slots[place], self._values[place]) for place in self._fixed)
        found = ((slot.name, old, _held(slot)) for slot, old in fixed if is_numeric(old))
        return {name for name, old, new in found if is_numeric(new) and not _is_unchanged(old, new)}

    def twin(self, values: Sequence[Any], params: Sequence[Tensor]) -> "Contents":
        """Those of new optimizers of the same classes, with `values` in their slots and `params` as their own."""
        made: dict[int, Any] = dict(zip(map(id, self.params), params))

        def counterpart(value: Any) -> Any:
            if isinstance(value, types.MethodType) and id(value.__self__) in self._numbered:
                return types.MethodType(value.__func__, counterpart(value.__self__))
            if id(value) not in made and id(value) in self._numbered:
                made[id(value)] = _emptied(value)
                made[id(_holder_of(value))] = _holder_of(made[id(value)])
            return made.get(id(value), value)

        twin = copy.copy(self)
        twin.optimizers, twin.params, twin.slots = list(map(counterpart, self.optimizers)), params, []
        for slot, value in zip(self.slots, values):
            holder, key = counterpart(slot.holder), counterpart(slot.key)
            holder[key] = counterpart(value)
            twin.slots.append(slot._replace(holder=holder, key=key))
        twin._holders = list(map(counterpart, self._holders))
        for item in made.values():
            if isinstance(item, Optimizer) and "step" in vars(item):  # a scheduler's wrapper steps the real one
                vars(item)["step"] = types.MethodType(type(item).step, item)
        twin._take_stock()
        return twin

    def changes(self) -> dict[int, Any] | None:
        """The slots that have been written to. `None` if one has come or gone."""
        values = self._read()
        if values is None:
            return None
        return {place: new for place, (old, new) in enumerate(zip(self._values, values)) if new is not old}

    def _take_stock(self) -> None:
        self._dicts = [holder for holder in self._holders if isinstance(holder, dict)]
        self._views = [holder.values() if isinstance(holder, dict) else holder for holder in self._holders]
        self._sizes, self._keys, self._values = list(map(len, self._views)), joined(self._dicts), joined(self._views)

    def _read(self) -> list[Any] | None:
        """The value of every slot, if the slots are the same."""
        is_intact = list(map(len, self._views)) == self._sizes and are_the_same(joined(self._dicts), self._keys)
        return joined(self._views) if is_intact else None

    def _visit(self, container: Any, name: Any, owner: int | None) -> None:
        holder = _holder_of(container)
        if holder is None or id(container) in self._numbered:
            return
        self._numbered[id(container)] = len(self._numbered)
        self._holders.append(holder)
        items = list(holder.items() if isinstance(holder, dict) else enumerate(holder))
        slots = [
            Slot(holder, key, key if isinstance(key, str) else name, self._positions.get(id(key), owner))
            for key, _ in items
        ]
        self.slots += slots
        for slot, (_, value) in zip(slots, items):
            self._visit(value, slot.name, slot.owner)

    def _is_state(self, value: Any) -> bool:
        return isinstance(value, Tensor) and id(value) not in self._positions

    def _describe(self, value: Any, changing: bool = False) -> Any:
        if changing:
            return Tensor if isinstance(value, Tensor) else len(spread([value]))
        if id(value) in self._numbered:
            self.opaque += [vars(value)] if isinstance(value, (dict, *SEQUENCES)) and hasattr(value, "__dict__") else []
            return type(value), self._numbered[id(value)], len(_holder_of(value))
        if id(value) in self._positions:
            return Tensor, self._positions[id(value)]
        if isinstance(value, tuple):
            return type(value), *map(self._describe_member, value)
        if isinstance(value, IMMUTABLE):
            return type(value), repr(value)
        if isinstance(value, set | frozenset) and all(isinstance(item, IMMUTABLE) for item in value):
            return frozenset(value)
        if callable(value) or isinstance(value, types.ModuleType | Tensor):
            self.opaque.append(value)
            return Address(id(value))
        raise NotImplementedError(f"the optimizer holds a {type(value).__name__}, whose changes cannot be followed")

    def _describe_member(self, value: Any) -> Any:
        if isinstance(value, Tensor) or _holder_of(value) is not None:
            raise NotImplementedError(f"the optimizer holds a {type(value).__name__} inside a tuple")
        return self._describe(value)


def is_numeric(value: Any) -> bool:
    if type(value) is tuple:
        return bool(value) and all(is_numeric(item) and type(item) is not tuple for item in value)
    return isinstance(value, int | float) and not isinstance(value, bool | enum.Enum)


def spread(values: Sequence[Any]) -> list[Any]:
    return joined(value if type(value) is tuple else (value,) for value in values)


def map_numbers(change: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map(change, value)) if type(value) is tuple else change(value)


def _is_unchanged(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and is_numeric(old) and is_numeric(new) and old == new)


def _held(slot: Slot) -> Any:
    try:
        return slot.holder[slot.key] if not isinstance(slot.holder, dict) else slot.holder.get(slot.key)
    except IndexError:
        return None


def _holder_of(value: Any) -> Any:
    """The dict or sequence that has its contents, if it is a container."""
    if is_number(value) or isinstance(value, (Tensor, nn.Module, types.ModuleType, *IMMUTABLE)):
        return None
    if isinstance(value, (dict, *SEQUENCES)):
        return value
    is_written_in_python = all(kind is object or "__module__" in vars(kind) for kind in type(value).__mro__)
    is_plain = is_written_in_python and not callable(value) and not type(value).__module__.startswith("random")
    return getattr(value, "__dict__", None) if is_plain or isinstance(value, Optimizer) else None


def _emptied(container: Any) -> Any:
    if isinstance(container, SEQUENCES):
        return copy.copy(container)
    if not isinstance(container, dict):
        return object.__new__(type(container))
    empty = copy.copy(container)
    empty.clear()
    return empty
