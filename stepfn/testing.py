"""Checks for unit-testing your own steps. They raise `AssertionError`, and need no test framework.

A batch is one call's arguments: a tuple or list is passed by position, a mapping by keyword, and anything else as the
only argument. A check that trains puts the model, the optimizer, the scheduler and the random streams back afterwards.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import re
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from . import buffers
from .batches import Batch, copy_batch
from .checkpoint import plain_name
from .counts import CountFn, first_dimensions
from .errors import StepError, bad_argument, check_choice, check_number, check_positive_int, one_or_many
from .hooks import HookEvent, Hooks
from .lifecycle import Step, eval_mode
from .losses import LossFn
from .rules import GradRule
from .step import StepOutput, TrainStep
from .train import make_train_step
from .trees import map_leaves

__all__ = [
    "RecordedEvent",
    "assert_accumulates",
    "assert_agree",
    "assert_no_recompile",
    "assert_overfits",
    "assert_updates",
    "record_events",
]

__tracebackhide__ = True  # pytest then shows a failure at the user's line

HOOK_NAMES = tuple(field.name for field in dataclasses.fields(Hooks))
MOST_FAULTS_SHOWN = 10
# How `explain` begins a line when a step has stopped compiling, which hides any further recompile.
GAVE_UP = ("Not compiled: the loss", "Not compiled: more variants")


class RecordedEvent(NamedTuple):
    """One call of a hook.

    Attributes:
        hook: Its name, such as `"on_after_backward"`.
        event: What it was told.
        grads: Unscaled copies, on the host, of the `.grad`s that it saw, by parameter name.
    """

    hook: str
    event: HookEvent
    grads: dict[str, Tensor]


def record_events(*names: str) -> tuple[Hooks, list[RecordedEvent]]:
    """Hooks to build a step with, and the list that they fill. `names` picks some of the three."""
    events: list[RecordedEvent] = []

    def record(name: str, event: HookEvent) -> None:
        seen = {key: param.grad for key, param in _parameters(event.model).items() if param.grad is not None}
        grads = {key: (grad.detach() / event.grad_scale).cpu() for key, grad in seen.items()}
        events.append(RecordedEvent(name, event, grads))

    for name in names:
        check_choice("names", name, HOOK_NAMES)
    return Hooks(**{name: partial(record, name) for name in names or HOOK_NAMES}), events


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
    with _undone(step, model) as state:
        before = _weights(model)
        outputs = list(_train(step, [batch], updates))
        after = _weights(model)
    optimized, faults = _optimized_names(state), []
    for name, old in before.items():
        changed = not _identical(after[name], old)
        if changed and name in still:
            faults.append(f"{name} is frozen, but changed")
        elif (old.isfinite() & ~after[name].isfinite()).any():
            faults.append(f"{name} is no longer finite")
        elif not changed and name not in still:
            why = "its gradient or its learning rate is missing or 0" if name in optimized else "no optimizer has it"
            faults.append(f"{name} is trainable, but did not change: {why}")
    _fail_on(faults, f"After {updates} updates{_skips(outputs)}:")


def assert_overfits(step: TrainStep, batch: Any, *, below: float | None = None, updates: int = 200) -> None:
    """Assert that training on `batch` alone takes the loss under `below`, by default a tenth of the first loss."""
    if below is not None and (not isinstance(below, (int, float)) or math.isnan(below)):
        raise bad_argument("below", below, "pass the loss to reach, or None for a tenth of the first loss")
    losses, outputs = [], []
    with _undone(step) as state:
        for output in _train(step, [batch], updates):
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
    stuck = [
        name for name in _optimized_names(state) if name in after and _identical(after[name], state["model"][name])
    ]
    heading = (
        f"The loss did not fall under below={below:.4g} in updates={updates}{_skips(outputs)}: "
        f"it began at {losses[0]:.4g} and ended at {losses[-1]:.4g}."
    )
    raise AssertionError(_listed(heading, [f"{name} never changed" for name in stuck]))


def assert_accumulates(
    model: nn.Module,
    batch: Any,
    *,
    loss_fn: LossFn | None = None,
    count_fn: CountFn | None = None,
    grad_rule: GradRule | None = None,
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
    differences = partial(_differences, *_tolerances(rtol, atol))
    parts = _cut(batch) if parts is None else _batches("parts", parts, at_least=2)
    measure = partial(_window_of, model, {"loss_fn": loss_fn, "count_fn": count_fn, "grad_rule": grad_rule})
    with contextlib.nullcontext() if training else eval_mode(model):
        whole, accumulated = measure([batch]), measure(parts)
    counted = " count_fn is None, so each weighs as much as it has rows." if count_fn is None else ""
    heading = (
        f"Accumulating {len(parts)} parts differs from the joined batch.{counted}\n"
        "count_fn must return how many items the loss is the mean of, and no item's loss may depend on the others:"
    )
    _fail_on(differences(accumulated, whole), heading)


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
    differences = partial(_differences, *_tolerances(rtol, atol))
    batches = _batches("batches", batches, at_least=1)
    with _undone(first) as start:
        our_calls, our_model = _trajectory(first, batches, updates)
    with _undone(second) as state:
        second.load_state_dict({**state, "model": start["model"]})
        their_calls, their_model = _trajectory(second, batches, updates)
    calls = (
        [f"at call {number}, {fault}" for fault in differences(ours, theirs)]
        for number, (ours, theirs) in enumerate(zip(our_calls, their_calls), start=1)
    )
    earliest = next(filter(None, calls), [])  # later ones follow from it
    _fail_on([*earliest, *differences(our_model, their_model)], "The first step disagrees with the second:")


@contextlib.contextmanager
def assert_no_recompile(step: Step) -> Iterator[None]:
    """Assert that a train or eval step compiles nothing again within the block. Its first compiles are allowed."""
    if not isinstance(step, Step):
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
    _fail_on(untimed, "The step recompiled, or stopped compiling:")
    if not compiled:
        raise AssertionError(
            "The step has compiled nothing, so the block shows nothing about recompiles. Call it more often, or "
            f"build it with compile=True.\n{step.explain()}"
        )


@contextlib.contextmanager
def _undone(step: TrainStep, model: nn.Module | None = None) -> Iterator[dict[str, Any]]:
    """Gives the step's state, and loads it at the end. `model` adds the buffers that a state dict leaves out."""
    if not (isinstance(step, Step) and hasattr(step, "state_dict")):
        raise bad_argument("step", step, "pass what make_train_step returned")
    state, saved = step.state_dict(), [] if model is None else buffers.snapshot(model)
    try:
        yield state
    finally:
        buffers.restore(saved)
        step.load_state_dict(state)


