"""What an optimizer's methods can read besides its own contents. A trace holds only while that stays as it was."""

import inspect
import operator
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...core.bytecode import loaded_names
from ...parts.peculiar import inner_optimizers
from .quick import Key, are_the_same, joined

DEPTH = 3


def methods_of(optimizers: Sequence[Any]) -> list[types.FunctionType]:
    members = (getattr(item, "__func__", item) for kind in _kinds(optimizers) for item in vars(kind).values())
    return [inspect.unwrap(item) for item in members if isinstance(item, types.FunctionType)]


class Surroundings:
    """Sums up `sets`, the parameters' attributes, and the data among globals, closures and class attributes."""

    def __init__(self, optimizers: Sequence[Any], params: Sequence[Tensor], sets: Sequence[Any]) -> None:
        self._readers = [read for read in _readers(optimizers) if not _is_code(read())]
        self._attributes, self._sets = [vars(param) for param in params], sets
        self._sum_up()

    def __call__(self) -> Hashable:
        if self._sizes != list(map(len, self._views)) or not are_the_same(self._parts, self._read()):
            self._sum_up()
        return self._summary

    def _sum_up(self) -> None:
        """The summary stands for as long as every container that went into it holds the same objects."""
        self._views: list[Collection[Any]] = []
        self._objects: list[Any] = []
        marked = [(place, found) for place, held in enumerate(self._attributes) if (found := self._describe(held))]
        values = (*map(operator.call, self._readers), *self._sets)
        self._summary = Key((*map(self._describe, values), *marked))
        self._sizes, self._filled = list(map(len, self._views)), list(filter(None, self._views))
        self._parts = self._read()

    def _read(self) -> list[Any]:
        return joined((map(operator.call, self._readers), map(vars, self._objects), *self._filled))

    def _describe(self, value: Any, depth: int = DEPTH) -> Any:
        if isinstance(value, int | float | str | None):
            return value
        if not depth or isinstance(value, Tensor) or _is_code(value):
            return id(value)
        if isinstance(value, set | frozenset | list | tuple):
            self._views += [value] if isinstance(value, set | list) else []
            items = (self._describe(item, depth - 1) for item in value)
            return tuple(items) if isinstance(value, list | tuple) else frozenset(items)
        if not isinstance(value, dict):
            if not hasattr(value, "__dict__"):
                return id(value)
            self._objects.append(value)
            value = vars(value)
        self._views += [value, value.values()] if value else [value]
        return tuple((self._describe(key, 0), self._describe(item, depth - 1)) for key, item in value.items())


def _kinds(optimizers: Sequence[Any]) -> list[type]:
    inner = [value for optimizer in optimizers for value in inner_optimizers(optimizer).values()]
    kinds = dict.fromkeys(kind for optimizer in (*optimizers, *inner) for kind in type(optimizer).__mro__[:-1])
    return [kind for kind in kinds if kind is not Optimizer]


def _readers(optimizers: Sequence[Any]) -> Iterator[Callable[[], Any]]:
    methods = [method for method in methods_of(optimizers) if method.__name__ != "__init__"]
    names = {name for method in methods for _, name in loaded_names(method.__code__) if not name.startswith("__")}
    scopes = {id(method.__globals__): method.__globals__ for method in methods}.values()
    for scope in (*scopes, *map(vars, _kinds(optimizers))):
        yield from (partial(scope.get, name) for name in sorted(names & scope.keys()))
    for method in methods:
        yield from (partial(getattr, cell, "cell_contents") for cell in method.__closure__ or ())


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType | property | classmethod)
