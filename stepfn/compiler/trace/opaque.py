"""Operations that the compiler cannot look into, such as twins of torch's, for which it calls torch's own kernel."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import torch

_library = torch.library.Library("stepfn", "FRAGMENT")
# Generated code calls these in place of `torch.ops.stepfn`, which saves a trip through the dispatcher.
DIRECT: dict[str, Callable[..., Any]] = {}


def define(name: str, signature: str, function: Callable[..., Any], *tags: Any, fake: Any = None) -> Any:
    """An operation that runs `function` on inputs with the strides that they had in the trace."""
    _library.define(name + signature, tags=(torch.Tag.needs_exact_strides, *tags))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stepfn::{name}", fake or function, lib=_library)
    DIRECT[f"stepfn_{name}"] = function
    return getattr(torch.ops.stepfn, name).default


def is_in_place(op: Any) -> bool:
    return bool(op.overloadpacket.__name__.endswith("_") and op._schema.is_mutable)


@functools.cache
def twin(op: Any) -> Any:
    """`op`, returning a new tensor where it would have worked in place."""
    in_place = is_in_place(op)

    def run(first: Any, *args: Any, **kwargs: Any) -> Any:
        return op(first.clone() if in_place else first, *args, **kwargs)

    return define(_name(op), f"({_arguments_and_results(op)}", run)


@functools.cache
def ordered_twin(op: Any) -> Any:
    """Like `twin`, for a random `op`, with a first argument that only makes it wait for another."""
    in_place = is_in_place(op)

    def run(after: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        return op(torch.empty_like(first) if in_place else first, *args, **kwargs)

    signature = f"(Tensor? after, {_arguments_and_results(op)}"
    return define(_name(op), signature, run, torch.Tag.nondeterministic_seeded)


def _name(op: Any) -> str:
    return str(op).replace(".", "_")


def _arguments_and_results(op: Any) -> str:
    text = re.sub(r"\(\w!\)", "", str(op._schema).partition("(")[2])
    return re.sub(r"\bfrom\b", "start", text)  # Inductor makes a Python signature of it
