"""Optimizers whose `step` takes a closure: LBFGS, SAM wrappers, and others that may call it again."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..body.mean import Mean
from ..body.norms import Policy, Verdict, clip_, judge
from ..core import internals
from ..core.errors import StepError
from ..core.gradients import Gradients, lent, take_gradients
from .peculiar import inner_optimizers
from .prologues import only_reads_its_closure, takes_a_closure

BY_HAND = "Use make_manual_step, which leaves the order of passes to you."


class _NonFinite(Exception):
    """Unwinds the optimizer's `step` from inside its closure."""


class ClosureDriver:
    """Gives an optimizer a closure that evaluates the whole window at the current weights."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, policy: Policy) -> None:
        self._optimizer = optimizer
        self._model = model
        self._policy = policy
        # Most optimizers only take the gradient that is there. Once that is seen, nothing need be saved for undoing.
        self._evaluates_again = needs_closure(optimizer)
        self._first_step = True

    def step(
        self,
        params: list[Tensor],
        mean: Mean,
        replay: Callable[[], Mean],
        edited: bool,
        grads: Gradients,
        verdict: Verdict,
    ) -> Tensor | None:
        """An `Optimize`, once the first four arguments are bound. `edited`: a hook or a rule changed the gradients."""
        if verdict.skipped:
            return None
        clip_(grads.values(), verdict)
        saved = _Saved(self._optimizer, params) if self._evaluates_again or self._first_step else None
        given, stamp = dict(grads), internals.edit_stamp([*params, *grads.values()])
        calls = 0
        # Some SAM wrappers leave these at 0, and count on making the next first pass themselves.
        norms = [module for module in internals.submodules(self._model) if "momentum" in vars(module)]
        momenta = [norm.momentum for norm in norms]

        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            untouched = calls == 1 and stamp == internals.edit_stamp([*params, *given.values()])
            take_gradients(params)
            current = mean._replace(grads=given)
            if not (untouched and (saved is None or saved.weights_are_unchanged())):
                self._evaluates_again = True
                current = self._evaluate(replay, edited)
            for param, grad in current.grads.items():
                param.grad = grad
            return current.loss.clone()

        try:
            with lent(grads, params):
                self._optimizer.step(closure)  # type: ignore[arg-type]
        except BaseException as error:
            if saved is not None:
                saved.restore()
            if not isinstance(error, _NonFinite):
                raise
            if saved is None:
                raise StepError(f"A gradient was not finite in the middle of the optimizer's step. {BY_HAND}") from None
            return torch.ones_like(mean.loss, dtype=torch.bool)
        finally:
            for norm, momentum in zip(norms, momenta):
                norm.momentum = momentum
        self._first_step = False
        return None

    def _evaluate(self, replay: Callable[[], Mean], edited: bool) -> Mean:
        if edited:
            raise StepError(
                f"A hook or a rule edited the gradients, but {type(self._optimizer).__name__} computes them "
                f"again, which would lose the edit. {BY_HAND}"
            )
        mean = replay()
        verdict = judge(list(mean.grads.values()), self._policy)
        if verdict.skipped:
            raise _NonFinite
        clip_(mean.grads.values(), verdict)
        return mean


class _Saved:
    def __init__(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        self._weights = [(param, param.detach().clone()) for param in params]
        holders = (optimizer, *inner_optimizers(optimizer).values())
        states = {id(item.state): item.state for item in holders if hasattr(item, "state")}
        same: dict[int, Any] = {id(param): param for param in params}
        self._states = [(state, copy.deepcopy(dict(state), same)) for state in states.values()]

    def weights_are_unchanged(self) -> bool:
        return all(torch.equal(param, values) for param, values in self._weights)

    @torch.no_grad()
    def restore(self) -> None:
        for param, values in self._weights:
            param.copy_(values)
        for state, before in self._states:
            state.clear()
            state.update(before)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = _step_parameters(optimizer).get("closure")
    return hasattr(optimizer, "first_step") or (closure is not None and closure.default is closure.empty)


def wants_closure(optimizers: Sequence[Optimizer], has_rule: bool) -> bool:
    """Whether the step should pass a closure. Refuses optimizers that it could not drive correctly."""
    for optimizer in optimizers:
        _check_drivable(optimizer, alone=len(optimizers) == 1, has_rule=has_rule)
    optimizer = optimizers[0]
    kind: Any = type(optimizer)
    may_need = len(optimizers) == 1 and takes_a_closure(kind) and not only_reads_its_closure(optimizer)
    return needs_closure(optimizer) or may_need


def _check_drivable(optimizer: Optimizer, alone: bool, has_rule: bool) -> None:
    name, parameters = type(optimizer).__name__, _step_parameters(optimizer)
    required = [key for key, item in parameters.items() if item.default is item.empty and key != "closure"]
    if required or hasattr(optimizer, "set_closure"):
        wanted = repr(required[0]) if required else "a closure of its own making"
        raise StepError(f"optimizer={name} cannot be driven: its `step` needs {wanted}. {BY_HAND}")
    if not needs_closure(optimizer):
        return
    if "closure" not in parameters:
        raise StepError(f"optimizer={name} cannot be driven: it has two passes, and takes no closure. {BY_HAND}")
    if has_rule or not alone:
        other = "grad_rule" if has_rule else "another optimizer"
        raise StepError(f"optimizer={name} makes passes of its own, so it cannot go with {other}. {BY_HAND}")


def _step_parameters(optimizer: Optimizer) -> dict[str, inspect.Parameter]:
    parameters = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    return {item.name: item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)}
