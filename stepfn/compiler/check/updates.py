"""Checking an update against the optimizer's own `step`, one parameter at a time.

Both start from the program's own gradients. From two sets that differ by noise, Adam could move a weight either way.
"""

import collections
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...body.average import move_target_, without_target
from ...body.close import Outcome, apply_update
from ...body.norms import Verdict, clip_
from ...core.gradients import Gradients
from ...core.trees import map_leaves
from ...parts.optimizers import COUNTERS, Owned
from ...parts.recipe import Recipe
from ..bodies import UpdateState
from ..flat import SAMPLED, miniature, spaced
from ..programs import Ready, raised
from ..trace.optimizers import ELEMENTWISE, KERNEL_CHOICES
from .rehearsal import Parked, Rehearsal
from .sketches import Sketches, first_fault, readable, sketch, sketches_of

ROUNDING = 1e-3  # of a change; a bias correction in float32 loses three digits


def updated_tensors(params: list[Tensor], states: list[dict[str, Any]]) -> list[Tensor]:
    return [tensor for param, held in zip(params, states) if param.requires_grad for tensor in (param, *held.values())]


def rehearsed_fault(recipe: Recipe, owned: Owned, ready: Ready, state: UpdateState) -> tuple[str | None, bool]:
    """What is wrong with a program that makes only the update, and whether that was skipped. Nothing is changed."""
    before = Parked({})
    try:
        given = state = miniature(state) if ready.program.elementwise else state
        before = Parked.of(_with_gradients(state))
        if ready.program.elementwise:  # a fused kernel writes the clipped gradients back
            given = state._replace(window=map_leaves(lambda tensor: tensor.clone(), state.window))
        outcome = ready._replace(call=lambda: ready.call()._replace(state=given)).run()
        return update_fault(recipe, owned, state, before, outcome), bool(outcome.skipped)
    except Exception as error:
        return raised(error), False
    finally:
        before.restore()


def _with_gradients(state: UpdateState) -> list[Tensor]:
    owned = zip(state.params, state.states, state.window.grads)
    return [tensor for param, held, grad in owned if grad is not None for tensor in (param, *held.values())]


def update_fault(recipe: Recipe, owned: Owned, state: UpdateState, before: Parked, outcome: Outcome) -> str | None:
    """What is wrong with an update that has been made to `state`, whose tensors were as in `before`."""
    faults: list[str | None] = []

    def optimize(grads: Gradients, verdict: Verdict) -> None:
        names = owned.names.values()
        for name, param, held, (twin, group) in zip(names, state.params, state.states, _shadows(recipe.optimizers)):
            if param in grads and not any(faults):
                labels = [f"the update of {name}", *(f"the update of {key} for {name}" for key in held)]
                take = partial(_sample, type(twin) in ELEMENTWISE)
                old = {label: take(before[tensor]) for label, tensor in zip(labels, (param, *held.values()))}
                got = {label: sketch(take(new), old[label]) for label, new in zip(labels, (param, *held.values()))}
                eager = partial(
                    _eager_changes, partial(_step, twin, group), old, list(held), take(grads[param]), verdict
                )
                rounding = max(ROUNDING, 4 * torch.finfo(param.dtype).eps)
                faults.append(first_fault(got, eager(0, 0), rounding, eager))

    health, window, tainted, norm = map_leaves(readable, (state.health, state.window, state.tainted, state.norm))
    expected = apply_update(health, recipe.policy, optimize, window.mean(state.params), tainted, norm)
    if expected.skipped and outcome.skipped:  # an overflow may be infinite in one and NaN in the other
        outcome = outcome._replace(grad_norm=expected.grad_norm)
    rounding = max(ROUNDING, 2 * torch.finfo(expected.window_loss.dtype).eps)
    reported = first_fault(_reported(outcome), _reported(expected), rounding, lambda *_: {})
    return reported or next(filter(None, faults), None)


def _sample(is_elementwise: bool, tensor: Tensor) -> Tensor:
    """Copies of a whole weight and its moments would raise the peak of memory."""
    if not is_elementwise or tensor.numel() < 2 * SAMPLED:
        return tensor
    return spaced(readable(tensor.detach()).reshape(-1))


def _reported(outcome: Outcome) -> Sketches:
    *values, health, _ = outcome
    names = ("window_loss", "grad_norm", "skipped", "the skips in a row", "the alarm", "the loss scale", "its counter")
    return sketches_of(dict(zip(names, (*values, *health.tensors()))))


def _shadows(optimizers: tuple[Optimizer, ...]) -> Iterator[tuple[Optimizer, dict[str, Any]]]:
    """For each parameter, a copy of its optimizer, and its group."""
    for optimizer in optimizers:
        twin = object.__new__(type(optimizer))  # `copy.copy` would add to the original's defaults
        vars(twin).update(vars(optimizer))
        vars(twin).pop("step", None)  # a scheduler's wrapper, which steps the original
        for group in optimizer.param_groups:
            yield from [(twin, group)] * len(group["params"])


def _step(twin: Optimizer, group: dict[str, Any], param: Tensor, held: dict[str, Any]) -> None:
    settings = map_leaves(lambda value: value.item() if isinstance(value, Tensor) else value, {**group, "params": ()})
    twin.param_groups = [{**settings, **dict.fromkeys(KERNEL_CHOICES, False), "params": [param]}]
    twin.state = collections.defaultdict(dict, {param: without_target(held)})
    twin.step()
    move_target_(param, held)
    twin.param_groups, twin.state = [], collections.defaultdict(dict)


def _eager_changes(
    shadow: Callable[[Tensor, dict[str, Any]], None],
    old: dict[str, Tensor],
    keys: list[str],
    grad: Tensor,
    verdict: Verdict,
    seed: int,
    strength: float,
) -> Sketches:
    devices = [grad.device, *("cpu" if key in COUNTERS else grad.device for key in keys)]  # as torch keeps them
    param, *held = copies = [tensor.to(device, copy=True) for tensor, device in zip(old.values(), devices)]
    if not verdict.skipped:
        param.grad = grad.clone()
        clip_([param.grad], verdict)
        step = partial(shadow, param, dict(zip(keys, held)))
        if strength:
            with Rehearsal(torch.get_rng_state(), seed, strength):
                step()
        else:
            step()
        param.grad = None
    return {label: sketch(after.to(grad.device), before) for (label, before), after in zip(old.items(), copies)}