def _train(step: TrainStep, batches: Sequence[Any], updates: int) -> Iterator[StepOutput]:
    """Go round `batches` until each has been used and at least `updates` windows have closed."""
    left = check_positive_int("updates", updates)
    for calls, batch in enumerate(itertools.cycle(batches), start=1):
        args, kwargs = copy_batch(_arguments(batch))  # a loss may edit its arguments
        output = step(*args, **kwargs)
        yield output
        left -= output.closed_window
        if left <= 0 and calls >= len(batches) and output.closed_window:
            return


def _trajectory(step: TrainStep, batches: Sequence[Any], updates: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """What each call reported, and the model's state at the end."""
    calls, applied = [], False
    for output in _train(step, batches, updates):
        closed = torch.tensor(output.closed_window)
        calls.append({"loss": output.loss, "grad_norm": output.grad_norm, "closed_window": closed})
        applied = applied or (output.closed_window and not output.skipped)
    if not applied:  # two steps that do nothing would agree
        raise AssertionError(f"On these batches, every update was skipped as empty or not finite by {step!r}.")
    return calls, step.state_dict()["model"]


def _window_of(model: nn.Module, options: Mapping[str, Any], batches: Sequence[Any]) -> dict[str, Any]:
    """The loss and the gradients of one window made of `batches`."""
    params = {name: param for name, param in _parameters(model).items() if param.requires_grad}
    if not params:
        raise StepError("model= has no parameter with requires_grad, so there is no gradient to compare.")
    hooks, events = record_events("on_before_optimizer_step")
    optimizer, leftovers = torch.optim.SGD(params.values(), lr=0.0), [param.grad for param in params.values()]
    step = make_train_step(model, optimizer, accumulate=len(batches), hooks=hooks, compile=False, **options)
    try:
        with step, _undone(step, model):
            *_, last = _train(step, batches, updates=1)
    finally:
        for param, grad in zip(params.values(), leftovers):
            param.grad = grad
    if last.skipped:  # both sides could be NaN or empty, and so agree
        raise AssertionError("There is no gradient to compare: it is not finite, or count_fn returned only 0.")
    grads = {f"the gradient of {name}": grad for event in events for name, grad in event.grads.items()}
    return {"the loss": last.window_loss, **grads}


def _arguments(batch: Any) -> Batch:
    if isinstance(batch, Mapping):
        return Batch((), dict(batch))
    is_sequence = isinstance(batch, (tuple, list)) and not isinstance(batch, nn.utils.rnn.PackedSequence)
    return Batch(tuple(batch) if is_sequence else (batch,), {})


def _batches(name: str, batches: Iterable[Any], at_least: int) -> list[Any]:
    one_batch = isinstance(batches, (Mapping, Tensor)) or (
        isinstance(batches, tuple) and any(isinstance(item, Tensor) for item in batches)
    )
    found = [] if one_batch or not isinstance(batches, Iterable) else list(batches)
    if len(found) < at_least:
        raise bad_argument(name, batches, f"pass a list of at least {at_least}, such as `[(x1, y1), (x2, y2)]`")
    return found


def _cut(batch: Any) -> list[Any]:
    """Two parts of unequal sizes, since equal ones would hide a count that is constant."""
    sizes = first_dimensions(_arguments(batch))
    if len(sizes) != 1 or min(sizes) < 3:
        raise StepError(
            f"batch= can be cut only if its tensors share a first dimension of at least 3, and they have "
            f"{sorted(sizes)}. Pass a larger batch, or its micro-batches as parts=."
        )

    def take(rows: slice, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf[rows] if leaf.ndim else leaf
        if first_dimensions(Batch((leaf,), {})):
            raise StepError(f"batch= holds a {type(leaf).__name__}, which cannot be cut. Pass its parts as parts=.")
        return leaf

    at = min(sizes) // 3
    return [map_leaves(partial(take, rows), batch) for rows in (slice(at), slice(at, None))]


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    if not isinstance(model, nn.Module):
        raise bad_argument("model", model, "pass the nn.Module that is trained")
    return {plain_name(name): param for name, param in model.named_parameters()}


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: param.detach().to("cpu", copy=True) for name, param in _parameters(model).items()}


def _frozen_names(model: nn.Module, prefixes: Sequence[str]) -> set[str]:
    params = _parameters(model)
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


def _identical(ours: Tensor, theirs: Tensor) -> bool:
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())


