"""The update of a large model on the CPU: one of a few kernels, called for each tensor.

Traced tensor by tensor, the update takes longer to compile than the model does, and on a CPU it runs hardly faster.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import torch
from torch import Tensor, optim
from torch._C import _increment_version

from stepfn.body.close import Outcome, Policy, apply_update
from stepfn.body.health import Health
from stepfn.body.mean import Mean
from stepfn.body.norms import clip_factor, norm_of
from stepfn.compiler.programs import MOST_PROGRAMS, always, guard, stepping_down
from stepfn.compiler.trace.optimizers import SCHEDULED, Described, Layout
from stepfn.core.gradients import Gradients
from stepfn.core.shards import local_part
from stepfn.core.trees import leaves_of
from stepfn.parts.backend import Compiled, GraphCompiler, Pending
from stepfn.parts.report import Report

from .update_kernels import Form, compile_kernel, form_of

PART = "the update"
MOST_KERNELS = 32
# Up to this many parameters one graph is quick enough to compile, and in this little work the calls would show.
FEW_TENSORS = 16
FEW_ELEMENTS = 2**21
LONG_VECTOR = 2**18

# Takes one parameter's arguments from a `_Pool`'s.
Pick = Callable[[Sequence[Any]], tuple[Any, ...]]


class _Pool(NamedTuple):
    """The arguments of all the calls. There is a length and a gradient, or `None`, for each parameter."""

    params: list[Tensor]
    grads: list[Tensor | None]
    lengths: list[int]
    held: list[Tensor]  # all the scheduled values, then the state

    def arguments(self, group_sizes: list[int], factor: Tensor) -> list[Any]:
        by_group = self.held[0].split_with_sizes(group_sizes)
        return [*self.params, *self.grads, *self.lengths, *self.held, *by_group, factor]


class _Plan(NamedTuple):
    fits: Callable[..., bool]
    calls: list[tuple[Compiled, Pick]] | None
    group_sizes: list[int]  # how many scheduled values each group has


class TensorwiseUpdate:
    def __init__(self, compiler: GraphCompiler, report: Report, sharded: bool) -> None:
        self._compiler = compiler
        self._report = report
        self._sharded = sharded
        self._kernels: dict[Form, Pending] = {}
        self._plans: dict[Hashable, _Plan] = {}

    def start_compiling(self, params: list[Tensor], optimizers: Described) -> None:
        """So that the kernels are built in the background while the model's graph is compiled."""
        grads = {param: torch.empty_like(param) for param in params if param.requires_grad}
        with stepping_down(PART, lambda *_: None):  # `update` will report what matters
            self._jobs(self._pool(params, grads, optimizers), optimizers)

    def update(
        self,
        mean: Mean,
        params: list[Tensor],
        optimizers: Described,
        health: Health,
        policy: Policy,
        tainted: Tensor | None,
    ) -> Outcome | None:
        """`None` if it cannot be made this way, and then nothing has changed."""
        pool = self._pool(params, mean.grads, optimizers)
        _, calls, group_sizes = self._plan(pool, optimizers)
        if calls is None:
            return None
        norm = norm_of([_length(grad) if _is_long(grad) else grad for grad in mean.grads.values()])
        # The kernels clip as they read, which saves a pass over the gradients.
        factor = torch.ones_like(norm) if policy.clip_norm is None else clip_factor(norm, policy.clip_norm)
        arguments = pool.arguments(group_sizes, factor.double())

        def optimize(grads: Gradients, skipped: Tensor | None) -> None:
            if skipped is None or not skipped:
                for kernel, pick in calls:
                    kernel([*pick(arguments)])
                _increment_version(list(grads))

        return apply_update(mean, health, policy._replace(clip_norm=None), optimize, tainted, norm)

    def _pool(self, params: list[Tensor], grads: Gradients, optimizers: Described) -> _Pool:
        found, held = list(map(grads.get, params)), optimizers.tensors
        if self._sharded:  # once the norm is known, the update of each element needs no other
            params, found, held = (list(map(local_part, tensors)) for tensors in (params, found, held))
        return _Pool(params, found, list(map(Tensor.numel, params)), held)

    def _plan(self, pool: _Pool, optimizers: Described) -> _Plan:
        key = (optimizers.key, *[grad is None for grad in pool.grads])
        tensors = pool.params + pool.held + [grad for grad in pool.grads if grad is not None]
        plan = self._plans.get(key)
        if plan is None or not plan.fits(*tensors):
            if len(self._plans) >= MOST_PROGRAMS:
                self._plans.clear()
            fits, calls = always, None
            with stepping_down(PART, self._report.decline):
                fits = guard(tensors)
                calls = [(kernel(), pick) for kernel, pick in self._jobs(pool, optimizers)]
            plan = self._plans[key] = _Plan(fits, calls, _group_sizes(optimizers.layout))
        return plan

    def _jobs(self, pool: _Pool, optimizers: Described) -> list[tuple[Pending, Pick]]:
        """For each parameter that has a gradient: its kernel, which may not be built yet, and its arguments."""
        arguments = pool.arguments(_group_sizes(optimizers.layout), torch.ones((), dtype=torch.float64))
        count, jobs = len(pool.params), []
        state_places, first_group = itertools.count(3 * count + 1), 3 * count + len(pool.held)
        for index, (number, group) in enumerate(_groups(optimizers.layout)):
            places = dict(zip(optimizers.states[index], state_places))
            if pool.grads[index] is not None:
                scalars = {name for name, place in places.items() if arguments[place].shape != arguments[index].shape}
                names = sorted(places, key=scalars.__contains__)
                state = [places[name] for name in names]
                pick: Pick = operator.itemgetter(
                    index, count + index, *state, first_group + number, -1, 2 * count + index
                )
                jobs.append((form_of(group, names, pick(arguments)), pick))
        # Largest first, since the compiler decides by the first length whether to use threads.
        jobs.sort(key=lambda job: -job[1](arguments)[-1])
        return [(self._kernel(form, pick(arguments)), pick) for form, pick in jobs]

    def _kernel(self, form: Form, arguments: Sequence[Any]) -> Pending:
        if form not in self._kernels:
            if len(self._kernels) >= MOST_KERNELS:
                raise NotImplementedError("the optimizer's settings keep changing")
            with self._report.compiling(PART, None), torch.inference_mode(False):
                self._kernels[form] = compile_kernel(self._compiler, form, arguments)
        return self._kernels[form]


def suits(layout: Layout) -> bool:
    return not any(kind is optim.Muon for kind, _ in layout)


def _is_long(grad: Tensor) -> bool:
    return grad.numel() >= LONG_VECTOR and grad.dtype == torch.float32 and type(grad) is Tensor and grad.is_contiguous()


def _length(grad: Tensor) -> Tensor:
    """A product uses every thread, and torch's norm only one."""
    vector = grad.view(-1)
    return vector.dot(vector).sqrt_()


def _group_sizes(layout: Layout) -> list[int]:
    return [sum(leaf is SCHEDULED for leaf in leaves_of(settings)) for _, groups in layout for _, settings in groups]


def _groups(layout: Layout) -> list[tuple[int, Layout]]:
    """For each parameter, the number of its group, and the layout of an optimizer that has only that parameter."""
    groups = [(size, ((kind, ((1, settings),)),)) for kind, groups in layout for size, settings in groups]
    return [(number, alone) for number, (size, alone) in enumerate(groups) for _ in range(size)]
