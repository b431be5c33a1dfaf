"""The train step: the order of things within a call and within a window."""

from __future__ import annotations

import itertools
import re
from functools import partial
from typing import Any, Mapping, NamedTuple, Sequence

from torch import Tensor

from ..body.average import Move
from ..body.close import Outcome, apply_update, close_window, grad_scale
from ..body.health import Alarm, initial_health
from ..body.mean import Mean, merge
from ..body.rules import apply_rule
from ..core import buffers
from ..core.batches import Batch
from ..core.counts import (
    BY_ROWS,
    Basis,
    Count,
    basis_of,
    count_items,
    is_zero_on_host,
    known_rows,
    weight_among,
)
from ..core.errors import StepError, check_positive_int
from ..core.gradients import take_gradients
from ..core.interrupts import holding
from ..parts.backend import Backend
from ..parts.closures import ClosureDriver
from ..parts.hooks import emit
from ..parts.optimizers import Trained, advance, step_eagerly
from ..parts.peculiar import clears_more, is_private, undoing_samples
from ..parts.recipe import Closing, Recipe, Recorded, Window
from ..parts.replicas import Place, Replicas
from ..parts.streams import get_streams, set_streams
from ..state.progress import Progress
from .averaging import Average, Ema
from .base import Step, Weighed, in_turn, warn_of_dropped
from .compilation import CompileMode
from .passes import Passes, Weigh
from .saving import Saver


class _StepFields(NamedTuple):
    loss: Tensor
    aux: Any
    closed_window: bool
    window_loss: Tensor | None = None
    grad_norm: Tensor | None = None
    skipped: Tensor | None = None


class StepOutput(_StepFields, Weighed):
    """The result of one call. Its tensors are detached, on the device, and never change later.

    Attributes:
        loss: This micro-batch's loss, neither divided nor scaled.
        aux: The rest of what `loss_fn` returned.
        closed_window: Whether this call ended a window. If not, the fields below are `None`.
        window_loss: The window's count-weighted mean loss.
        grad_norm: The norm of its gradient, before clipping.
        skipped: Whether its update was withheld.
    """

    _share: tuple[Any, ...] = ()

    def _weighing(
        self, loss: Tensor, count: Count | None, basis: Basis | None = None, replicas: Replicas | None = None
    ) -> StepOutput:
        """Note what this call adds to a `mean_loss`."""
        self._share, self._basis, self._replicas = (loss, count), basis, replicas
        return self


