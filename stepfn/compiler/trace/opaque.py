"""Operations that the compiler cannot look into, such as twins of torch's, for which it calls torch's own kernel."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

_library = torch.library.Library("stepfn", "FRAGMENT")
# Generated code calls these in place of `torch.ops.stepfn`, which saves a trip through the dispatcher.
DIRECT: dict[str, Callable[..., Any]] = {}
# By name, what `define_twin` needs to make each one in another process.
TWINS: dict[str, tuple[str, bool, bool]] = {}


def define(name: str, signature: str, function: Callable[..., Any], *tags: Any, fake: Any = None) -> Any:
    """An operation that runs `function` on inputs with the strides that they had in the trace."""
    _library.define(name + signature, tags=(torch.Tag.needs_exact_strides, *tags))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stepfn::{name}", fake or function, lib=_library)
    DIRECT[f"stepfn_{name}"] = function
    return getattr(torch.ops.stepfn, name).default


def is_in_place(op: Any) -> bool:
    return bool(op.overloadpacket.__name__.endswith("_") and op._schema.is_mutable)


def twin(op: Any, random: bool = False, dense: bool = False) -> Any:
    """`op`, with a new tensor where it would work in place.

    Args:
        random: It first takes a result to wait for.
        dense: Its results are contiguous. For some layouts torch predicts other strides than its kernel gives.
    """
    return _twin(op, random, dense)  # the cache would tell a default from the same value spelled out


def define_twin(name: str, random: bool, dense: bool) -> None:
    twin(operator.attrgetter(name)(torch.ops), random, dense)


@functools.cache
def _twin(op: Any, random: bool, dense: bool) -> Any:
    fresh = (torch.empty_like if random else Tensor.clone) if is_in_place(op) else lambda first: first

    def run(*args: Any, **kwargs: Any) -> Any:
        result = op(fresh(args[random]), *args[random + 1 :], **kwargs)
        return optree.tree_map(Tensor.contiguous, result) if dense else result

    signature = re.sub(r"\(\w!\)", "", str(op._schema).partition("(")[2])
    signature = re.sub(r"\bfrom\b", "start", signature)  # Inductor makes a Python signature of it
    start, tags = ("(Tensor? after, ", [torch.Tag.nondeterministic_seeded]) if random else ("(", [])
    name = str(op).replace(".", "_") + "_dense" * dense
    TWINS[name] = str(op), random, dense
    return define(name, start + signature, run, *tags)
