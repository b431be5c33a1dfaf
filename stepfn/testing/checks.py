"""The assertions."""

from __future__ import annotations

import contextlib
import math
import re
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, Sequence

from torch import Tensor, nn

from ..body.links import AnyRule
from ..core.counts import CountFn
from ..core.errors import StepError, bad_argument, one_or_many
from ..distributed import plain_names
from ..parts.losses import LossFn
from ..parts.report import FOUND
from ..steps.base import Step, eval_mode
from ..steps.predict import PredictStep
from ..steps.train import StepOutput, TrainStep
from .batches import check_batches, cut_in_two
from .comparisons import check_tolerances, differences_of, fail_on, identical, listed
from .events import parameters_of
from .runs import train, trajectory, undone, window_of

__tracebackhide__ = True  # pytest then shows a failure at the user's line

# How `explain` begins a line when a step has stopped compiling, which hides any further recompile.
GAVE_UP = ("Not compiled: the loss", "Not compiled: more variants")


def assert_updates(
    step: TrainStep, model: nn.Module, batch: Any, *, frozen: str | Sequence[str] = (), updates: int = 3
) -> None:
    """Assert that training on `batch` changes every trainable parameter of `model`, and no frozen one.

    Args:
        frozen: Names of parameters or submodules that must not change, besides those without `requires_grad`.
        updates: How many to make. One is too few after a warm-up from 0, or behind a layer that starts at 0.
    """
    still = _frozen_names(model, one_or_many("frozen", frozen, str, "pass names of parameters or submodules"))
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise StepError("model= has lazy parameters, with no values to compare. Run a forward pass first.")
    with undone(step, model) as state:
        before = _weights(model)
        outputs = list(train(step, [batch], updates))
        after = _weights(model)
    optimized, faults = _optimized_names(state), []
    for name, old in before.items():
        changed = not identical(after[name], old)
        if changed and name in still:
            faults.append(f"{name} is frozen, but changed")
        elif (old.isfinite() & ~after[name].isfinite()).any():
            faults.append(f"{name} is no longer finite")
        elif not changed and name not in still:
            why = "its gradient or its learning rate is missing or 0" if name in optimized else "no optimizer has it"
            faults.append(f"{name} is trainable, but did not change: {why}")
    fail_on(faults, f"After {updates} updates{_skips(outputs)}:")


def assert_overfits(step: TrainStep, batch: Any, *, below: float | None = None, updates: int = 200) -> None:
    """Assert that training on `batch` alone takes the loss under `below`, by default a tenth of the first loss."""
    if below is not None and (not isinstance(below, (int, float)) or math.isnan(below)):
        raise bad_argument("below", below, "pass the loss to reach, or None for a tenth of the first loss")
    losses, outputs = [], []
    with undone(step) as state:
        for output in train(step, [batch], updates):
            if output.window_loss is None:
                continue
            losses.append(float(output.window_loss))
            outputs.append(output._replace(aux=None))
            if below is None and losses[0] <= 0:
                raise StepError(f"The first loss is {losses[0]:.4g}, so a tenth of it is no goal. Pass below=.")
            below = losses[0] / 10 if below is None else below
            if losses[-1] < below and not output.skipped:  # an empty window reports a loss of 0
                return
        after = step.state_dict()["model"]
    stuck = [name for name in _optimized_names(state) if name in after and identical(after[name], state["model"][name])]
    heading = (
        f"The loss did not fall under below={below:.4g} in updates={updates}{_skips(outputs)}: "
        f"it began at {losses[0]:.4g} and ended at {losses[-1]:.4g}."
    )
    raise AssertionError(listed(heading, [f"{name} never changed" for name in stuck]))


