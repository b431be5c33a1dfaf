"""The module that PopTorch traces, and the layout of its inputs and outputs.

PopTorch splits every input, and joins every output, along the first dimension. So each gets a new first dimension
with one row per shard, which also suits 0-d tensors and those that are not batches.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
import random
import sys
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..body.mean import share, weighted
from ..core.batches import Batch
from ..core.errors import StepError
from ..core.trees import leaves_of
from ..parts.losses import Forward
from ..steps.predict import Prediction
from . import host
from .guards import Guards
from .inputs import Shard, tensors_of, with_tensors
from .reads import Reads
from .refusals import refusal
from .reruns import Differs, Runs
from .tracer import Tracer
from .weights import Weight, Weights

RUNS_ONCE = "the device repeats the first run of the loss's Python"
KEEP_STATE = "Keep state in a float buffer, and update that in place"
# A draw may change what is computed only now and then, as in LayerDrop, and at a rate of 0 never does.
RERUNS_WITH_DRAWS = 100


class Result(NamedTuple):
    loss: Tensor
    aux_tensors: list[Tensor]


@dataclasses.dataclass
class Trace:
    """What the first run in Python showed. An object of its own, since PopTorch traces a copy of the module."""

    aux: Any = None
    edits: Mapping[str, int] = dataclasses.field(default_factory=dict)  # in place, of the model's tensors by name
    captured: Sequence[tuple[Tensor, Tensor]] = ()  # host tensors from outside the model, with the values read
    int32: Sequence[bool] = ()  # whether each tensor in `aux` would be that on any device
    writes: list[host.Write] = dataclasses.field(default_factory=list)
    reads: Reads = dataclasses.field(default_factory=Reads)


class Graph(nn.Module):
    def __init__(self, poptorch: Any, forward: Forward, weights: Weights, example: Batch, training: bool) -> None:
        super().__init__()
        self.model = weights.holder()  # the moments in saved states are named after this attribute
        self.trace = Trace()
        self.trained = [item.name for item in weights.items if training and item.copy.requires_grad]
        self.roots = {  # from which the loss reaches Python state
            "model": forward.model,
            "loss_fn": forward.loss_fn.fn if isinstance(forward.loss_fn, Prediction) else forward.loss_fn,
            "arguments": list(filter(callable, leaves_of(example))),
        }
        self._weights = weights.items
        self._forward = forward
        self._example = example
        self._mark_loss = poptorch.identity_loss if training else None

    def forward(self, weight: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
        loss, *outputs = self._traced([host.show_indexing(row.squeeze(0)) for row in rows], weight.device)
        objective = loss.float() * weight.squeeze(0)
        if self._mark_loss is not None:
            # Unmarked or not returned, it would give way to whichever torch loss it was computed from.
            objective = self._mark_loss(objective, "none")
        return (objective, *(output.unsqueeze(0) for output in (loss, *outputs)))

    def _traced(self, inputs: list[Tensor], device: torch.device) -> list[Tensor]:
        """The loss and the tensors in its aux, from the user's model with the device's weights."""
        trace, moved = self.trace, dict(host.named_tensors(self.model))
        twins = {id(item.own): moved[item.name] for item in self._weights}
        trained = [moved[name] for name in self.trained]
        sources = [(moved[item.name], item.memory) for item in self._weights]
        sources += zip(inputs, tensors_of(self._example))
        tracer = Tracer(device, twins, trained, [twin for twin, source in sources if source.dtype == torch.int32])
        run = functools.partial(Runs(twins, trained).run, self._loss, inputs)
        streams, fault = _host_streams(), None
        with host.lending(self._forward.model, twins, trace.writes), tracer:
            with trace.reads.recording(tracer):
                loss, trace.aux = run()
            # PopTorch would not repeat a host tensor for each shard.
            outputs = [output.to(device) for output in (loss, *tensors_of(trace.aux))]
            trace.int32 = list(map(tracer.is_int32, tensors_of(trace.aux)))
            trace.captured = list(tracer.captured.values())
            try:
                _check_reruns(run, Guards(self.roots, trace.reads, plain=True), _host_streams() != streams)
            except StepError as error:
                fault = error  # the effects may show the cause
        trace.writes = [write for write in trace.writes if not tracer.is_moved(write.after, write.before)]
        trace.edits = {name: tracer.edits[id(tensor)] for name, tensor in moved.items() if id(tensor) in tracer.edits}
        _check_effects(trace, tracer, self._weights)
        if fault is not None:
            raise fault
        return outputs

    def _loss(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        return self._forward(*with_tensors(self._example, inputs))


def pack(shards: Sequence[Shard]) -> list[Tensor]:
    """The graph's inputs. The device takes a plain mean of gradients, so the weights have a mean of 1."""
    total = sum(shard.items for shard in shards)
    weights = torch.tensor([share(shard.items * len(shards), total) for shard in shards], dtype=torch.float32)
    return [weights, *(torch.stack(column) for column in zip(*(shard.tensors for shard in shards)))]


