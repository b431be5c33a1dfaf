"""The update of a large model on the CPU: torch's optimizer compiled once, for a vector of any length.

Traced tensor by tensor, the update takes longer to compile than the model does, and on a CPU it runs hardly faster.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Hashable, Iterator, NamedTuple

import torch
from torch import Tensor, optim
from torch._C import _increment_version
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..gradients import Gradients
from ..report import Report
from ..skips import Health
from ..trees import leaves_of
from ..update import Outcome, Policy, apply_update, clip_factor, norm_of
from ..window import Mean
from .optimizers import SCHEDULED, Layout, traced_step
from .programs import Compiled, GraphCompiler, always, guard, stepping_down
from .tracing import Call, trace

PART = "the update"
MOST_KERNELS = 32
# Up to this many parameters one graph is quick enough to compile, and in this little work the calls would show.
FEW_TENSORS = 16
FEW_ELEMENTS = 2**21
LONG_VECTOR = 2**18


class Parts(NamedTuple):
    """For each of the optimizers' parameters: its values, its gradient if it has one, and its state."""

    params: list[Tensor]
    grads: list[Tensor | None]
    states: list[dict[str, Any]]


class _Job(NamedTuple):
    """How one parameter is updated."""

    kernel: Compiled
    index: int  # type: ignore[assignment]
    length: int | None  # `None` if its tensors are passed as they are
    vectors: tuple[str, ...]  # the entries of its state that have a value for each element
    scalars: tuple[str, ...]
    settings: tuple[int, int]  # where its group's scheduled values are


class _Plan(NamedTuple):
    key: Hashable
    fits: Callable[..., bool]
    jobs: list[_Job] | None


class TensorwiseUpdate:
    def __init__(self, compiler: GraphCompiler, report: Report) -> None:
        self._compiler = compiler
        self._report = report
        self._kernels: dict[Hashable, Compiled] = {}
        self._plan: _Plan | None = None

    def prepare(self, key: Hashable, layout: Layout, parts: Parts, tensors: list[Tensor]) -> list[_Job] | None:
        """The jobs for `update`, if the update can be made this way. `key` and `tensors` say when they hold."""
        plan = self._plan
        if plan is None or plan.key != key or not plan.fits(*tensors):
            plan = self._plan = self._make_plan(key, layout, parts, tensors)
        return plan.jobs

    def _make_plan(self, key: Hashable, layout: Layout, parts: Parts, tensors: list[Tensor]) -> _Plan:
        members = [item for item in enumerate(_groups(layout)) if parts.grads[item[0]] is not None]
        # Largest first, since the compiler decides by the first length whether to use threads.
        members.sort(key=lambda member: -parts.params[member[0]].numel())
        fits: Callable[..., bool] = always
        with stepping_down(PART, self._report.decline):
            fits = guard(tensors)
            return _Plan(key, fits, [self._job(index, group, span, parts) for index, (group, span) in members])
        return _Plan(key, fits, None)

    def _job(self, index: int, group: Layout, span: tuple[int, int], parts: Parts) -> _Job:
        param, state = parts.params[index], parts.states[index]
        vectors = tuple(name for name, value in state.items() if value.shape == param.shape)
        scalars = tuple(name for name in state if name not in vectors)
        alike = all(_order(tensor) == _order(param) for tensor in (parts.grads[index], *map(state.get, vectors)))
        flat = param.numel() > 1 and alike and _order(param) == _order(torch.empty_like(param, device="meta"))
        job = _Job(list, index, param.numel() if flat else None, vectors, scalars, span)
        scheduled, factor = torch.zeros(span[1] - span[0], dtype=torch.float64), torch.ones((), dtype=torch.float64)
        values = _arguments(job, parts, scheduled, factor)
        forms = [(value.dtype, flat or (value.shape, value.stride())) for value in values if isinstance(value, Tensor)]
        key = (group, vectors, scalars, *forms)
        if key not in self._kernels:
            self._kernels[key] = self._compile(group, job, values)
        return job._replace(kernel=self._kernels[key])

    def _compile(self, group: Layout, job: _Job, values: list[Any]) -> Compiled:
        if len(self._kernels) >= MOST_KERNELS:
            raise NotImplementedError("the optimizer's settings keep changing")
        values = [value.detach() if isinstance(value, Tensor) else value for value in values]
        examples = list(values)
        if job.length is not None:
            vector = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(values[0], static_shapes=False)
            examples[: 2 + len(job.vectors)] = [vector] * (2 + len(job.vectors))
            examples[-1] = vector.shape[0]
        call = Call(partial(_update_one, group, (*job.vectors, *job.scalars)), ())
        with self._report.compiling(PART, None), torch.inference_mode(False):
            traced = trace(call, values, examples, [], self._compiler.rewrites())
            return self._compiler.compile(traced.module, traced.arguments, values)


def update(
    jobs: list[_Job],
    parts: Parts,
    scheduled: Tensor,
    mean: Mean,
    health: Health,
    policy: Policy,
    tainted: Tensor | None,
) -> Outcome:
    norm = norm_of([_length(grad) if _is_long(grad) else grad for grad in mean.grads.values()])
    # The kernels clip as they read, which saves a pass over the gradients.
    factor = (torch.ones_like(norm) if policy.clip_norm is None else clip_factor(norm, policy.clip_norm)).double()
    settings = {span: scheduled[span[0] : span[1]] for span in {job.settings for job in jobs}}

    @torch.no_grad()
    def optimize(grads: Gradients, skipped: Tensor | None) -> None:
        if skipped is None or not skipped:
            for job in jobs:
                job.kernel(_arguments(job, parts, settings[job.settings], factor))
            _increment_version(list(grads))

    return apply_update(mean, health, policy._replace(clip_norm=None), optimize, tainted, norm)


def _is_long(grad: Tensor) -> bool:
    return grad.numel() >= LONG_VECTOR and grad.dtype == torch.float32 and type(grad) is Tensor and grad.is_contiguous()


def _length(grad: Tensor) -> Tensor:
    """A product uses every thread, and torch's norm only one."""
    vector = grad.view(-1)
    return vector.dot(vector).sqrt_()


def suits(layout: Layout) -> bool:
    return not any(kind is optim.Muon for kind, _ in layout)


def _order(tensor: Any) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


def _arguments(job: _Job, parts: Parts, scheduled: Tensor, factor: Tensor) -> list[Any]:
    state, length = parts.states[job.index], job.length
    vectors: list[Any] = [parts.params[job.index], parts.grads[job.index], *map(state.get, job.vectors)]
    if length is not None and vectors[0].ndim > 1:
        vectors = [tensor.as_strided((length,), (1,)) for tensor in vectors]
    return [*vectors, *map(state.get, job.scalars), scheduled, factor, length or 0]


def _update_one(group: Layout, names: tuple[str, ...], inputs: list[Any]) -> None:
    param, grad, *state, scheduled, factor, _ = inputs
    traced_step(group, [param], [dict(zip(names, state))], scheduled, {param: (grad * factor).to(grad.dtype)}, None)


def _groups(layout: Layout) -> Iterator[tuple[Layout, tuple[int, int]]]:
    """For each parameter, the layout of an optimizer that has only it, and where its scheduled values are."""
    start = 0
    for kind, groups in layout:
        for size, settings in groups:
            end = start + sum(leaf is SCHEDULED for leaf in leaves_of(settings))
            yield from [(((kind, ((1, settings),)),), (start, end))] * size
            start = end
