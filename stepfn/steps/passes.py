"""Running micro-batches forward and backward: for the first time, and again for a rule or a closure."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..body.close import grad_scale, settled
from ..body.health import Health
from ..body.mean import Mean, merge
from ..body.norms import is_nonfinite, norm_of, spoil_if
from ..core import buffers, internals
from ..core.batches import Batch, copy_batch
from ..core.counts import Count, is_zero_on_host
from ..core.divisors import watching
from ..core.gradients import Gradients, gradients_of, lent, swapped
from ..core.interrupts import holding
from ..core.trees import detached, detached_tensor
from ..parts.backend import Backend
from ..parts.hooks import Hook, HookEvent, emit
from ..parts.optimizers import Owned
from ..parts.recipe import Closing, Pass, Recipe, Recorded, Window
from ..parts.replicas import Place, Replicas, running
from ..parts.streams import get_streams, set_streams
from .compilation import Compilation

# From the divisors of a micro-batch's loss to its weight.
Weigh = Callable[[Sequence[Count]], Count]


class Passes:
    def __init__(self, recipe: Recipe, backend: Backend, compilation: Compilation, replicas: Replicas | None) -> None:
        self.owned = Owned(recipe.optimizers, recipe.forward.model, replicas)
        self._replicas = replicas
        self.in_user_code = False
        self._recipe = recipe
        self._backend = backend
        self._compilation = compilation

    def record(self, batch: Batch) -> Recorded:
        return Recorded(copy_batch(batch), 0, get_streams(self._backend), self._modes())

    def run(self, batch: Batch, items: Count | Weigh, health: Health, closing: Closing | None = None) -> Pass:
        """Run one micro-batch. Given `closing`, a compiled graph may go on to make the update."""
        with running(self._replicas):
            return self._run(batch, items, health, closing)

    def _run(self, batch: Batch, items: Count | Weigh, health: Health, closing: Closing | None) -> Pass:
        recipe, counted = self._recipe, callable(items)
        captured = self._compilation.captured if callable(items) or not is_zero_on_host(items) else None
        result = None if captured is None else captured.train(batch, self.owned, health, closing)
        if result is not None:
            return (
                result
                if result.outcome
                else result._replace(items=items(result.divisors) if callable(items) else items)
            )
        with self._compilation.around_python(batch):
            with self._backend.eager_context(), watching(counted, recipe.forward.model) as divisors_of, holding(False):
                loss, aux = recipe.forward(*batch)
            aux, items = detached(aux), items(divisors_of(loss)) if callable(items) else items
            params, scale, empty = self.owned.params, grad_scale(health, recipe.policy), is_zero_on_host(items)
            shared = None if self._replicas is None else self._replicas.differentiate(loss, items, params, scale)
            grads = shared.grads if shared else {} if empty else gradients_of(loss, params, scale)
        routine = not empty if captured is None else captured.ran_eagerly()
        # What is a one-off here may be the rule on another rank, and all must take the same route.
        return Pass(detached_tensor(loss), aux, grads, None, routine or shared is not None, shared, items=items)

    def replay(self, window: Window, health: Health, indices: Iterator[int], weights: Gradients | None = None) -> Mean:
        """The window's loss and unscaled gradient with `weights` in place, leaving no trace."""
        mean, pass_index = None, next(indices)
        with holding(True), self._undone(), swapped(weights or {}), torch.enable_grad():
            buffers.restore(window.buffers_before)
            for index, (batch, items, streams, modes) in enumerate(window.recorded, start=1):
                set_streams(self._backend, streams)
                self._set_modes(modes)
                result = self.run(copy_batch(batch), items, health)
                mean = merge(mean, result.mean(), may_fail=False)
                so_far = window._replace(mean=mean, micro_batches=index, last_loss=result.loss)
                self.after_backward(so_far, health, pass_index)
        assert mean is not None
        return settled(mean, grad_scale(health, self._recipe.policy), partial(self.reduce, window))

    def reduce(self, window: Window, mean: Mean) -> Mean:
        if self._replicas is None:
            return mean
        return self._replicas.average(mean, self.owned.params, Place(window.number, window.micro_batches))

    def after_backward(self, window: Window, health: Health, pass_index: int = 0) -> None:
        if self._recipe.hooks.after_backward:
            scale = grad_scale(health, self._recipe.policy)
            details = {"pass_index": pass_index, "grad_scale": 1.0 if scale is None else scale}
            self.show_gradients(self._recipe.hooks.after_backward, window, **details)

    def show_gradients(self, hooks: Sequence[Hook], window: Window, **details: Any) -> None:
        """A hook may edit them, but cannot hide an overflow, as clipping by value would."""
        grads = window.mean.grads
        bad = is_nonfinite(norm_of(list(grads.values()))) if grads and self._recipe.policy.skip_nonfinite else None
        with self.user_code(), lent(grads, self.owned.params):
            emit(hooks, self.event(window.last_loss, window.micro_batches, window.number, **details))
        if bad is not None and grads:
            spoil_if(bad, grads)

    def event(self, loss: Tensor, micro_batches: int, number: int, **details: Any) -> HookEvent:
        return HookEvent(self._recipe.forward.model, self._recipe.optimizer, loss, micro_batches - 1, number, **details)

    @contextlib.contextmanager
    def user_code(self) -> Iterator[None]:
        """Marks the stretches in which the step must not be entered again."""
        before, self.in_user_code = self.in_user_code, True
        try:
            with holding(False):
                yield
        finally:
            self.in_user_code = before

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        saved, streams = buffers.snapshot(self._recipe.forward.model), get_streams(self._backend)
        modes = self._modes()
        try:
            yield
        finally:
            buffers.restore(saved)
            set_streams(self._backend, streams)
            self._set_modes(modes)

    def _modes(self) -> list[bool]:
        return [module.training for module in internals.submodules(self._recipe.forward.model)]

    def _set_modes(self, modes: list[bool]) -> None:
        for module, training in zip(internals.submodules(self._recipe.forward.model), modes):
            if module.training != training:
                module.training = training