def unpack(outputs: Sequence[Tensor], trace: Trace) -> list[Result]:
    _, losses, *aux = outputs
    aux = [item.long() if item.dtype == torch.int32 and not int32 else item for item, int32 in zip(aux, trace.int32)]
    return [Result(loss, [output[index] for output in aux]) for index, loss in enumerate(losses)]


def mean_of(losses: Sequence[Tensor], counts: Sequence[float]) -> Tensor:
    return torch.stack([weighted(loss.float(), share(count, sum(counts))) for loss, count in zip(losses, counts)]).sum()


def join(results: Sequence[Result], shards: Sequence[Shard], trace: Trace) -> tuple[Tensor, Any]:
    """One call's loss and aux, from those of its replicas."""
    if len(results) == 1:
        return results[0].loss, with_tensors(trace.aux, results[0].aux_tensors)
    columns = zip(*(result.aux_tensors for result in results))
    aux = [torch.cat(column) if column[0].ndim else torch.stack(column) for column in columns]
    loss = mean_of([result.loss for result in results], [shard.items for shard in shards])
    return loss, with_tensors(trace.aux, aux)


def _check_effects(trace: Trace, tracer: Tracer, weights: Sequence[Weight]) -> None:
    """Refuse what would happen once, or never, and not in every pass."""
    for name in trace.reads.custom_derivatives:
        reason = "the device differentiates its forward, and never runs its backward"
        raise refusal(f"The autograd.Function behind {name}", reason, "Write it with tensor operations and `detach`")
    carried = {*tracer.captured, *(id(weight.own) for weight in weights)}
    for write in trace.writes:
        if id(write.before) in carried:
            what = f"Replacing the tensor {write.name!r} of a {type(write.holder).__name__} in the forward pass"
            raise refusal(what, RUNS_ONCE, "Keep it in a buffer, and update that in place, as with `copy_`")
    for weight in weights:
        if weight.name in trace.edits and weight.is_constant and not weight.counts_batches:
            what = f"Updating the {weight.memory.dtype} buffer {weight.name!r}"
            raise refusal(what, "PopTorch compiles it in as a constant", "Keep it in floating point")
    for tensor, _ in trace.captured:
        if id(tensor) in tracer.edits:
            what = f"Updating a tensor of shape {tuple(tensor.shape)} that is no parameter or buffer of the model"
            raise refusal(what, RUNS_ONCE, "Make it a buffer of the model; put a teacher in eval mode")


def _check_reruns(rerun: Callable[[], Any], state: Guards, draws: bool) -> None:
    """Refuse a loss that would compute something else the next time, or changes `state` that could make it do so."""
    differs = None
    try:
        for _ in range(RERUNS_WITH_DRAWS if draws else 1):
            rerun()
    except Differs as error:
        differs = error
    if changed := state.first_change():
        raise refusal(f"{changed}, which the loss both changes and reads,", RUNS_ONCE, KEEP_STATE)
    if differs and draws:
        fix = "Draw with torch, on the device of the arguments"
        raise refusal("A random draw on the host", RUNS_ONCE, fix) from differs
    if differs:
        what = "A loss that computes something else at its second run, as with a tensor kept from the first,"
        raise refusal(what, RUNS_ONCE, KEEP_STATE) from differs


def _host_streams() -> bytes:
    numpy_random = sys.modules.get("numpy.random")
    states = (random.getstate(), torch.get_rng_state().tolist(), numpy_random and numpy_random.get_state())
    return pickle.dumps(states)
