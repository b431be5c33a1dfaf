"""The eval step, and the mean of its losses."""

from __future__ import annotations

import re
from typing import Any, Iterable, NamedTuple

import torch
from torch import Tensor

from ..body.mean import at_least_float32, weighted
from ..core.batches import Batch
from ..core.counts import Basis, Count, CountFn, basis_of, count_items, is_zero_on_host, known_rows, weight_among
from ..core.devices import widest_float
from ..core.divisors import watching
from ..core.errors import StepError
from ..core.gradients import shielded
from ..core.interrupts import holding
from ..core.trees import detached, detached_tensor, map_tensors
from ..parts.backend import Backend
from ..parts.losses import Forward, run_eagerly
from ..parts.recipe import Pass
from ..parts.replicas import running
from ..parts.streams import get_streams, set_streams
from .base import Step, Weighed, eval_mode, in_turn
from .compilation import CompileMode
from .train import StepOutput

NEEDS_AUTOGRAD = re.compile("does not require grad|not have been used in the graph")


class _EvalFields(NamedTuple):
    loss: Tensor
    aux: Any
    count: Count | None  # type: ignore[assignment]


class EvalOutput(_EvalFields, Weighed):
    """One batch's loss, the rest of what `loss_fn` returned, and its count.

    With no `count_fn`, that is the batch's first dimension, or `None` if its tensors disagree on it.
    """


class EvalStep(Step):
    """Call it with one batch. Built by `make_eval_step`."""

    def __init__(self, forward: Forward, count_fn: CountFn | None, backend: Backend, compile: CompileMode) -> None:
        super().__init__(forward, backend, compile)
        self._forward = forward
        self._count_fn = count_fn
        self._differentiates = False
        self._compilation.learn(counted=count_fn is None)

    @in_turn
    def __call__(self, /, *args: Any, **kwargs: Any) -> EvalOutput:
        self._check_usable()
        self._backend.begin_call([self._forward.model])
        batch = self._place(args, kwargs)
        count = count_items(self._count_fn, batch)
        self._compilation.next_call()
        with eval_mode(self._forward.model), running(self._ranks):
            result = self._run_in_its_mode(batch)
        output = EvalOutput(detached_tensor(result.loss), result.aux, count)
        self._backend.barrier()
        output._replicas = self._ranks
        output._basis = basis_of(batch, count, result.divisors) if self._count_fn is None and count != 0 else None
        return output

    def _run_in_its_mode(self, batch: Batch) -> Pass:
        """Without autograd, unless the loss turns out to take gradients itself."""
        if not self._differentiates:
            streams = get_streams(self._backend) if self._compilation.calls == 1 else None
            try:
                with torch.no_grad():
                    return self._run(batch)
            except RuntimeError as error:
                if not NEEDS_AUTOGRAD.search(str(error)):
                    raise
            if streams is not None:
                set_streams(self._backend, streams)
        with torch.inference_mode(False), torch.enable_grad(), shielded(list(self._forward.model.parameters())):
            result = self._run(map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor, batch))
        self._differentiates = True
        return result

    def _run(self, batch: Batch) -> Pass:
        captured, forward = self._compilation.captured, self._forward
        result = None if captured is None else captured.evaluate(batch)
        if result is None:
            with self._compilation.around_python(batch), self._backend.eager_context():  # noqa: SIM117
                with watching(self._count_fn is None, forward.model) as divisors_of, holding(False):
                    loss, aux = run_eagerly(forward, *batch)
            result = Pass(loss, detached(aux), {}, divisors=divisors_of(loss))
            if captured is not None:
                captured.ran_eagerly()
        return result


def mean_loss(outputs: Iterable[EvalOutput | StepOutput | None], across_ranks: bool = True) -> Tensor:
    """The count-weighted mean of the losses, as a 0-d tensor on their device. NaN if every count is 0.

    The outputs of a replicated model are averaged over all ranks, unless `across_ranks` is false.
    """
    total: Tensor | None = None
    items: Count = 0
    dtype = torch.float32
    first = None
    for number, given in enumerate(outputs, start=1):
        if given is None:  # from a `flush` with nothing pending
            continue
        output = _as_evaluated(given)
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


def _as_evaluated(output: Any) -> EvalOutput:
    if isinstance(output, EvalOutput):
        return output
    if not isinstance(output, StepOutput):
        raise StepError(f"mean_loss takes the outputs of a train step or an eval step, not a {type(output).__name__}.")
    loss, count = output._share or (output.loss, None)
    evaluated = EvalOutput(loss, None, count)
    evaluated._basis, evaluated._replicas = output._basis, output._replicas
    return evaluated