class TrainStep(Step):
    """Call it with one micro-batch. Built by `make_train_step`.

    A call changes the step only once its loss, backward, rule and gradient hooks have all returned, so one that raises
    leaves the open window as it was.
    """

    def __init__(self, recipe: Recipe, backend: Backend, compile: CompileMode, average: Ema | None = None) -> None:
        super().__init__(recipe.forward, backend, compile, f", accumulate={recipe.policy.accumulate}", recipe)
        self._recipe = recipe
        self._set_length(recipe.policy.accumulate)
        self._counts_from_loss = self._is_resized = self._in_window = False
        self._follow_length()
        self._is_private = any(map(is_private, recipe.optimizers))
        self._trained = Trained()
        self._average = None if average is None else Average(average, recipe.forward.model, backend.device)
        self._to_clear = list(filter(clears_more, recipe.optimizers))
        self._passes = Passes(recipe, backend, self._compilation, self._ranks)
        self._health = initial_health(backend.device, recipe.forward.precision == "fp16", recipe.policy.accumulate)
        self._alarm = Alarm(backend.device)
        self._window: Window | None = None
        self._windows_closed = 0
        self._closures = None
        if recipe.passes_closure:
            self._closures = ClosureDriver(recipe.optimizers[0], recipe.forward.model, recipe.policy)
        self._latest_basis: Basis | None = None
        self._replays = recipe.replays
        # The window must survive user code or a collective that raises.
        self._closing_may_fail = any((recipe.hooks.before_update, recipe.grad_rule, recipe.replays, self._ranks))
        # Of the call in progress: what its loss was divided by, and how the average is to move.
        self._divisors: Sequence[Count] = ()
        self._move: Move | None = None

    @property
    def accumulate(self) -> int:
        """Calls per update. It can be set between windows."""
        return self._length

    @accumulate.setter
    def accumulate(self, length: int) -> None:
        with self._turn:
            length = check_positive_int("accumulate", length)
            if length != self._length and (self.pending or self._in_window):
                raise StepError(
                    "`accumulate` cannot change inside a window. Set it when `step.pending` is 0, or `flush()` first."
                )
            self._set_length(length)
            self._is_resized = True

    def _set_length(self, length: int) -> None:
        """The policy keeps the first length, as fp16's divisor, so that compiled programs stay as they are."""
        self._length = length
        self._settings = re.sub(r"accumulate=\d+", f"accumulate={length}", self._settings)

    def _follow_length(self) -> None:
        """Once counts are read from the loss they stay so, which keeps the programs that do."""
        counts_matter = self._length > 1 or self._ranks is not None
        self._counts_from_loss |= counts_matter and self._recipe.count_fn is None
        self._compilation.learn(accumulates=self._length > 1, counted=self._counts_from_loss)

    @property
    def pending(self) -> int:
        """Micro-batches in the open window."""
        return 0 if self._window is None else self._window.micro_batches

    @in_turn
    def __call__(self, /, *args: Any, **kwargs: Any) -> StepOutput:
        self._prepare()
        batch = self._place(args, kwargs)
        count = count_items(self._recipe.count_fn, batch)
        if self._is_resized:
            self._follow_length()
        self._compilation.next_call(self._passes.owned)
        self._trained.note(self._passes.owned.params)
        self._divisors = ()
        if self._average is not None and self.pending + 1 == self._length:
            self._plan_the_move(self._average)
        self._in_window = True
        try:
            output = self._call(batch, count)
        finally:
            self._in_window = False
        basis = basis_of(batch, count, self._divisors) if self._divisors else Basis(count, ())
        return output._weighing(output.loss, count, None if self._recipe.count_fn else basis, self._ranks)

    def _call(self, batch: Batch, count: Count | None) -> StepOutput:
        if self._compilation.replays_calls and (output := self._replay_call(batch, count)) is not None:
            return output
        if not (self._replays or self._recipe.grad_rule or self._is_private):
            starts = self._window is None and self._recipe.policy.skip_nonfinite
            return self._add(batch, count, buffers.snapshot(self._recipe.forward.model) if starts else [], None)
        saved = buffers.snapshot(self._recipe.forward.model)
        windows_closed = self._windows_closed
        forget_samples = undoing_samples(self._recipe.forward.model) if self._is_private else None
        try:
            return self._add(batch, count, saved, self._passes.record(batch) if self._replays else None)
        except BaseException:
            if self._windows_closed == windows_closed:  # a replay could not repeat this call's effect on them
                buffers.restore(saved)
                if forget_samples is not None:
                    forget_samples()
            raise

    @in_turn
    def flush(self) -> StepOutput | None:
        """Close a short window. `None` if nothing is pending."""
        self._prepare()
        window = self._window
        if window is None:
            return None
        if self._closing_may_fail:
            copies = {param: grad.clone() for param, grad in window.mean.grads.items()}
            window = window._replace(mean=window.mean._replace(grads=copies))
        if self._average is not None:
            self._plan_the_move(self._average)
        output = self._close_window(window, aux=None, routine=False)
        return output._weighing(output.loss, 0, None, self._ranks)  # its loss has been counted

    @in_turn
    def state_dict(self, frozen: bool = True) -> dict[str, Any]:
        """A copy, on the host, of all that the step needs to go on exactly, from any place in a window.

        Args:
            frozen: `False` leaves out the frozen parameters. The state then loads only onto the same ones.
        """
        saver, streams = self._saver(), get_streams(self._backend)
        own = self._windows_closed, self._health, streams, self._window, self._length, self._is_resized
        return saver.state(Progress(self._compilation.calls, *own), frozen)

    @in_turn
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which also sets the model, the optimizer, the scheduler and the random streams.

        Raises:
            StepError: The state does not fit. Nothing has been changed.
        """
        saved = self._saver().load(state, self._health)
        calls, self._windows_closed, self._health, streams, self._window, length, self._is_resized = saved
        self._set_length(length)
        self._follow_length()
        self._compilation.resume_at(calls)
        self._alarm.forget()
        if streams is not None:
            set_streams(self._backend, streams)

    def close(self) -> None:
        """Free the compiled graphs. An open window is dropped, with a warning: `flush` first to apply it."""
        if self._closed:
            return
        super().close()
        dropped, self._window = self.pending, None
        self._alarm.warn(self._health.alarm)
        warn_of_dropped(dropped)

    def _saver(self) -> Saver:
        self._prepare()
        self._recipe.memory(self._passes.owned)  # which starts a rule's state
        return Saver(self._recipe, self._backend, self._ranks, self._trained, self._average)

    def _plan_the_move(self, average: Average) -> None:
        self._move = average.next_move(self._passes.owned.params)
        if self._ranks is None:  # a rank that keeps no average must have the same update, and so the same rounding
            self._compilation.offer(self._move)

    def _prepare(self) -> None:
        self._check_usable()
        passes = self._passes
        if passes.in_user_code:
            raise StepError("A step cannot be called or flushed from its own gradient hook or rule. Do it in the loop.")
        passes.owned = passes.owned.refreshed(self._recipe.optimizers, self._recipe.forward.model)
        take_gradients(passes.owned.params)  # leftovers do not count
        averages = [] if self._average is None else [self._average.target]
        self._backend.begin_call([self._recipe.forward.model, *averages], self._recipe.optimizers)

    def _add(self, batch: Batch, count: Count | None, saved: buffers.Snapshot, record: Recorded | None) -> StepOutput:
        """Add a micro-batch to the window. `saved` are the buffers before it."""
        earlier, mean, size, basis = self._window, None, 1, None
        recorded: tuple[Recorded, ...] = ()
        if earlier is not None:
            mean, size, basis = earlier.mean, earlier.micro_batches + 1, earlier.basis
            saved, recorded = earlier.buffers_before, earlier.recorded

        def weigh(divisors: Sequence[Count]) -> Count:
            nonlocal basis
            if basis is BY_ROWS:
                return known_rows(count)
            new = basis_of(batch, count, divisors)
            items = self._default_weight(basis, new)
            basis = basis or (None if is_zero_on_host(items) else new)
            return items

        closes, items = size == self._length, 1 if count is None else count
        weight: Count | Weigh = items
        closing = Closing(mean, items) if closes else None
        if self._counts_from_loss and count != 0:
            weight, closing = weigh, Closing(mean, None) if self._weighs_itself(basis, count) and closes else None
        reduces = closes and self._passes.overlaps
        if reduces:
            result = self._passes.run_last(batch, weight, self._health, mean, Place(self._windows_closed, size))
        else:
            result = self._passes.run(batch, weight, self._health, closing)
        self._divisors = result.divisors
        if result.outcome is not None:
            return self._finish(result.loss, result.aux, size, saved, result.outcome)
        added = result.mean()
        may_fail = bool(self._recipe.hooks.after_backward) or (closes and self._closing_may_fail)
        mean = added if reduces else merge(mean, added if closes else added._replace(loss=added.loss.clone()), may_fail)
        recorded += () if record is None else (record._replace(items=result.items),)
        histories = earlier.histories if earlier else ()
        histories += () if result.history is None else ((result.history, result.items),)
        window = Window(self._windows_closed, mean, size, result.loss, saved, recorded, basis, histories)
        del earlier, closing  # so that the update can have the memory of the window as it was
        self._passes.after_backward(window, self._health)
        if closes:
            return self._close_window(window, result.aux, result.routine, reduces)
        return self._leave_open(window, result.aux)

    def _replay_call(self, batch: Batch, count: Count | None) -> StepOutput | None:
        """`_add` as one CUDA graph. `None` if there is none for this call, and then nothing has run."""
        earlier, size, policy = self._window, self.pending + 1, self._recipe.policy
        basis, closes, captured = earlier and earlier.basis, size == self._length, self._compilation.captured
        items = None if self._counts_from_loss else 1 if count is None else count
        if captured is None or is_zero_on_host(1 if count is None else count):
            return None
        if items is None and not self._weighs_itself(basis, count):
            return None
        saved = [] if earlier is None else earlier.buffers_before
        if earlier is None and policy.skip_nonfinite and not (closes and self._compilation.is_pure):
            saved = buffers.snapshot(self._recipe.forward.model)  # or else the graph does it
        closing = Closing(earlier and earlier.mean, items)
        result = captured.replay_call(batch, self._passes.owned, self._health, closing, closes)
        if result is None:
            return None
        self._divisors = result.divisors
        if result.outcome is not None:
            return self._finish(result.loss, result.aux, size, saved, result.outcome)
        basis = basis or (basis_of(batch, count, result.divisors) if items is None else None)
        window = Window(self._windows_closed, result.mean(), size, result.loss, saved, (), basis)
        return self._leave_open(window, result.aux)

    def _weighs_itself(self, basis: Basis | None, count: Count | None) -> bool:
        """Whether a graph may take its loss's divisor for its weight in a window that began with `basis`."""
        if basis is None:
            return True
        on_host = not basis.of_the_loss or len(basis.sizes) > 1
        self._compilation.learn(weighs_on_host=on_host)
        # With another number of rows, the host must see whether a plain divisor has followed them.
        return not on_host and (count == basis.rows or isinstance(basis.sizes[0], Tensor))

    def _leave_open(self, window: Window, aux: Any) -> StepOutput:
        self._window = window
        self._backend.barrier()
        return StepOutput(window.last_loss, aux, closed_window=False)

    def _default_weight(self, first: Basis | None, new: Basis) -> Count:
        if self._ranks is not None and first is None:  # its own earlier batches stand in for the other ranks'
            latest, self._latest_basis = self._latest_basis, new
            weight_among(latest, new, self._compilation.calls)
        return weight_among(first, new, self._compilation.calls)

    def _close_window(self, window: Window, aux: Any, routine: bool, reduced: bool = False) -> StepOutput:
        recipe, passes, health = self._recipe, self._passes, self._health
        replay = partial(passes.replay, window, health, itertools.count(1))
        edited = recipe.grad_rule is not None

        def show(mean: Mean, tainted: Tensor | None) -> None:
            nonlocal edited
            only_clipped = recipe.grad_rule is not None and recipe.grad_rule.only_clips
            edited |= self._before_update(window._replace(mean=mean), tainted if only_clipped else None)

        def update(mean: Mean, tainted: Tensor | None) -> Outcome:
            if self._closures is not None:
                optimize = partial(self._closures.step, passes.owned.params, mean, replay, edited)
                with passes.user_code(), holding(True):  # a replay's forward pass still lets one through
                    return apply_update(health, recipe.policy, optimize, mean, tainted)
            self._window = None  # clipping and the optimizer use up its gradients
            outcome = self._compilation.update(mean, passes.owned, health, tainted, routine)
            eagerly = partial(step_eagerly, recipe.optimizers, mean.loss, histories=window.histories)
            return outcome or apply_update(health, recipe.policy, eagerly, mean, tainted)

        rule, memory = None, recipe.memory(passes.owned)
        if recipe.grad_rule is not None:
            settings = (recipe.grad_rule, passes.owned.names, replay, recipe.policy.skip_nonfinite, memory)
            rule = passes.user_code()(partial(apply_rule, *settings))
        scale, reduce = grad_scale(health, recipe.policy), None if reduced else partial(passes.reduce, window)
        outcome = close_window(window.mean, scale, update, reduce, rule, show if recipe.hooks.before_update else None)
        if memory is not None:
            memory.keep_unless(outcome.skipped)
        return self._finish(window.last_loss, aux, window.micro_batches, window.buffers_before, outcome)

    def _before_update(self, window: Window, bad: Tensor | None) -> bool:
        """Run the hooks. Returns whether they edited gradients that a closure may compute again."""
        hooks, grads = self._recipe.hooks.before_update, window.mean.grads
        before = {param: grad.to_dense().clone() for param, grad in grads.items()} if self._closures else None
        self._passes.show_gradients(hooks, window, bad, window_loss=window.mean.loss)
        return before is not None and not (
            before.keys() == grads.keys() and all(before[param].equal(grads[param].to_dense()) for param in before)
        )

    def _finish(self, loss: Tensor, aux: Any, size: int, saved: buffers.Snapshot, outcome: Outcome) -> StepOutput:
        window_loss, grad_norm, skipped, self._health, averaged = outcome
        self._window, self._in_window = None, False
        buffers.restore_if(skipped, saved)
        if self._ranks is not None:
            self._ranks.share_buffers()
        if self._average is not None and self._move is not None:
            self._average.follow(self._move, skipped, bool(averaged))
        for optimizer in self._to_clear:
            optimizer.zero_grad()
        number = self._windows_closed
        self._windows_closed += 1
        advance(self._recipe.schedulers, self._windows_closed)
        self._backend.barrier()
        if self._recipe.hooks.after_update:
            details = {"window_loss": window_loss, "grad_norm": grad_norm, "skipped": skipped}
            with holding(False):
                emit(self._recipe.hooks.after_update, self._passes.event(loss, size, number, **details))
        self._alarm.check(self._health, self._windows_closed)
        return StepOutput(loss, aux, True, window_loss, grad_norm, skipped)
