"""The update through torch's fused kernels, which clip and skip by tensors on the device.

Only the arithmetic on scalars is compiled, so a deeper model takes no more launches and no longer to compile.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, optim
from torch._C import _increment_version
from torch.optim import Optimizer

from ...body.close import Outcome, apply_update
from ...body.health import Health
from ...body.mean import Mean
from ...body.norms import Policy, Verdict
from ...core import bulk, internals
from ...core.trees import leaves_of
from ...parts.optimizers import owned_parameters
from ...parts.recipe import Recipe
from ..bodies import UpdateState
from ..programs import Program
from ..trace.optimizers import SCHEDULED, Layout
from ..trace.tracing import Call, NotYet

Group = dict[str, Any]
# A parameter, its gradient and its state.
Member = tuple[Tensor, Tensor, dict[str, Tensor]]


def has_a_kernel(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (optim.Adam, optim.AdamW, optim.SGD):
        return False
    numbers = not any(isinstance(value, Tensor) for group in optimizer.param_groups for value in _numbers(group))
    return numbers and all(param.dtype in bulk.FUSED_DTYPES for param in owned_parameters([optimizer]))


def constants(optimizers: Sequence[Optimizer]) -> tuple[float, ...]:
    """The settings that a schedule may change, and that the kernels take as numbers."""
    return tuple(float(value) for item in optimizers for group in item.param_groups for value in _numbers(group))


def suits(optimizers: Sequence[Optimizer], state: Any) -> bool:
    for group, members in _groups(optimizers, state):
        for param, grad, held in members:
            if not held.keys() >= set(_state_names(group)):
                raise NotYet("the optimizer creates its state on a parameter's first update")
            moments = [held[name] for name in _state_names(group) if name != "step"]
            if not bulk.can_fuse(param, grad, *moments) or ("step" in held and held["step"].dtype != torch.float32):
                return False
    return True


def program(build: Callable[[list[Tensor], Call], Program], recipe: Recipe, layout: Layout, example: Any) -> Program:
    """`build` compiles a call with its tensors."""
    body = partial(_judged, recipe.policy, _places_of_rates(layout))
    scalars = _scalars(example)
    judge: Any = build(_tensors(scalars), Call(body, scalars)).run

    @torch.no_grad()
    def run(_: list[Any], call: Callable[[], Call]) -> Outcome:
        state = UpdateState(*call().state)
        outcome, rates, advance, control = judge(_tensors(_scalars(state)), None)
        for rate, (group, members) in zip(rates, _groups(recipe.optimizers, state)):
            for dtype in dict.fromkeys(param.dtype for param, *_ in members):
                alike = [member for member in members if member[0].dtype == dtype]
                (_adam if "betas" in group else _sgd)(group, alike, advance, lr=rate, **control)
        _increment_version([param for param, grad in zip(state.params, state.window.grads) if grad is not None])
        return outcome  # type: ignore[no-any-return]

    return Program(run, elementwise=True)


def _scalars(state: UpdateState) -> tuple[Any, ...]:
    window = state.window
    grads = [grad for grad in window.grads if grad is not None]
    norms = internals.wide_norms(grads) if state.norm is None else F.pad(state.norm[None], (0, len(grads) - 1))
    return state.health, state.scheduled, norms, window.loss, window.items, state.tainted


def _tensors(scalars: tuple[Any, ...]) -> list[Tensor]:
    return [*scalars[0].tensors(), *(tensor for tensor in scalars[1:] if tensor is not None)]


def _judged(
    policy: Policy, places: list[int], inputs: list[Any], health: Health, scheduled: Tensor, norms: Tensor, *window: Any
) -> tuple[Outcome, list[Tensor], Tensor, dict[str, Tensor | None]]:
    (loss, items, tainted), norm = window, torch.linalg.vector_norm(norms)
    verdicts: list[Verdict] = []
    mean = Mean(loss, {norm: norm}, 1 if items is None else items)
    outcome = apply_update(health, policy, lambda _, verdict: verdicts.append(verdict), mean, tainted, norm)
    ((_, _, skipped, factor),) = verdicts
    control = {
        "found_inf": None if skipped is None else skipped.float(),
        "grad_scale": None if factor is None else factor.reciprocal(),
    }
    return outcome, [scheduled[place].float() for place in places], (~outcome.skipped).float(), control


def _places_of_rates(layout: Layout) -> list[int]:
    """Where each group's learning rate is among the scheduled values."""
    settings = [setting for _, groups in layout for _, of_group in groups for setting in of_group]
    names = [name for name, value in settings for leaf in leaves_of(value) if leaf is SCHEDULED]
    return [place for place, name in enumerate(names) if name == "lr"]


def _groups(optimizers: Sequence[Optimizer], state: UpdateState) -> Iterator[tuple[Group, list[Member]]]:
    remaining: Iterator[Any] = zip(state.params, state.window.grads, state.states)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            members = [next(remaining) for _ in group["params"]]
            yield group, [member for member in members if member[1] is not None]


def _numbers(group: Group) -> tuple[Any, ...]:
    return (*(group["betas"] if "betas" in group else [group["momentum"]]), group["weight_decay"])


def _state_names(group: Group) -> list[str]:
    if "betas" not in group:
        return ["momentum_buffer"] if group["momentum"] else []
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else []), "step"]


def _adam(group: Group, members: list[Member], advance: Tensor, **control: Any) -> None:
    params, grads, states = map(list, zip(*members))
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
    held: Any = [[state[name] for state in states] if name in _state_names(group) else [] for name in names]
    settings = {name: group[name] for name in ("amsgrad", "weight_decay", "eps", "maximize")}
    torch._foreach_add_(held[-1], [advance] * len(params))
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(params, grads, *held, beta1=group["betas"][0], beta2=group["betas"][1], **settings, **control)


def _sgd(group: Group, members: list[Member], advance: Tensor, **control: Any) -> None:
    params, grads, states = map(list, zip(*members))
    held = [state["momentum_buffer"] for state in states] if group["momentum"] else []
    settings = {name: group[name] for name in ("weight_decay", "momentum", "dampening", "nesterov", "maximize")}
    torch._fused_sgd_(params, grads, held, is_first_step=False, **settings, **control)
