"""The train step: the order of things within a call and within a window."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, NamedTuple, Sequence

from torch import Tensor

from . import buffers
from .backends import Backend
from .batches import Batch
from .compilation import CompileMode
from .counts import COUNT_FN_ADVICE, Count, count_items, first_dimensions, is_zero_on_host
from .errors import StepError
from .gradients import gradients_of, lent, take_gradients
from .hooks import Hook, HookEvent, emit
from .lifecycle import Step
from .optimizers import Owned, advance, step_eagerly
from .outputs import detached, detached_tensor
from .recipe import Recipe
from .skips import Alarm, initial_health
from .update import Closing, Outcome, Pass, apply_update, grad_scale, unscale_
from .window import Mean, merge


class StepOutput(NamedTuple):
    """The result of one call. Its tensors are detached, on the device, and never change later.

    Attributes:
        loss: This micro-batch's loss, neither divided nor scaled.
        aux: The rest of what `loss_fn` returned.
        closed_window: Whether this call ended a window. If not, the fields below are `None`.
        window_loss: The window's count-weighted mean loss.
        grad_norm: The norm of its gradient, before clipping.
        skipped: Whether its update was withheld.
    """

    loss: Tensor
    aux: Any
    closed_window: bool
    window_loss: Tensor | None = None
    grad_norm: Tensor | None = None
    skipped: Tensor | None = None


class OpenWindow(NamedTuple):
    mean: Mean
    micro_batches: int
    last_loss: Tensor
    buffers_before: buffers.Snapshot


class TrainStep(Step):
    """Call it with one micro-batch. Built by `make_train_step`.

    A call changes the step only once its loss, backward and gradient hooks have all returned, so one that raises
    leaves the open window as it was.
    """

    def __init__(self, recipe: Recipe, backend: Backend, compile: CompileMode) -> None:
        super().__init__(recipe.forward, backend, compile, f", accumulate={recipe.policy.accumulate}")
        self._recipe = recipe
        self._owned = Owned(recipe.optimizers, recipe.forward.model)
        self._health = initial_health(backend.device, scaled=recipe.forward.precision == "fp16")
        self._alarm = Alarm(backend.device)
        self._window: OpenWindow | None = None
        self._windows_closed = 0
        self._in_gradient_hook = False
        if recipe.hooks.after_backward or recipe.hooks.before_update:
            self._compilation.report.remark("Hooks that see gradients run between backward and the update.")

    @property
    def pending(self) -> int:
        """Micro-batches in the open window."""
        return 0 if self._window is None else self._window.micro_batches

    def __call__(self, /, *args: Any, **kwargs: Any) -> StepOutput:
        self._prepare()
        recipe, earlier = self._recipe, self._window
        batch = self._place(args, kwargs)
        count = self._count(batch)
        saved = earlier.buffers_before if earlier else self._save_buffers()
        micro_batches = self.pending + 1
        closes = micro_batches == recipe.policy.accumulate
        mean = earlier.mean if earlier else None

        result = self._forward_backward(batch, count, Closing(mean, count) if closes else None)
        if result.outcome is not None:
            return self._finish(result.loss, result.aux, micro_batches, saved, result.outcome)
        mean = merge(mean, Mean(result.loss.clone(), result.grads, count))
        window = OpenWindow(mean, micro_batches, result.loss, saved)
        if recipe.hooks.after_backward:
            scale = grad_scale(self._health, recipe.policy)
            self._show_gradients(recipe.hooks.after_backward, window, grad_scale=1.0 if scale is None else scale)
        if closes:
            return self._close_window(window, result.aux, routine=result.routine)
        self._window = window
        self._backend.barrier()
        return StepOutput(result.loss, result.aux, closed_window=False)

    def flush(self) -> StepOutput | None:
        """Close a short window. `None` if nothing is pending."""
        self._prepare()
        window = self._window
        if window is None:
            return None
        if self._recipe.hooks.before_update:  # the window must survive a hook that raises
            copies = {param: grad.clone() for param, grad in window.mean.grads.items()}
            window = window._replace(mean=window.mean._replace(grads=copies))
        return self._close_window(window, aux=None, routine=False)

    def close(self) -> None:
        """Free the compiled graphs. An open window is dropped, with a warning: `flush` first to apply it."""
        if self._closed:
            return
        super().close()
        dropped, self._window = self.pending, None
        self._alarm.warn(self._health)
        if dropped:
            message = f"The step was closed with {dropped} micro-batches pending. Call `flush()` first to apply them."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _prepare(self) -> None:
        self._check_usable()
        if self._in_gradient_hook:
            raise StepError("A step cannot be called or flushed from its own gradient hook. Do that from the loop.")
        self._owned = self._owned.refreshed(self._recipe.optimizers, self._recipe.forward.model)
        take_gradients(self._owned.params)  # leftovers do not count

    def _count(self, batch: Batch) -> Count:
        count = count_items(self._recipe.count_fn, batch)
        if count is None and self._recipe.policy.accumulate > 1:
            raise StepError(
                f"The tensors in this call disagree on the batch size ({sorted(first_dimensions(batch))}), which "
                f"accumulate={self._recipe.policy.accumulate} needs to weight it. {COUNT_FN_ADVICE}"
            )
        return 1 if count is None else count

    def _save_buffers(self) -> buffers.Snapshot:
        return buffers.snapshot(self._recipe.forward.model) if self._recipe.policy.skip_nonfinite else []

    def _forward_backward(self, batch: Batch, count: Count, closing: Closing | None) -> Pass:
        """Run the micro-batch. Given `closing`, a compiled graph may go on to make the update."""
        recipe, empty = self._recipe, is_zero_on_host(count)
        captured = self._compilation.next_call()
        result = None
        if captured is not None and not empty:
            if recipe.hooks.after_backward or recipe.hooks.before_update:
                closing = None
            result = captured.train(batch, recipe, self._owned, self._health, closing)
        if result is not None and (result.grads or result.outcome is not None):
            return result
        loss, aux = recipe.forward(*batch) if result is None else (result.loss, result.aux)
        aux = detached(aux) if result is None else aux
        grads = {} if empty else gradients_of(loss, self._owned.params, grad_scale(self._health, recipe.policy))
        routine = result is not None or (captured is not None and not empty and captured.ran_eagerly())
        return Pass(detached_tensor(loss), aux, grads, routine=routine)

    def _close_window(self, window: OpenWindow, aux: Any, routine: bool) -> StepOutput:
        recipe, mean = self._recipe, window.mean
        unscale_(mean.grads, grad_scale(self._health, recipe.policy))
        if recipe.hooks.before_update:
            self._show_gradients(recipe.hooks.before_update, window, window_loss=mean.loss)
        self._window = None  # clipping and the optimizer use up its gradients
        captured, outcome = self._compilation.captured, None
        # A one-off update is not worth a compile, unless running it eagerly would wait for an accelerator.
        if captured is not None and mean.grads and (routine or self._backend.device.type != "cpu"):
            outcome = captured.update(mean, recipe, self._owned, self._health)
        if outcome is None:
            outcome = apply_update(mean, self._health, recipe.policy, partial(step_eagerly, recipe.optimizers))
        return self._finish(window.last_loss, aux, window.micro_batches, window.buffers_before, outcome)

    def _finish(
        self, loss: Tensor, aux: Any, micro_batches: int, saved: buffers.Snapshot, outcome: Outcome
    ) -> StepOutput:
        window_loss, grad_norm, skipped, self._health = outcome
        self._window = None
        buffers.restore_if(skipped, saved)
        index = self._windows_closed
        self._windows_closed += 1
        advance(self._recipe.schedulers)
        self._backend.barrier()
        if self._recipe.hooks.after_update:
            event = self._event(
                loss, micro_batches, index, window_loss=window_loss, grad_norm=grad_norm, skipped=skipped
            )
            emit(self._recipe.hooks.after_update, event)
        self._alarm.check(self._health, self._windows_closed)
        return StepOutput(loss, aux, True, window_loss, grad_norm, skipped)

    def _show_gradients(self, hooks: Sequence[Hook], window: OpenWindow, **details: Any) -> None:
        event = self._event(window.last_loss, window.micro_batches, self._windows_closed, **details)
        self._in_gradient_hook = True
        try:
            with lent(window.mean.grads, self._owned.params):
                emit(hooks, event)
        finally:
            self._in_gradient_hook = False

    def _event(self, loss: Tensor, micro_batches: int, index: int, **details: Any) -> HookEvent:
        return HookEvent(self._recipe.forward.model, self._recipe.optimizer, loss, micro_batches - 1, index, **details)
