"""Optimizers that need more from a loop than gradients in `.grad`."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence, Tuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..body.mean import share
from ..core.counts import Count
from ..core.errors import StepError
from ..core.gradients import Gradients, no_gradient

# For each micro-batch, its gradients with their autograd history, and its count.
Histories = Tuple[Tuple[Gradients, Count], ...]


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Those inside a wrapper such as SAM's."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}


def is_second_order(optimizer: Any) -> bool:
    """Whether it differentiates the gradients again. timm marks those, and pytorch_optimizer's can take a `hessian`."""
    named = (
        "hessian" in type(optimizer).__name__.lower() or "hessian" in inspect.signature(type(optimizer).step).parameters
    )
    inner = inner_optimizers(optimizer).values()
    return bool(getattr(optimizer, "is_second_order", named)) or any(map(is_second_order, inner))


def is_private(optimizer: Any) -> bool:
    """Opacus's optimizers make the gradient themselves, from what their hooks have gathered for each example."""
    return hasattr(type(optimizer), "grad_samples")


def undoing_samples(model: nn.Module) -> Callable[[], None]:
    """What takes back all that Opacus's hooks gather from now on."""
    held = {param: vars(param)["grad_sample"] for param in model.parameters() if "grad_sample" in vars(param)}
    held = {param: list(samples) if isinstance(samples, list) else samples for param, samples in held.items()}

    def undo() -> None:
        for param, samples in held.items():
            vars(param).update(grad_sample=samples, _forward_counter=0)
            vars(param).pop("_current_grad_sample", None)
        for module in (module for module in model.modules() if not held.keys().isdisjoint(module.parameters(False))):
            vars(module).pop("activations", None)
            vars(module).pop("max_batch_len", None)

    return undo


def clears_more(optimizer: Any) -> bool:
    """Whether it has a `zero_grad` of its own, which may clear more than `.grad`."""
    zero_grad = getattr(type(optimizer), "zero_grad", Optimizer.zero_grad)
    return not zero_grad.__module__.startswith("torch.")


def eager_only(optimizers: Sequence[Any]) -> str | None:
    """Why no part of a step with these optimizers can be compiled."""
    for optimizer in optimizers:
        if is_second_order(optimizer) or is_private(optimizer):
            need = "differentiates the gradients again" if is_second_order(optimizer) else "reads what hooks gather"
            return f"{type(optimizer).__name__} {need}"
    return None


def check_peculiar(optimizers: Sequence[Any], has_ranks: bool, replays: bool, **settings: bool) -> None:
    """`settings` say which of the options that change a gradient are in use."""
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if has_ranks and eager_only([optimizer]):
            raise StepError(
                f"optimizer={name} would work from each rank's own batch, and drive them apart. Use one process."
            )
        if replays and is_second_order(optimizer):
            raise StepError(f"optimizer={name} differentiates the first pass, so no rule can call `grad_at`.")
        for setting in (setting for setting, is_used in settings.items() if is_used and is_private(optimizer)):
            raise StepError(
                f"optimizer={name} makes and clips its own gradient, so it cannot go with {setting}. Leave that out."
            )


def gradients_with_history(loss: Tensor, params: list[Tensor]) -> Gradients:
    trained = [param for param in params if param.requires_grad]
    found = (
        torch.autograd.grad(loss, trained, create_graph=True, allow_unused=True)
        if trained and loss.requires_grad
        else ()
    )
    grads = {param: grad for param, grad in zip(trained, found) if grad is not None}
    if not grads:
        raise no_gradient(loss)
    return grads


def attach(histories: Histories, grads: Gradients) -> None:
    """Give the final `grads` the derivatives of the window's mean gradient. Their values stay."""
    total = sum(items for _, items in histories)
    for history, items in histories:
        for param in history.keys() & grads.keys():
            grads[param] = grads[param] + (history[param] - history[param].detach()) * share(items, total)
