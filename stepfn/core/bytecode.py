"""The attributes, globals and captured variables that a function's bytecode names."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Tuple

Name = Tuple[str, str]  # its kind, and its text

ATTRIBUTE, GLOBAL, CELL = "attribute", "global", "cell"
KINDS = {"ATTR": ATTRIBUTE, "METHOD": ATTRIBUTE, "SUPER_ATTR": ATTRIBUTE, "GLOBAL": GLOBAL, "DEREF": CELL}


def name_in(instruction: dis.Instruction, prefix: str = "LOAD_") -> Name | None:
    """What it loads, or with the prefix "STORE_" what it stores."""
    if not instruction.opname.startswith(prefix):
        return None
    kind = KINDS.get(instruction.opname[len(prefix) :])
    return None if kind is None else (kind, instruction.argval)


@functools.lru_cache(maxsize=256)
def loaded_names(code: CodeType) -> frozenset[Name]:
    """Those of the functions and comprehensions inside it too."""
    inner = (loaded_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(filter(None, map(name_in, dis.get_instructions(code)))).union(*inner)
