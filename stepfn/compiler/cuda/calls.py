"""A whole call as one CUDA graph: the compiled passes and update, and the body's own code between them.

It launches what the ordinary path does, so no result depends on which of the two a call takes.
"""

import operator
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...body.close import Outcome, close_window, grad_scale, settled
from ...body.health import Health, LossScale
from ...body.mean import Mean, merge
from ...body.rules import apply_rule
from ...core import buffers, bulk
from ...core.counts import Count, is_zero_on_host
from ...core.gradients import Gradients
from ...parts.optimizers import Owned
from ...parts.plan import Planner
from ...parts.recipe import Closing
from ..bodies import Made
from ..programs import Program, Ready
from ..trace.optimizers import Described
from ..trace.tracing import NotYet
from ..updates import Updates
from . import fused
from .recordings import Job, Recordings

MOST_RETUNINGS_IN_A_ROW = 3


class Request(NamedTuple):
    owned: Owned
    health: Health
    closing: Closing
    closes: bool
    rule: Hashable  # its capture, which guards the Python state that it reads


class Calls:
    def __init__(self, updates: Updates, recordings: Recordings, planner: Planner) -> None:
        self._updates, self._recordings, self._planner = updates, recordings, planner
        self._window: Gradients = {}  # the memory in which all graphs accumulate
        self._update_in: dict[Hashable, Program] = {}
        self._constants: tuple[float, ...] = ()
        self._retunings = 0

    def replay(self, request: Request, ready: Ready, rounding: float) -> Made | None:
        """Its values are the pass's, three for the window, the optimizers' tensors, and the window's gradients."""
        (earlier, items), closes = request.closing, request.closes
        earlier = None if earlier is None or is_zero_on_host(earlier.items) else earlier
        accumulates = earlier is not None or not closes
        if accumulates and not self._take_in(earlier):
            return None
        # Only as a weight must a count from the host be an input.
        is_input = items is not None and (earlier is not None or isinstance(items, Tensor))
        count = self._updates.as_tensor(items) if items is not None and is_input else None
        window = [None, None] if earlier is None else [earlier.loss, self._updates.as_tensor(earlier.items)]
        optimizers = self._updates.describe() if closes else None
        settings = optimizers and (optimizers.key, self._planner.plan.update, self._fixed_settings(), request.rule)
        kind = (ready.program, settings, earlier is None, items is None, is_input, len(self._window))
        if kind in self._update_in and self._update_in[kind].due <= self._planner.calls:
            return None
        values = [*ready.values, count, *window, *(optimizers.tensors if optimizers else ())]
        values += self._window.values() if accumulates else ()

        def job() -> Job:
            trained = {param for param in request.owned.params if closes and param.requires_grad}
            written = [index for index, value in enumerate(ready.values) if value in trained]
            written += range(len(ready.values) + 3 + closes, len(values))
            written += ready.program.effects.changed
            return Job(partial(self._call, request, ready, optimizers, kind), sorted(set(written)), rounding)

        made: Made | None = self._recordings.replay(kind, values, job)
        if made is None or made.window is None:
            return made
        total: Any = items if made.window.items is None else made.window.items
        return made._replace(window=Mean(made.window.loss, self._window.copy(), total))

    def _take_in(self, earlier: Mean | None) -> bool:
        """Put an open window's gradients where the graphs have them. The first window lends its memory for good."""
        if earlier is None:
            return bool(self._window)
        ours, theirs = list(self._window.values()), list(earlier.grads.values())
        if len(ours) == len(theirs) and all(map(operator.is_, ours, theirs)):
            return bool(ours)
        if not self._fits_the_window(earlier.grads):
            self._window = earlier.grads.copy() if all(map(bulk.can_fuse, theirs)) else {}
            return bool(self._window)
        bulk.copy_all_(ours, [earlier.grads[param] for param in self._window])
        return True

    def _fits_the_window(self, grads: Gradients) -> bool:
        ours = self._window
        return ours.keys() == grads.keys() and all(bulk.can_fuse(grads[param], ours[param]) for param in ours)

    def _fixed_settings(self) -> tuple[float, ...]:
        if self._planner.plan.update != "fused":
            return ()
        before, self._constants = self._constants, fused.constants(self._updates.recipe.optimizers)
        self._retunings = 0 if before == self._constants else self._retunings + 1
        self._planner.learn(retuned=self._retunings > MOST_RETUNINGS_IN_A_ROW)
        return self._constants

    def _call(
        self, request: Request, ready: Ready, optimizers: Described | None, kind: Hashable, values: list[Any]
    ) -> Made:
        recipe, owned, size = self._updates.recipe, request.owned, len(ready.values)
        of_pass, (items, earlier_loss, earlier_items) = values[:size], values[size : size + 3]
        streak, alarm, *scale = of_pass[-len(request.health.tensors()) :]
        health = Health(streak, alarm, LossScale(*scale) if scale else None)
        earlier = None if earlier_loss is None else Mean(earlier_loss, self._window, earlier_items)
        edited = ready._replace(values=of_pass).edited()
        guards = earlier is None and optimizers is not None and recipe.policy.skip_nonfinite
        saved = buffers.snapshot(recipe.forward.model, only=set(edited)) if guards else []
        untouched = bulk.clones(edited) if recipe.grad_rule else []

        made: Made = ready._replace(values=of_pass).run()
        grads, result = made.gradients(owned.params), Made(made.outputs, divisors=made.divisors)
        if (earlier is not None or optimizers is None) and not self._fits_the_window(grads):
            raise NotYet("the window has other gradients")
        count = _count(made) if request.closing.items is None else items
        mean = merge(earlier, Mean(made.outputs[0], grads, 1 if count is None else count), may_fail=False)
        del made, grads
        if optimizers is None:
            if earlier is None:
                bulk.copy_all_([self._window[param] for param in mean.grads], list(mean.grads.values()))
            total: Any = None if earlier is None and count is None else mean.items
            return result._replace(window=Mean(mean.loss.clone(), {}, total))

        def another_pass(weights: Gradients) -> Mean:
            others = dict(zip(edited, bulk.clones(untouched))) | weights
            given = [others.get(original, value) for original, value in zip(ready.values, of_pass)]
            made = ready._replace(values=given).run()
            again = Mean(made.outputs[0], made.gradients(owned.params), 1 if count is None else count)
            return settled(merge(None, again), grad_scale(health, recipe.policy))

        def update(mean: Mean, tainted: Tensor | None) -> Outcome:
            tensors = values[size + 3 : size + 3 + len(optimizers.tensors)]
            current = optimizers._replace(scheduled=tensors[0], tensors=tensors)
            proven = self._updates.proven(current, mean, owned, health, tainted)
            self._update_in[kind] = proven.program
            return proven.run()  # type: ignore[no-any-return]

        rule = None
        if recipe.grad_rule is not None:
            rule = partial(apply_rule, recipe.grad_rule, owned.names, another_pass, recipe.policy.skip_nonfinite, None)
        outcome = close_window(mean, grad_scale(health, recipe.policy), update, rule=rule)
        buffers.restore_if(outcome.skipped, saved)
        return result._replace(outcome=outcome)


def _count(made: Made) -> Count:
    if len(made.divisors) != 1:
        raise NotYet("the count is worked out on the host")
    return abs(made.divisors[0])  # type: ignore[no-any-return]
