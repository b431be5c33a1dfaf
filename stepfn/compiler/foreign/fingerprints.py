"""All the code and data that an optimizer's `step` can reach, in a form that is the same in any process."""

import collections
import dis
import re
import types
from typing import Any, NamedTuple

from torch.optim import Optimizer

from ...core.bytecode import GLOBAL, loaded_names
from .contents import IMMUTABLE, Address, Contents
from .quick import Key

# Their versions are part of every saved program's name, and they hold no settings that a trace would miss.
TRUSTED = {
    *("torch", "builtins", "math", "operator", "_operator", "itertools", "functools", "collections", "_collections"),
    *("abc", "_abc", "typing", "enum", "numbers", "copy", "contextlib", "warnings", "_warnings"),
}
BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
CONTAINERS = (tuple, list, dict, set, frozenset, Key, collections.OrderedDict)
# The closures of their decorators and wrappers hold nothing that a trace depends on.
PLAIN_WRAPPERS = ("torch.optim", "torch.utils._contextlib", "torch._compile", "torch._dynamo.eval_frame", "contextlib")
READS_THE_WORLD = re.compile(
    r"global:(open|eval|exec|globals|input|__import__)|.*(seed|get_(rank|world_size|rng_state)|is_initialized|backends)"
)
ADDED_BY_PYTHON = {
    "__dict__",
    "__weakref__",
    "__annotate_func__",
    "__annotations_cache__",
    "__annotations__",
    "_abc_impl",
}


class Fingerprints(NamedTuple):
    exact: str
    loose: str  # without the numbers that it holds, some of which may turn out to be counters


def fingerprints(contents: Contents) -> Fingerprints | None:
    """`None` if it can reach something whose meaning may differ unseen, such as a module of another package."""
    numbers = list(filter(_is_a_number, contents.outline))
    outline = ["number" if _is_a_number(entry) else entry for entry in contents.outline]
    parts = list(map(type, contents.optimizers)), outline, contents.opaque, list(map(vars, contents.params))
    try:
        loose = repr(_Walk()(parts))
    except (NotImplementedError, RecursionError, ValueError):  # the last is an empty cell
        return None
    return Fingerprints(f"{loose}{numbers}", loose)


def _is_a_number(entry: Any) -> bool:
    return isinstance(entry, tuple) and entry[:1] in ((int,), (float,))


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def __call__(self, item: Any) -> Any:
        if isinstance(item, Address):
            return None
        if isinstance(item, (*IMMUTABLE, types.EllipsisType)):
            return self(type(item)), repr(item)
        if isinstance(item, CONTAINERS) and type(item) not in CONTAINERS:
            raise NotImplementedError(type(item))
        if isinstance(item, tuple | list):
            return type(item).__name__, list(map(self, item))
        if isinstance(item, dict):
            return self(list(item.items()))
        if isinstance(item, set | frozenset):
            return sorted(map(repr, map(self, item)))
        if isinstance(item, types.CodeType):
            return item.co_code, item.co_exceptiontable, item.co_names, item.co_varnames, self(item.co_consts)
        if isinstance(item, staticmethod | classmethod):
            return type(item).__name__, self(item.__func__)
        if isinstance(item, types.MethodType):
            return "method", self((item.__func__, None if isinstance(item.__self__, Optimizer) else item.__self__))
        if isinstance(item, property):
            return self((item.fget, item.fset))
        if id(item) in self._seen:
            return self._seen[id(item)]
        self._seen[id(item)] = len(self._seen)
        return self._definition(item)

    def _definition(self, item: Any) -> Any:
        if isinstance(item, types.ModuleType):
            return _trusted(item.__name__)
        if isinstance(item, BUILT_IN):
            return _trusted(getattr(item, "__objclass__", item).__module__ or ""), item.__qualname__
        if isinstance(item, types.FunctionType):
            return self._function(item)
        if type(item).__module__ in ("typing", "logging"):  # an alias, or a logger
            return type(item).__name__
        if not isinstance(item, type):
            raise NotImplementedError(type(item))
        unread = {*ADDED_BY_PYTHON, "__init__"} if issubclass(item, Optimizer) else ADDED_BY_PYTHON
        members = {name: value for name, value in vars(item).items() if name not in unread}
        if _is_trusted(item.__module__):  # a user may still have replaced an optimizer's methods
            methods = [value for value in members.values() if isinstance(value, types.FunctionType)]
            return item.__module__, item.__qualname__, issubclass(item, Optimizer) and self((item.__bases__, methods))
        return item.__qualname__, self((item.__bases__, members))

    def _function(self, function: types.FunctionType) -> Any:
        scope, code = function.__globals__, function.__code__
        names = sorted(name for kind, name in loaded_names(code) if kind == GLOBAL)
        if _is_trusted(module := scope.get("__name__", "")):
            if function.__closure__ and not module.startswith(PLAIN_WRAPPERS):
                raise NotImplementedError(function)
            inner = [vars(function).get("__wrapped__"), *(map(scope.get, names) if "torch.optim" in module else ())]
            return module, code.co_qualname, self([item for item in inner if isinstance(item, types.FunctionType)])
        if any(READS_THE_WORLD.fullmatch(":".join(name)) for name in loaded_names(code)):
            raise NotImplementedError(function)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        settings = function.__defaults__, function.__kwdefaults__, vars(function)
        return list(map(_trusted, _imports(code))), self((code, settings, cells, list(map(scope.get, names))))


def _imports(code: types.CodeType) -> list[str]:
    inner = [name for item in code.co_consts if isinstance(item, types.CodeType) for name in _imports(item)]
    return inner + [item.argval for item in dis.get_instructions(code) if item.opname == "IMPORT_NAME"]


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in TRUSTED


def _trusted(module: str) -> str:
    if not _is_trusted(module):
        raise NotImplementedError(module)
    return module