def assert_accumulates(
    model: nn.Module,
    batch: Any,
    *,
    loss_fn: LossFn | None = None,
    count_fn: CountFn | None = None,
    grad_rule: AnyRule | None = None,
    parts: Iterable[Any] | None = None,
    training: bool = False,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """Assert that accumulating over parts of `batch` gives the loss and the gradient of the whole.

    It builds its own steps to compare gradients, since an update such as Adam's hides most of an error in them.

    Args:
        parts: The micro-batches that make up `batch`. By default it is cut into two of unequal sizes.
        training: Keep the model's modes. By default it runs in eval mode, where dropout and BatchNorm do not differ.
        rtol: The allowed difference, as a share of each tensor's largest entry.
        atol: What is allowed on top of that.
    """
    differences = partial(differences_of, *check_tolerances(rtol, atol))
    parts = cut_in_two(batch) if parts is None else check_batches("parts", parts, at_least=2)
    measure = partial(window_of, model, {"loss_fn": loss_fn, "count_fn": count_fn, "grad_rule": grad_rule})
    with contextlib.nullcontext() if training else eval_mode(model):
        whole, accumulated = measure([batch]), measure(parts)
    counted = (
        " count_fn is None, so each weighs what its loss was divided by, or else its rows." if count_fn is None else ""
    )
    heading = (
        f"Accumulating {len(parts)} parts differs from the joined batch.{counted}\n"
        "count_fn must return how many items the loss is the mean of, and no item's loss may depend on the others:"
    )
    fail_on(differences(accumulated, whole), heading)


def assert_agree(
    first: TrainStep,
    second: TrainStep,
    batches: Iterable[Any],
    *,
    updates: int = 4,
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> None:
    """Assert that two steps give the same losses, gradient norms, weights and buffers.

    Both start from the weights of `first` and from the same random streams. They may share a model.

    Args:
        batches: All are used, and again from the start until there have been `updates` updates.
        updates: The default is enough for `compile="auto"` to leave its eager calls behind.
        rtol: The allowed difference, as a share of each tensor's largest entry.
        atol: What is allowed on top of that.
    """
    differences = partial(differences_of, *check_tolerances(rtol, atol))
    batches = check_batches("batches", batches, at_least=1)
    with undone(first) as start:
        our_calls, our_model = trajectory(first, batches, updates)
    with undone(second) as state:
        second.load_state_dict({**state, "model": start["model"]})
        their_calls, their_model = trajectory(second, batches, updates)
    calls = (
        [f"at call {number}, {fault}" for fault in differences(ours, theirs)]
        for number, (ours, theirs) in enumerate(zip(our_calls, their_calls), start=1)
    )
    earliest = next(filter(None, calls), [])  # later ones follow from it
    caught = [line for step in (first, second) for line in step.explain().splitlines() if FOUND in line]
    fail_on([*earliest, *differences(our_model, their_model), *caught], "The first step disagrees with the second:")


@contextlib.contextmanager
def assert_no_recompile(step: Step | PredictStep) -> Iterator[None]:
    """Assert that a train or eval step compiles nothing again within the block. Its first compiles are allowed."""
    if not isinstance(step, (Step, PredictStep)):
        raise bad_argument("step", step, "pass a train step or an eval step")
    known = step.explain().splitlines()
    yield
    lines = step.explain().splitlines()
    compiled = any(line.startswith("Compiled") for line in lines)
    for line in known:  # one at a time, since the same line can come again
        if line in lines:
            lines.remove(line)
    faults = [line for line in lines if "; recompiled because" in line or line.startswith(GAVE_UP)]
    untimed = [re.sub(r" in [\d.]+ s;", ";", line) for line in faults]  # so that a failure reads the same every time
    fail_on(untimed, "The step recompiled, or stopped compiling:")
    if not compiled:
        raise AssertionError(
            "The step has compiled nothing, so the block shows nothing about recompiles. Call it more often, or "
            f"build it with compile=True.\n{step.explain()}"
        )


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: param.detach().to("cpu", copy=True) for name, param in parameters_of(model).items()}


def _frozen_names(model: nn.Module, prefixes: Sequence[str]) -> set[str]:
    params, plain_name = parameters_of(model), plain_names(model)
    frozen = {id(param) for param in params.values() if not param.requires_grad}
    every_name = list(model.named_parameters(remove_duplicate=False))  # a tied weight has several
    for prefix in prefixes:
        found = {id(param) for name, param in every_name if f"{plain_name(name)}.".startswith(f"{prefix}.")}
        if not found:
            raise bad_argument("frozen", prefix, "use a name from `model.named_parameters()`, or its submodule's")
        frozen |= found
    return {name for name, param in params.items() if id(param) in frozen}


def _optimized_names(state: Mapping[str, Any]) -> list[str]:
    return [name for optimizer in state["optimizers"] for group in optimizer["parameters"] for name in group]


def _skips(outputs: Sequence[StepOutput]) -> str:
    skipped = sum(bool(output.skipped) for output in outputs)
    return f", of which {skipped} were skipped as empty or not finite" if skipped else ""
