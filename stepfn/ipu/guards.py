"""Python state that a compiled program has frozen, and whether it is still as it was.

The search starts at the model and the loss, and follows only the names that `Reads` found, so that a counter which the
loop keeps beside a setting may go on changing.
"""

from __future__ import annotations

import collections
import functools
from argparse import Namespace
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

from torch import Tensor

from ..core.bytecode import CELL
from ..core.errors import StepError
from ..core.trees import CONSTANTS
from . import host
from .reads import Reads, is_library

COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
PLAIN_HOLDERS = (SimpleNamespace, Namespace, collections.UserDict)
PARTS = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    FunctionType: ("__defaults__", "__kwdefaults__"),
}
ADVICE = (
    "Change it back, pass what varies as a tensor argument, or keep it in the model, as a buffer or a frozen "
    "submodule. To compile anew and keep a training step's progress, call `step.load_state_dict(step.state_dict())`."
)


class Scope(NamedTuple):
    """An object's attributes, a module's globals or a function's cells, as far as the loss may have read them."""

    prefix: str
    read: Callable[[], dict[str, Any]]


class Guards:
    """`ignored` has the `id` of an object with an attribute or a key. `captured` pairs tensors with their values.

    With `plain`, it watches only numbers, text and containers that the code names, and not which object is where.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        reads: Reads,
        ignored: Iterable[tuple[int, Any]] = (),
        captured: Iterable[tuple[Tensor, Tensor]] = (),
        plain: bool = False,
    ) -> None:
        self._reads, self._captured, self._plain = reads, list(captured), plain
        self._found: dict[int, tuple[str, Any]] = {}  # kept, so that no `id` is used twice
        self._ignored: dict[int, set[Any]] = collections.defaultdict(set)
        for holder, name in ignored:
            self._ignored[holder].add(name)
        self._scopes: list[tuple[Scope, set[str]]] = []
        self._queue = collections.deque(roots.items())
        self._search()
        for scope, names in reads.globals.values():
            self._watch(Scope("", functools.partial(_entries, scope, names)))
        self._search()
        self._expected = [self._read(*watched) for watched in self._scopes]

    def check(self) -> None:
        if changed := self.first_change():
            raise _changed(changed)

    def first_change(self) -> str | None:
        for (scope, results), expected in zip(self._scopes, self._expected):
            now = self._read(scope, results)
            if now != expected:
                name = next(name for name in (*expected, *now) if expected.get(name) != now.get(name))
                return f"`{scope.prefix}{name}`"
        for tensor, values in self._captured:
            if not host.same_bits(tensor.detach(), values):
                return self._describe(tensor)
        return None

    def _read(self, scope: Scope, results: set[str]) -> dict[str, Any]:
        return {name: self._frozen(value) for name, value in scope.read().items() if name not in results}

    def _frozen(self, value: Any, inside: tuple[int, ...] = ()) -> Any:
        """Plain data by value, and other objects by identity, since each has a scope of its own."""
        kind: type = type(value)
        form = _form_of(kind)
        if form == "constant":
            return kind, (value if value == value else "nan")
        if form == "container" and not value:  # as most of a module's are
            return kind
        if form == "container" and id(value) not in inside:
            ignored, items = self._ignored.get(id(value), ()), value
            if isinstance(value, dict):
                items = [part for pair in value.items() if pair[0] not in ignored for part in pair]
            return kind, [self._frozen(item, (*inside, id(value))) for item in items]
        if form == "array":
            return value.__array_interface__["shape"], value.__array_interface__["typestr"], value.tobytes()
        return None if self._plain else id(value)

    def _describe(self, tensor: Tensor) -> str:
        if id(tensor) in self._found:
            return f"the tensor `{self._found[id(tensor)][0]}`"
        return f"a tensor of shape {tuple(tensor.shape)} from outside the model"

    def _search(self) -> None:
        while self._queue:
            label, item = self._queue.popleft()
            if id(item) in self._found or isinstance(item, CONSTANTS):
                continue
            self._found[id(item)] = (label, item)
            if isinstance(item, dict):
                self._ignored[id(item)] |= _results_in(item)
            if not isinstance(item, Tensor):
                self._queue.extend(_contents(label, item))
                for scope in self._scopes_of(label, item):
                    self._watch(scope)

    def _watch(self, scope: Scope) -> None:
        entries = scope.read()
        results = _results_in(entries)
        self._scopes.append((scope, results))
        self._queue.extend((scope.prefix + name, value) for name, value in entries.items() if name not in results)

    def _scopes_of(self, label: str, item: Any) -> Iterator[Scope]:
        reads = self._reads
        for kind, parts in PARTS.items():
            if isinstance(item, kind):
                yield Scope(f"{label}.", functools.partial(_parts, item, parts))
        if isinstance(item, FunctionType) and item.__code__ in reads.functions and item.__closure__:
            names = reads.functions[item.__code__]
            cells = dict(zip(item.__code__.co_freevars, item.__closure__))
            # Of a library's function, such as a decorator's wrapper, only what it wraps matters.
            cells = {name: cell for name, cell in cells.items() if names is None or (CELL, name) in names.read}
            yield Scope("", functools.partial(_cell_values, cells, callable if names is None else None))
        elif isinstance(item, (type, ModuleType)):
            if not is_library(item.__module__ if isinstance(item, type) else item.__name__):
                yield Scope(f"{item.__name__}.", functools.partial(_entries, vars(item), reads.attributes))
        elif isinstance(item, PLAIN_HOLDERS) or not is_library(type(item).__module__):
            self._queue.extend((label, base) for base in type(item).__mro__)
            yield Scope(f"{label}.", functools.partial(self._attributes, item, _slot_names(type(item))))

    def _attributes(self, item: Any, slots: list[str]) -> dict[str, Any]:
        entries = {**getattr(item, "__dict__", {}), **{name: getattr(item, name, None) for name in slots}}
        names = entries if self._reads.any_attribute and not self._plain else self._reads.attributes
        ignored = self._ignored.get(id(item), ())
        return {name: entries[name] for name in entries if name in names and name not in ignored}


def _changed(what: str) -> StepError:
    return StepError(f"Since PopTorch traced the loss, {what} has changed, and the device would ignore that. {ADVICE}")


def _entries(scope: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: scope[name] for name in scope.keys() & names}


def _parts(item: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(item, name) for name in names}


def _cell_values(cells: Mapping[str, Any], keeps: Callable[[Any], bool] | None) -> dict[str, Any]:
    values = {}
    for name, cell in cells.items():
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    return {name: value for name, value in values.items() if keeps is None or keeps(value)}


def _slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _contents(label: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, dict):
        owner, _, attribute = label.rpartition(".")
        is_registry = attribute in host.REGISTRIES
        yield from ((f"{owner}.{key}" if is_registry else f"{label}[{key!r}]", value) for key, value in item.items())
    elif isinstance(item, COLLECTIONS):
        yield from ((f"{label}[{index}]", value) for index, value in enumerate(item))


def _results_in(entries: Mapping[Any, Any]) -> set[Any]:
    """Where the trace has left its own tensors, as a hook that keeps activations does."""

    def are_results(value: Any) -> bool:
        items = value if isinstance(value, COLLECTIONS) else [value]
        return any(isinstance(item, Tensor) and host.is_traced(item) for item in items)

    def holds_only_results(value: Any) -> bool:
        return isinstance(value, dict) and bool(value) and all(map(are_results, value.values()))

    return {key for key, value in entries.items() if are_results(value) or holds_only_results(value)}


@functools.lru_cache(maxsize=1024)  # every call of a step asks this for every value
def _form_of(kind: type) -> str:
    if issubclass(kind, CONSTANTS):
        return "constant"
    if issubclass(kind, (dict, *COLLECTIONS)):
        return "container"
    return "array" if hasattr(kind, "__array_interface__") and hasattr(kind, "tobytes") else "object"
