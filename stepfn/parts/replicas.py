"""Data parallelism: what a step asks of the ranks that train one model together."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, ContextManager, Mapping, NamedTuple

from torch import Tensor

from stepfn.body.mean import Mean
from stepfn.core.counts import Count, is_zero_on_host
from stepfn.core.gradients import backward_into, gradients_of


class Place(NamedTuple):
    """How far a rank has come. All must agree on it."""

    window: int
    micro_batches: int


class Replicas(abc.ABC):
    size: int
    rank: int
    why_split: str  # why backward and the update are not one graph
    loss_obstacle: str | None = None  # why the loss cannot be captured
    sharded = False

    @abc.abstractmethod
    def sum_(self, tensors: list[Tensor]) -> None:
        """Replace each scalar by its sum over the replicas, in one collective."""

    @abc.abstractmethod
    def average_(self, params: list[Tensor]) -> None:
        """Replace each `.grad` by its mean over the replicas."""

    @abc.abstractmethod
    def average(self, mean: Mean, params: list[Tensor], place: Place) -> Mean:
        """The count-weighted mean of all replicas' windows."""

    def running(self) -> ContextManager[None]:
        """Around forward and backward passes."""
        return contextlib.nullcontext()

    def running_manually(self) -> ContextManager[None]:
        """Around a manual step's function, which may train other models in its own way."""
        return self.running()

    def differentiate(self, loss: Tensor, items: Count, params: list[Tensor], scale: Tensor | None) -> Mean:
        """What one micro-batch adds to the window."""
        # Even with nothing to add, since backward may hold collectives, as SyncBatchNorm's does.
        constant = is_zero_on_host(items) and not loss.requires_grad
        return Mean(loss.detach(), {} if constant else gradients_of(loss, params, scale), items)

    def backward(self, loss: Tensor, params: list[Tensor], **keywords: Any) -> None:
        backward_into(loss, params, **keywords)

    def check_owned(self, names: Mapping[Tensor, str]) -> None:  # noqa: B027
        """Raise if the replicas could not keep one of these parameters equal."""

    def share_buffers(self) -> None:  # noqa: B027
        """Make the model's buffers agree, after a window."""

    def rest(self) -> None:  # noqa: B027
        """Put the model in the form in which the optimizer knows it."""


def running(replicas: Replicas | None) -> ContextManager[None]:
    return contextlib.nullcontext() if replicas is None else replicas.running()