def _skips(outputs: Sequence[StepOutput]) -> str:
    skipped = sum(bool(output.skipped) for output in outputs)
    return f", of which {skipped} were skipped as empty or not finite" if skipped else ""


def _tolerances(rtol: float, atol: float) -> tuple[float, float]:
    return check_number("rtol", rtol, zero_allowed=True), check_number("atol", atol, zero_allowed=True)


def _differences(rtol: float, atol: float, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """A line for each tensor that differs. One that a backend does not report is `None`, and is left out."""
    faults = [f"{name} exists on one side only" for name in sorted(ours.keys() ^ theirs.keys())]
    for name, value in ours.items():
        if isinstance(value, Tensor) and isinstance(theirs.get(name), Tensor):
            fault = _difference(rtol, atol, _widened(value), _widened(theirs[name]))
            faults += [f"{name} {fault}"] if fault else []
    return faults


def _difference(rtol: float, atol: float, ours: Tensor, theirs: Tensor) -> str | None:
    if _identical(ours, theirs):
        return None
    # Against the largest entry, since rounding in a sum does not shrink with an entry that cancels to nearly 0.
    allowed = atol + rtol * float(theirs.abs().nan_to_num(0.0, 0.0).max())
    close = torch.isclose(ours, theirs, rtol=0.0, atol=allowed, equal_nan=True)
    if close.all():
        return None
    if ours.numel() == 1:
        return f"is {ours.item():.6g} against {theirs.item():.6g}"
    return f"differs by up to {float((ours - theirs)[~close].abs().max()):.3g}, where {allowed:.3g} is allowed"


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _fail_on(faults: Sequence[str], heading: str) -> None:
    if faults:
        raise AssertionError(_listed(heading, faults))


def _listed(heading: str, faults: Sequence[str]) -> str:
    hidden = len(faults) - MOST_FAULTS_SHOWN
    return "\n  ".join([heading, *faults[:MOST_FAULTS_SHOWN], *([f"and {hidden} more"] if hidden > 0 else [])])
