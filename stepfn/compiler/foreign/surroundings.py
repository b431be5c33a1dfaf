"""What an optimizer's methods can read besides its own contents. A trace holds only while that stays as it was."""

import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...parts.optimizers import inner_optimizers

DEPTH = 3


def methods_of(optimizers: Sequence[Any]) -> list[types.FunctionType]:
    members = (getattr(item, "__func__", item) for kind in _kinds(optimizers) for item in vars(kind).values())
    return [inspect.unwrap(item) for item in members if isinstance(item, types.FunctionType)]


def watch(optimizers: Sequence[Any], params: Sequence[Tensor], sets: Sequence[Any]) -> Callable[[], Hashable]:
    """Sums up `sets`, the parameters' attributes, and the data among globals, closures and class attributes."""
    readers = [read for read in _readers(optimizers) if not _is_code(read())]
    attributes = [vars(param) for param in params]

    def summary() -> Hashable:
        marked = [(place, _summary(held)) for place, held in enumerate(attributes) if held]
        return (*[_summary(read()) for read in readers], *marked, *map(_summary, sets))

    return summary


def _kinds(optimizers: Sequence[Any]) -> list[type]:
    inner = [value for optimizer in optimizers for value in inner_optimizers(optimizer).values()]
    kinds = dict.fromkeys(kind for optimizer in (*optimizers, *inner) for kind in type(optimizer).__mro__[:-1])
    return [kind for kind in kinds if kind is not Optimizer]


def _readers(optimizers: Sequence[Any]) -> Iterator[Callable[[], Any]]:
    methods = [method for method in methods_of(optimizers) if method.__name__ != "__init__"]
    names = {name for method in methods for name in _names(method.__code__) if not name.startswith("__")}
    scopes = {id(method.__globals__): method.__globals__ for method in methods}.values()
    for scope in (*scopes, *map(vars, _kinds(optimizers))):
        yield from (partial(scope.get, name) for name in sorted(names & scope.keys()))
    for method in methods:
        yield from (partial(getattr, cell, "cell_contents") for cell in method.__closure__ or ())


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, types.CodeType) else ()


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType | property | classmethod)


def _summary(value: Any, depth: int = DEPTH) -> Any:
    if isinstance(value, int | float | str | None):
        return value
    if not depth or isinstance(value, Tensor) or _is_code(value):
        return id(value)
    if isinstance(value, set | frozenset):
        return frozenset(_summary(item, depth - 1) for item in value)
    if isinstance(value, list | tuple):
        return tuple(_summary(item, depth - 1) for item in value)
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {None: id(value)})
    return tuple((_summary(key, 0), _summary(item, depth - 1)) for key, item in items.items())
