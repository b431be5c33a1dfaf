"""torch's optimizer compiled for a single parameter: as a vector of any length, where its layout allows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...parts.backend import GraphCompiler, Pending
from ...parts.plan import UPDATE
from ...parts.report import Report
from ..flat import for_any_shape, is_flat, start_kernel
from ..programs import Unsettled, compiling
from ..trace.optimizers import Layout, traced_step
from ..trace.stand_ins import check_plain

MOST_KERNELS = 32


class Form(NamedTuple):
    """What a kernel is compiled for.

    Its arguments are the parameter, its gradient, its state, its group's scheduled values, the factor that clips the
    gradient, and the parameter's length.
    """

    group: Layout
    names: tuple[str, ...]  # of the state: first the entries with a value for each element, then the scalars
    vectors: int  # how many leading arguments are vectors of any length; 0 if their shapes are fixed
    types: tuple[Any, ...]


class Kernels:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._found: dict[Form, Pending] = {}

    def find(self, compiler: GraphCompiler, form: Form, arguments: Sequence[Any]) -> Pending:
        if form not in self._found:
            if len(self._found) >= MOST_KERNELS:
                raise Unsettled
            with compiling(self._report, UPDATE, None):
                self._found[form] = _compile(compiler, form, arguments)
        return self._found[form]


def form_of(group: Layout, names: Sequence[str], arguments: Sequence[Any]) -> Form:
    tensors = arguments[: 2 + len(names)]
    for tensor in tensors:
        check_plain(tensor)
    if is_flat(tensors):
        vectors = sum(tensor.shape == tensors[0].shape for tensor in tensors)
        return Form(group, tuple(names), vectors, tuple(tensor.dtype for tensor in tensors))
    return Form(group, tuple(names), 0, tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors))


def _compile(compiler: GraphCompiler, form: Form, arguments: Sequence[Any]) -> Pending:
    tensors, vectors = [tensor.detach() for tensor in arguments[:-1]], form.vectors
    pending = start_kernel(compiler, functools.partial(_update_one, form), tensors, range(vectors), arguments[-1])
    return for_any_shape(pending, tensors, range(vectors))


def _update_one(form: Form, inputs: list[Any]) -> None:
    param, grad, *state, scheduled, factor, _ = inputs
    clipped = {param: (grad * factor).to(grad.dtype)}
    traced_step(form.group, [param], [dict(zip(form.names, state))], scheduled, clipped, None)
