"""Gradients inside a loss. The captured graph is traced through real autograd, so Dynamo need only record the calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy

from ..patches import patched
from ..trace.tracing import inner_gradients


@contextlib.contextmanager
def recorded_derivatives() -> Iterator[None]:
    """Around a capture."""
    handlers: dict[Any, Any] = {**TorchInGraphFunctionVariable._get_handlers(), torch.autograd.grad: _gradients}
    switch, call_method = TensorVariable.method_requires_grad_, TensorVariable.call_method

    def requires_grad_(variable: Any, tx: Any, requires_grad: Any = True) -> Any:
        wanted = requires_grad is True or requires_grad.as_python_constant() is True
        if not wanted or variable.requires_grad or variable.python_type() is nn.Parameter:
            return switch(variable, tx, requires_grad)
        tx.output.create_proxy("call_method", "requires_grad_", (variable.as_proxy(),), {})
        variable.as_proxy().node.meta["example_value"].requires_grad_()
        variable.requires_grad = True
        return variable

    def with_method(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "requires_grad_":
            return requires_grad_(variable, tx, *args, **kwargs)
        return call_method(variable, tx, name, args, kwargs)

    with (
        patched(TorchInGraphFunctionVariable, "_get_handlers", lambda: handlers),
        patched(TensorVariable, "call_method", with_method),
        patched(TensorVariable, "method_requires_grad_", requires_grad_),  # for `x.requires_grad = True`
    ):
        yield


def _gradients(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", inner_gradients, *proxy_args_kwargs(args, kwargs)))
