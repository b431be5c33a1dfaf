"""Which names the loss's first run in Python may have read: those in the bytecode of the functions that it called."""

from __future__ import annotations

import contextlib
import dis
import sys
import sysconfig
from types import CodeType, FrameType
from typing import Any, Iterator, NamedTuple

import torch

from ..core.bytecode import ATTRIBUTE, GLOBAL, Name, name_in
from . import host
from .tracer import Tracer

BY_NAME = {(GLOBAL, "getattr"), (GLOBAL, "hasattr")}
ALL_AT_ONCE = {(GLOBAL, "vars"), (ATTRIBUTE, "__dict__"), (GLOBAL, "asdict"), (ATTRIBUTE, "asdict")}
MACHINERY = ("stepfn", "poptorch", "optree", "numpy", "torch")
MODELLING = ("torch.nn", "torch.distributions")
KEYS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Names(NamedTuple):
    """What one function's bytecode mentions."""

    read: set[Name]
    computes_names: bool  # as in `getattr(self, name)`


class Reads:
    def __init__(self) -> None:
        self.functions: dict[CodeType, Names | None] = {}  # `None` for a library's
        self.attributes = {host.SUBMODULES, "data"}  # the second has a `UserDict`'s items
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self.any_attribute = False
        self.custom_derivatives: list[str] = []

    @contextlib.contextmanager
    def recording(self, tracer: Tracer) -> Iterator[None]:
        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and not tracer.busy:
                self._enter(frame, tracer)

        earlier: Any = sys.getprofile()
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            if hasattr(earlier, "enable"):  # cProfile's is no function
                earlier.enable()

    def _enter(self, frame: FrameType, tracer: Tracer) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        self._note_derivative(frame, tracer)
        if code not in self.functions:
            self.functions[code] = None if is_library(module) else _names_in(code)
        names = self.functions[code]
        if names is None:
            return
        # A method such as `__call__` is looked up with no name in the caller's code.
        self.attributes.update([code.co_name], (text for kind, text in names.read if kind == ATTRIBUTE))
        _, read = self.globals.setdefault(id(frame.f_globals), (frame.f_globals, set()))
        read.update(text for kind, text in names.read if kind == GLOBAL)
        self.any_attribute |= names.computes_names and not _is_within(module, MODELLING)

    def _note_derivative(self, frame: FrameType, tracer: Tracer) -> None:
        code = frame.f_code
        if code.co_name in ("forward", "setup_context") and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            is_custom = isinstance(context, torch.autograd.function.BackwardCFunction)
            if is_custom and tracer.has_gradient(list(frame.f_locals.values())):
                self.custom_derivatives.append(type(context).__name__)


def is_library(module: str) -> bool:
    """Whether it holds none of a user's settings."""
    if _is_within(module, MACHINERY):
        return not _is_within(module, MODELLING)
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "-packages" in path
    return module in sys.builtin_module_names or (path.startswith(STANDARD_LIBRARY) and not is_installed)


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _names_in(code: CodeType) -> Names:
    read: set[Name] = set()
    computes_names = False
    for statement in _statements(code):
        loads, stored = _loads(statement), name_in(statement[-1], "STORE_")
        read.update(name for name in loads if name != stored)  # `self.calls += 1` alone is no read
        if not (BY_NAME | ALL_AT_ONCE).isdisjoint(loads):
            texts = [item.argval for item in statement if item.opname == "LOAD_CONST" and isinstance(item.argval, str)]
            read.update((ATTRIBUTE, text) for text in texts)
            builds_text = any(item.opname.startswith(("FORMAT_", "BINARY_")) for item in statement)
            computes_names |= not texts or builds_text or (ATTRIBUTE, "format") in loads
    return Names(read, computes_names)


def _statements(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Runs of instructions, up to where a value is stored, tested or dropped."""
    statement: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        statement.append(instruction)
        if instruction.opname.startswith(("STORE_", "POP_", "RETURN_")):
            yield statement
            statement = []
    if statement:
        yield statement


def _loads(statement: list[dis.Instruction]) -> list[Name]:
    names = enumerate(map(name_in, statement), start=1)
    return [name for end, name in names if name and not _is_a_record(statement[end : end + 3])]


def _is_a_record(uses: list[dis.Instruction]) -> bool:
    """Whether they only add to what was loaded: `log.append(x)`, `logs["a"].append(x)` or `counts["a"] += 1`."""
    if len(uses) == 3 and uses[0].opname.startswith(KEYS):
        if uses[1].opname == "DUP_TOP_TWO" or (uses[1].opname, uses[1].arg) == ("COPY", 2):
            return True
        uses = uses[2:] if uses[1].opname.startswith("BINARY_") else []
    return bool(uses) and name_in(uses[0]) == (ATTRIBUTE, "append")
