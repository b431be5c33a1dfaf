"""The update of a large model on the CPU: one of a few kernels, called for each tensor.

Traced tensor by tensor, the update takes longer to compile than the model does, and on a CPU it runs hardly faster.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version

from ...body.average import targets_in
from ...body.close import Outcome, apply_update
from ...body.norms import Policy, Verdict
from ...core.gradients import Gradients
from ...core.trees import leaves_of
from ...parts.backend import Compiled, Pending
from ..bodies import UpdateState
from ..trace.optimizers import SCHEDULED, Layout
from .update_kernels import Form, form_of


class _Job(NamedTuple):
    place: int  # of the parameter
    group: int
    alone: Layout  # of an optimizer that has only this parameter
    names: list[str]  # of its state, in the kernel's order

    def arguments(self, state: UpdateState, scheduled: Sequence[Tensor], factor: Tensor) -> list[Any]:
        place, group, _, names = self
        param, held = state.params[place], map(state.states[place].get, names)
        return [param, state.window.grads[place], *held, scheduled[group], factor, param.numel()]


def start_update(
    find_kernel: Callable[[Form, Sequence[Any]], Pending], policy: Policy, layout: Layout, state: UpdateState
) -> Callable[[], Callable[[UpdateState], Outcome]]:
    sizes = [sum(leaf is SCHEDULED for leaf in leaves_of(settings)) for _, groups in layout for _, settings in groups]
    one, jobs, pending = torch.ones((), dtype=torch.float64, device="cpu"), _jobs(layout, state), []
    for job in jobs:
        arguments = job.arguments(state, state.scheduled.split_with_sizes(sizes), one)
        pending.append(find_kernel(form_of(job.alone, job.names, arguments), arguments))

    def update(kernels: list[Compiled], state: UpdateState) -> Outcome:
        def optimize(grads: Gradients, verdict: Verdict) -> None:
            if not verdict.skipped:
                # The kernels clip as they read, which saves a pass over the gradients.
                factor = one if verdict.factor is None else verdict.factor.double()
                scheduled = state.scheduled.split_with_sizes(sizes)
                for kernel, job in zip(kernels, jobs):
                    kernel(job.arguments(state, scheduled, factor))
                _increment_version([*grads, *targets_in(state.states)])

        return apply_update(state.health, policy, optimize, state.window.mean(state.params), state.tainted, state.norm)

    return lambda: partial(update, [wait() for wait in pending])


def _jobs(layout: Layout, state: UpdateState) -> list[_Job]:
    """Largest first, since the compiler decides by the first length whether to use threads."""
    groups = [(size, ((kind, ((1, settings),)),)) for kind, groups in layout for size, settings in groups]
    owners = [(number, alone) for number, (size, alone) in enumerate(groups) for _ in range(size)]
    jobs = []
    for place, (param, grad, held) in enumerate(zip(state.params, state.window.grads, state.states)):
        if grad is not None:
            scalars = {name for name, tensor in held.items() if tensor.shape != param.shape}
            jobs.append(_Job(place, *owners[place], sorted(held, key=scalars.__contains__)))
    return sorted(jobs, key=lambda job: -state.params[job.place].numel())
