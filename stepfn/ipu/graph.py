"""The module that PopTorch traces, and the layout of its inputs and outputs.

PopTorch splits every input, and joins every output, along the first dimension. So each gets a new first dimension
with one row per shard, which also suits 0-d tensors and those that are not batches.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..body.mean import share, weighted
from ..core.batches import Batch
from ..parts.losses import Forward
from . import host
from .inputs import Shard, tensors_of, with_tensors
from .refusals import check_derivatives


class Result(NamedTuple):
    loss: Tensor
    aux_tensors: list[Tensor]


@dataclasses.dataclass
class Trace:
    """What the one run of the Python code showed. An object of its own, since PopTorch traces a copy of the module."""

    aux: Any = None
    aux_dtypes: Sequence[torch.dtype] = ()
    edited_buffers: Sequence[str] = ()


class Graph(nn.Module):
    def __init__(self, poptorch: Any, forward: Forward, example: Batch, training: bool) -> None:
        super().__init__()
        self.model = forward.model  # the moments in saved states are named after this attribute
        self.trace = Trace()
        self._forward = forward
        self._example = example
        self._mark_loss = poptorch.identity_loss if training else None

    def forward(self, weight: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
        batch = with_tensors(self._example, (row.squeeze(0) for row in rows))
        before = host.versions(list(self.model.named_buffers()))
        loss, aux = self._forward(*batch)
        outputs = tensors_of(aux)
        self.trace.aux, self.trace.aux_dtypes = aux, [output.dtype for output in outputs]
        self.trace.edited_buffers = _edited_buffers(self.model, before)
        objective = loss.float() * weight.squeeze(0)
        if self._mark_loss is not None:
            check_derivatives(loss)
            # Unmarked or not returned, it would give way to whichever torch loss it was computed from.
            objective = self._mark_loss(objective, "none")
        return (objective, *(output.unsqueeze(0) for output in (loss, *outputs)))


def pack(shards: Sequence[Shard]) -> list[Tensor]:
    """The graph's inputs. The device takes a plain mean of gradients, so the weights have a mean of 1."""
    total = sum(shard.items for shard in shards)
    weights = torch.tensor([share(shard.items * len(shards), total) for shard in shards], dtype=torch.float32)
    return [weights, *(torch.stack(column) for column in zip(*(shard.tensors for shard in shards)))]


def unpack(outputs: Sequence[Tensor], trace: Trace) -> list[Result]:
    _, losses, *aux = outputs
    aux = [output.to(dtype) for output, dtype in zip(aux, trace.aux_dtypes)]  # PopTorch narrows 64-bit types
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


def _edited_buffers(model: nn.Module, before: dict[str, int]) -> list[str]:
    after = host.versions(list(model.named_buffers()))
    edited = [name for name, version in after.items() if before.get(name) != version]
    # The normalisation kernels update their statistics without counting it as an edit.
    tracking = (
        name for name, item in model.named_modules() if item.training and getattr(item, "track_running_stats", 0)
    )
    return [*(f"{name}.running_mean".lstrip(".") for name in tracking), *edited]
