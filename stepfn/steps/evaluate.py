"""The eval step, and the mean of its losses."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

import torch
from torch import Tensor

from ..body.mean import at_least_float32, weighted
from ..core.counts import COUNT_FN_ADVICE, Count, CountFn, count_items
from ..core.devices import widest_float
from ..core.errors import StepError
from ..core.interrupts import holding
from ..core.trees import detached, detached_tensor
from ..parts.backend import Backend
from ..parts.losses import Forward
from ..parts.replicas import Replicas, running
from .base import Step, eval_mode, in_turn
from .compilation import CompileMode


class EvalOutput(NamedTuple):
    """One batch's loss, the rest of what `loss_fn` returned, and how many items the loss is the mean of.

    `count` is `None` if there is no `count_fn` and the batch's tensors disagree on its size.
    """

    loss: Tensor
    aux: Any
    count: Count | None  # type: ignore[assignment]


class _OfOneReplica(EvalOutput):
    replicas: Replicas


class EvalStep(Step):
    """Call it with one batch. Built by `make_eval_step`."""

    def __init__(self, forward: Forward, count_fn: CountFn | None, backend: Backend, compile: CompileMode) -> None:
        super().__init__(forward, backend, compile)
        self._forward = forward
        self._count_fn = count_fn

    @in_turn
    def __call__(self, /, *args: Any, **kwargs: Any) -> EvalOutput:
        self._check_usable()
        batch = self._place(args, kwargs)
        count = count_items(self._count_fn, batch)
        self._compilation.next_call()
        captured = self._compilation.captured
        with eval_mode(self._forward.model), torch.no_grad(), running(self._ranks):
            result = None if captured is None else captured.evaluate(batch)
            if result is None:
                with self._backend.eager_context(), holding(False):
                    loss, aux = self._forward(*batch)
                result = detached_tensor(loss), detached(aux)
                if captured is not None:
                    captured.ran_eagerly()
        self._backend.barrier()
        if self._ranks is None:
            return EvalOutput(*result, count)
        output = _OfOneReplica(*result, count)
        output.replicas = self._ranks
        return output


def mean_loss(outputs: Iterable[EvalOutput], across_ranks: bool = True) -> Tensor:
    """The count-weighted mean of the losses, as a 0-d tensor on their device. NaN if every count is 0.

    The outputs of a replicated model are averaged over all ranks, unless `across_ranks` is false.
    """
    total: Tensor | None = None
    items: Count = 0
    dtype = torch.float32
    for output in outputs:
        count = _count_of(output)
        dtype = at_least_float32(output.loss).dtype
        loss = output.loss.to(widest_float(output.loss.device))  # a float32 sum drifts over many batches
        total, items = weighted(loss, count) + (0 if total is None else total), items + count
    if total is None:
        raise StepError(
            "mean_loss was given no outputs. Check that the loader is not empty, or already used up. With several "
            "ranks each needs one batch, whose count may be 0."
        )
    if across_ranks and isinstance(output, _OfOneReplica):
        total, items = sums = [total, total.new_zeros(()) + items]
        output.replicas.sum_(sums)
    return (total / items).to(dtype)


def _count_of(output: EvalOutput) -> Count:
    if not isinstance(output, EvalOutput):
        raise StepError(f"mean_loss takes the outputs of an eval step, not a {type(output).__name__}.")
    if output.count is None:
        raise StepError(
            f"mean_loss needs each batch's size, but this batch's tensors disagree on it. {COUNT_FN_ADVICE}"
        )
    return output.count
