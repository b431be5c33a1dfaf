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
from ..parts.losses import run_eagerly
from ..parts.optimizers import Owned
from ..parts.peculiar import gradients_with_history, is_second_order
from ..parts.recipe import Closing, Pass, Recipe, Recorded, Window
from ..parts.replicas import Overlap, Place, Receive, Replicas, running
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
        self._keeps_history = any(map(is_second_order, recipe.optimizers))

    def record(self, batch: Batch) -> Recorded:
        return Recorded(copy_batch(batch), 0, get_streams(self._backend), self._modes())

    def run(self, batch: Batch, items: Count | Weigh, health: Health, closing: Closing | None = None) -> Pass:
        """Run one micro-batch. Given `closing`, a compiled graph may go on to make the update."""
        with running(self._replicas):
            return self._run(batch, items, health, closing)

    def run_last(self, batch: Batch, items: Count | Weigh, health: Health, earlier: Mean | None, place: Place) -> Pass:
        """Run a window's last micro-batch while the ranks reduce. What it shares is the window's mean over them all."""
        record, saved = self.record(batch), buffers.snapshot(self._recipe.forward.model)
        result, mean = self._run_overlapping(batch, items, health, earlier, place)
        while mean is None:
            with self._undone():
                buffers.restore(saved)
                self._go_back_to(record)
                _, mean = self._run_overlapping(copy_batch(record.batch), result.items, health, earlier, place)
        return result._replace(shared=mean)

    @property
    def overlaps(self) -> bool:
        """Whether `run_last` applies. Hooks must see this rank's own gradient, and a CUDA graph cannot be paused."""
        if self._replicas is None or self._recipe.hooks.after_backward or self._compilation.replays_passes:
            return False
        return bool(self._replicas.early(self.owned.params))

    def _run_overlapping(
        self, batch: Batch, items: Count | Weigh, health: Health, earlier: Mean | None, place: Place
    ) -> tuple[Pass, Mean | None]:
        assert self._replicas is not None
        overlap = self._replicas.overlap(earlier, self.owned.params, place)
        try:
            with running(self._replicas):
                result = self._run(batch, items, health, None, overlap)
        except BaseException:
            overlap.abandon()
            raise
        return result, overlap.finish(result.mean())

    def _run(
        self,
        batch: Batch,
        items: Count | Weigh,
        health: Health,
        closing: Closing | None,
        overlap: Overlap | None = None,
    ) -> Pass:
        recipe, counted = self._recipe, callable(items)
        captured = self._compilation.captured if callable(items) or not is_zero_on_host(items) else None
        receive = None if overlap is None else _receiver(overlap, items)
        result = None if captured is None else captured.train(batch, self.owned, health, closing, receive)
        if result is not None:
            return (
                result
                if result.outcome
                else result._replace(items=items(result.divisors) if callable(items) else items)
            )
        if overlap is not None:
            overlap.abandon()  # a program may have failed halfway
        with self._compilation.around_python(batch):
            with self._backend.eager_context(), watching(counted, recipe.forward.model) as divisors_of, holding(False):
                loss, aux = run_eagerly(recipe.forward, *batch)
            divisors = divisors_of(loss)
            aux, items = detached(aux), items(divisors) if callable(items) else items
            params, scale, empty = self.owned.params, grad_scale(health, recipe.policy), is_zero_on_host(items)
            with contextlib.nullcontext() if overlap is None else overlap.around_backward(loss, items):
                shared = None if self._replicas is None else self._replicas.differentiate(loss, items, params, scale)
            history = gradients_with_history(loss, params) if self._keeps_history and not empty else None
            if history is not None:
                grads = {param: grad.detach() * (1.0 if scale is None else scale) for param, grad in history.items()}
            else:
                grads = shared.grads if shared else {} if empty else gradients_of(loss, params, scale)
        routine = not empty if captured is None else captured.ran_eagerly()
        # What is a one-off here may be the rule on another rank, and all must take the same route.
        return Pass(
            detached_tensor(loss), aux, grads, None, routine or shared is not None, shared, divisors, items, history
        )

    def replay(self, window: Window, health: Health, indices: Iterator[int], weights: Gradients | None = None) -> Mean:
        """The window's loss and unscaled gradient with `weights` in place, leaving no trace."""
        mean, pass_index, scale = None, next(indices), grad_scale(health, self._recipe.policy)
        with holding(True), self._undone(), swapped(weights or {}), torch.enable_grad():
            buffers.restore(window.buffers_before)
            for index, record in enumerate(window.recorded, start=1):
                self._go_back_to(record)
                batch = copy_batch(record.batch)
                if index == len(window.recorded) and self.overlaps:
                    return settled(self.run_last(batch, record.items, health, mean, _place_of(window)).mean(), scale)
                result = self.run(batch, record.items, health)
                mean = merge(mean, result.mean(), may_fail=False)
                so_far = window._replace(mean=mean, micro_batches=index, last_loss=result.loss)
                self.after_backward(so_far, health, pass_index)
        assert mean is not None
        return settled(mean, scale, partial(self.reduce, window))

    def reduce(self, window: Window, mean: Mean) -> Mean:
        if self._replicas is None:
            return mean
        return self._replicas.average(mean, self.owned.params, _place_of(window))

    def after_backward(self, window: Window, health: Health, pass_index: int = 0) -> None:
        if self._recipe.hooks.after_backward:
            scale = grad_scale(health, self._recipe.policy)
            details = {"pass_index": pass_index, "grad_scale": 1.0 if scale is None else scale}
            self.show_gradients(self._recipe.hooks.after_backward, window, None, **details)

    def show_gradients(self, hooks: Sequence[Hook], window: Window, bad: Tensor | None, **details: Any) -> None:
        """A hook may edit them, but cannot hide an overflow. `bad` says whether there is one, if that is known."""
        grads = window.mean.grads
        if bad is None and grads and self._recipe.policy.skip_nonfinite:
            bad = is_nonfinite(norm_of(list(grads.values())))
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

    def _go_back_to(self, record: Recorded) -> None:
        set_streams(self._backend, record.streams)
        self._set_modes(record.modes)

    def _modes(self) -> list[bool]:
        return [module.training for module in internals.submodules(self._recipe.forward.model)]

    def _set_modes(self, modes: list[bool]) -> None:
        for module, training in zip(internals.submodules(self._recipe.forward.model), modes):
            if module.training != training:
                module.training = training


def _place_of(window: Window) -> Place:
    return Place(window.number, window.micro_batches)


def _receiver(overlap: Overlap, items: Count | Weigh) -> Receive:
    """The micro-batch is weighed when its first gradient comes."""

    def receive(param: Tensor, grad: Tensor, divisors: Sequence[Count]) -> None:
        nonlocal items
        items = items(divisors) if callable(items) else items
        overlap.offer(param, grad, items)

    return receive
