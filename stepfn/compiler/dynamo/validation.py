"""torch.distributions checks its arguments by branching on tensors. A graph takes the valid branch, and returns whether
that was right."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import trace_rules
from torch._dynamo.variables import (
    ConstantVariable,
    TorchInGraphFunctionVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from ..patches import patched


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Around a capture. Dynamo itself would switch the checks off for the whole process."""
    handlers = {**TorchInGraphFunctionVariable._get_handlers(), torch._is_all_true: _assume}
    lookup, build = trace_rules.lookup_inner, VariableBuilder.__call__

    def not_skipping(function: Any, *args: Any, **kwargs: Any) -> Any:
        like = constraints.Constraint.check if function is constraints.is_dependent else function
        return lookup(like, *args, **kwargs)

    def not_guarding(builder: Any, value: Any) -> Any:  # a guard on a class's lazy property raises
        return UserDefinedObjectVariable(value) if type(value) is lazy_property else build(builder, value)

    with (
        patched(TorchInGraphFunctionVariable, "_get_handlers", lambda: handlers),
        patched(trace_rules, "lookup_inner", not_skipping),
        patched(VariableBuilder, "__call__", not_guarding),
        patched(Distribution, "set_default_validate_args", lambda _: None),
    ):
        yield


def gather_checks(graph: fx.Graph) -> list[fx.Node]:
    """A node that says whether all of them hold, if there are any."""
    checks = graph.find_nodes(op="call_function", target=_check)
    return [graph.call_function(_all_hold, tuple(checks))] if checks else []


def _assume(variable: Any, tx: Any, valid: Any) -> Any:
    if not tx.output.is_root_tracer():  # as inside `torch.cond`, from where the result could not be returned
        return None
    wrap_fx_proxy(tx, tx.output.create_proxy("call_function", _check, (valid.as_proxy(),), {}))
    return ConstantVariable.create(True)


@fx.node.has_side_effect
def _check(valid: Tensor) -> Tensor:
    return torch._is_all_true(valid)


def _all_hold(*checks: Tensor) -> Tensor:
    return torch.stack([check.to(checks[0].device) for check in checks]).all()
