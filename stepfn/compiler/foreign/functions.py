"""Python's own functions of numbers, for the numbers and tensors of a trace."""

import builtins
import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..patches import patched
from .branches import Branches, as_scalar
from .numbers import is_number
from .surroundings import methods_of

MATH = ("sqrt", "exp", "log", "log2", "log10", "log1p", "expm1", "tanh", "cos", "sin", "pow", "copysign")


def is_a_formula(function: Any) -> bool:
    """Whether it reads nothing but its arguments and does nothing but arithmetic, as `lambda step: step**0.25`."""
    if type(function) is not types.FunctionType or function.__closure__ or function.__defaults__:
        return False
    code, scope = function.__code__, function.__globals__
    is_flat = not (function.__kwdefaults__ or any(isinstance(item, types.CodeType) for item in code.co_consts))
    names = {"math", "abs", "max", "min", *MATH}
    return is_flat and all(name in names and scope.get(name, math) is math for name in code.co_names)


def _is_traced(value: Any) -> bool:
    return isinstance(value, torch.SymFloat) or type(value).__name__ == "FakeTensor"


def _widened(value: Any) -> Tensor:
    value = value.tape.read(value) if is_number(value) else value
    return value.double() if isinstance(value, Tensor) else as_scalar(value, torch.float64)


def _lifted(plain: Callable[..., Any], of_tensors: Callable[..., Tensor]) -> Callable[..., Any]:
    """`plain`, for operands whose value it could not read."""

    def function(*operands: Any, **keywords: Any) -> Any:
        if any(map(_is_traced, operands)):
            return of_tensors(*map(_widened, operands)).item()
        number = next(filter(is_number, operands), None)
        return plain(*operands, **keywords) if number is None else number.tape.apply(plain, *operands)

    return function


def _extreme(plain: Callable[..., Any], of_two: Any, blended: list[Tensor] | None) -> Callable[..., Any]:
    """`max` or `min`. Of a tensor and a number it gives a tensor, and notes it in `blended`. Else it branches."""
    of_all = functools.partial(functools.reduce, of_two)

    def function(*operands: Any, **keywords: Any) -> Any:
        tensors = [item for item in operands if isinstance(item, Tensor)]
        is_mixed = 0 < len(tensors) < len(operands)
        if keywords or len(operands) == 1 or (is_mixed and blended is None):
            return plain(*operands, **keywords)
        if not any(map(_is_traced, tensors)):
            return _lifted(plain, lambda *wide: of_all(wide))(*operands)
        result = of_all(map(_widened, operands)).to(tensors[0].dtype)
        if is_mixed and blended is not None:
            blended.append(result)
        return result

    return function


class _LikeFloat(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, float | torch.SymFloat)

    def __call__(cls, *operands: Any) -> Any:
        return _lifted(float, lambda tensor: tensor)(*operands)


@contextlib.contextmanager
def following_numbers(
    optimizers: Sequence[Optimizer], branches: Branches, blended: list[Tensor] | None
) -> Iterator[None]:
    """For ordinary values the replacements do what the originals do, so other threads lose nothing."""
    built_in = {
        "float": _LikeFloat("float", (float,), {}),
        "max": _extreme(builtins.max, torch.maximum, blended),
        "min": _extreme(builtins.min, torch.minimum, blended),
    }
    with contextlib.ExitStack() as stack:
        for kind in (torch.SymBool, torch.SymFloat):
            stack.enter_context(patched(kind, "__bool__", branches.on_number))
        stack.enter_context(patched(torch.autograd.profiler, "record_function", lambda *_: contextlib.nullcontext()))
        for name in MATH:
            stack.enter_context(patched(math, name, _lifted(getattr(math, name), getattr(torch, name))))
        for scope in _scopes(optimizers):
            for name in built_in.keys() - scope.keys():
                scope[name] = built_in[name]
                stack.callback(scope.pop, name)
        yield


def _scopes(optimizers: Sequence[Any]) -> list[dict[str, Any]]:
    """The globals of the optimizers' classes, and of the helpers that those import from their own package."""
    methods = methods_of(optimizers)
    if any({"random", "time"}.intersection(method.__code__.co_names) for method in methods):
        raise NotImplementedError("the optimizer uses Python's or numpy's random numbers, or the time")
    scopes = {method.__globals__["__name__"]: method.__globals__ for method in methods}
    packages = {name.partition(".")[0] for name in scopes} - {"torch"}
    helpers = [item for scope in scopes.values() for item in scope.values() if isinstance(item, types.FunctionType)]
    scopes |= {
        item.__globals__["__name__"]: item.__globals__
        for item in map(inspect.unwrap, helpers)
        if _package(item) in packages
    }
    return list(scopes.values())


def _package(function: Any) -> str | None:
    return function.__globals__["__name__"].partition(".")[0] if isinstance(function, types.FunctionType) else None
