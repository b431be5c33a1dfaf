"""The eval step, and the mean of its losses."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

import torch
from torch import Tensor

from ..body.mean import at_least_float32, weighted
from ..core.counts import Basis, Count, CountFn, basis_of, count_items, is_zero_on_host, known_rows, weight_among
from ..core.devices import widest_float
from ..core.divisors import watching
from ..core.errors import StepError
from ..core.interrupts import holding
from ..core.trees import detached, detached_tensor
from ..parts.backend import Backend
from ..parts.losses import Forward
from ..parts.recipe import Pass
from ..parts.replicas import Replicas, running
from .base import Step, eval_mode, in_turn
from .compilation import CompileMode


class _EvalFields(NamedTuple):
    loss: Tensor
    aux: Any
    count: Count | None  # type: ignore[assignment]


class EvalOutput(_EvalFields):
    """One batch's loss, the rest of what `loss_fn` returned, and its count.

    With no `count_fn`, that is the batch's first dimension, or `None` if its tensors disagree on it.
    """

    # For `mean_loss`:
    _basis: Basis | None = None
    _replicas: Replicas | None = None


class EvalStep(Step):
    """Call it with one batch. Built by `make_eval_step`."""

    def __init__(self, forward: Forward, count_fn: CountFn | None, backend: Backend, compile: CompileMode) -> None:
        super().__init__(forward, backend, compile)
        self._forward = forward
        self._count_fn = count_fn
        self._compilation.learn(counted=count_fn is None)

    @in_turn
    def __call__(self, /, *args: Any, **kwargs: Any) -> EvalOutput:
        self._check_usable()
        batch = self._place(args, kwargs)
        count = count_items(self._count_fn, batch)
        self._compilation.next_call()
        captured, counted = self._compilation.captured, self._count_fn is None
        with eval_mode(self._forward.model), torch.no_grad(), running(self._ranks):
            result = None if captured is None else captured.evaluate(batch)
            if result is None:
                with self._compilation.around_python(batch), self._backend.eager_context():  # noqa: SIM117
                    with watching(counted, self._forward.model) as divisors_of, holding(False):
                        loss, aux = self._forward(*batch)
                result = Pass(loss, detached(aux), {}, divisors=divisors_of(loss))
                if captured is not None:
                    captured.ran_eagerly()
            output = EvalOutput(detached_tensor(result.loss), result.aux, count)
        self._backend.barrier()
        output._replicas = self._ranks
        output._basis = basis_of(batch, count, result.divisors) if counted and count != 0 else None
        return output


def mean_loss(outputs: Iterable[EvalOutput], across_ranks: bool = True) -> Tensor:
    """The count-weighted mean of the losses, as a 0-d tensor on their device. NaN if every count is 0.

    The outputs of a replicated model are averaged over all ranks, unless `across_ranks` is false.
    """
    total: Tensor | None = None
    items: Count = 0
    dtype = torch.float32
    first = None
    for number, output in enumerate(outputs, start=1):
        if not isinstance(output, EvalOutput):
            raise StepError(f"mean_loss takes the outputs of an eval step, not a {type(output).__name__}.")
        basis = output._basis or Basis(output.count, ())
        count = weight_among(first, basis, number) if output._basis or first else known_rows(output.count)
        first = first or (None if is_zero_on_host(count) else output._basis)
        dtype = at_least_float32(output.loss).dtype
        loss = output.loss.to(widest_float(output.loss.device))  # a float32 sum drifts over many batches
        total, items = weighted(loss, count) + (0 if total is None else total), items + count
    if total is None:
        raise StepError(
            "mean_loss was given no outputs. Check that the loader is not empty, or already used up. With several "
            "ranks each needs one batch, whose count may be 0."
        )
    if across_ranks and output._replicas is not None:
        total, items = sums = [total, total.new_zeros(()) + items]
        output._replicas.sum_(sums)
    return (total / items).to(dtype)
