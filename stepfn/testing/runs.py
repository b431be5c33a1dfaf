"""Training for a check, and undoing it."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import nn

from ..build import make_train_step
from ..core import buffers
from ..core.batches import copy_batch
from ..core.errors import StepError, bad_argument, check_positive_int
from ..steps.base import Step
from ..steps.train import StepOutput, TrainStep
from .batches import as_arguments
from .events import parameters_of, record_events

__tracebackhide__ = True


@contextlib.contextmanager
def undone(step: TrainStep, model: nn.Module | None = None) -> Iterator[dict[str, Any]]:
    """Gives the step's state, and loads it at the end. `model` adds the buffers that a state dict leaves out."""
    if not (isinstance(step, Step) and hasattr(step, "state_dict")):
        raise bad_argument("step", step, "pass what make_train_step returned")
    state, saved = step.state_dict(), [] if model is None else buffers.snapshot(model)
    try:
        yield state
    finally:
        buffers.restore(saved)
        step.load_state_dict(state)


def train(step: TrainStep, batches: Sequence[Any], updates: int) -> Iterator[StepOutput]:
    """Go round `batches` until each has been used and at least `updates` windows have closed."""
    left = check_positive_int("updates", updates)
    for calls, batch in enumerate(itertools.cycle(batches), start=1):
        args, kwargs = copy_batch(as_arguments(batch))  # a loss may edit its arguments
        output = step(*args, **kwargs)
        yield output
        left -= output.closed_window
        if left <= 0 and calls >= len(batches) and output.closed_window:
            return


def trajectory(step: TrainStep, batches: Sequence[Any], updates: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """What each call reported, and the model's state at the end."""
    calls, applied = [], False
    for output in train(step, batches, updates):
        closed = torch.tensor(output.closed_window)
        calls.append({"loss": output.loss, "grad_norm": output.grad_norm, "closed_window": closed})
        applied = applied or (output.closed_window and not output.skipped)
    if not applied:  # two steps that do nothing would agree
        raise AssertionError(f"On these batches, every update was skipped as empty or not finite by {step!r}.")
    return calls, step.state_dict()["model"]


def window_of(model: nn.Module, options: Mapping[str, Any], batches: Sequence[Any]) -> dict[str, Any]:
    """The loss and the gradients of one window made of `batches`."""
    params = {name: param for name, param in parameters_of(model).items() if param.requires_grad}
    if not params:
        raise StepError("model= has no parameter with requires_grad, so there is no gradient to compare.")
    hooks, events = record_events("on_before_optimizer_step")
    optimizer, leftovers = torch.optim.SGD(params.values(), lr=0.0), [param.grad for param in params.values()]
    step = make_train_step(model, optimizer, accumulate=len(batches), hooks=hooks, compile=False, **options)
    try:
        with step, undone(step, model):
            *_, last = train(step, batches, updates=1)
    finally:
        for param, grad in zip(params.values(), leftovers):
            param.grad = grad
    if last.skipped:  # both sides could be NaN or empty, and so agree
        raise AssertionError("There is no gradient to compare: it is not finite, or count_fn returned only 0.")
    grads = {f"the gradient of {name}": grad for event in events for name, grad in event.grads.items()}
    return {"the loss": last.window_loss, **grads}
