"""Data parallelism: what a step asks of the ranks that train one model together."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, Callable, Collection, ContextManager, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..body.mean import Mean
from ..core.counts import Count, is_zero_on_host
from ..core.errors import StepError
from ..core.gradients import backward_into, gradients_of

# Takes a parameter's gradient from a program that is still running, with the divisors of its loss.
Receive = Callable[[Tensor, Tensor, Sequence[Count]], None]


class Place(NamedTuple):
    """How far a rank has come. All must agree on it."""

    window: int
    micro_batches: int


class Overlap(abc.ABC):
    """A window's reduction, under way while its last micro-batch runs backward."""

    @abc.abstractmethod
    def offer(self, param: Tensor, grad: Tensor, items: Count) -> None:
        """The micro-batch's gradient for one of `Replicas.early`. It may be overwritten from now on."""

    @abc.abstractmethod
    def around_backward(self, loss: Tensor, items: Count) -> ContextManager[None]:
        """Offers each gradient as autograd leaves it in `.grad`."""

    @abc.abstractmethod
    def finish(self, last: Mean) -> Mean | None:
        """The mean of all replicas' windows. `None` if the micro-batch must run again, as when a peer's has raised."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """Withdraw all that was offered."""


class Replicas(abc.ABC):
    size: int
    rank: int
    why_split: str  # why backward and the update are not one graph
    loss_obstacle: str | None = None  # why the loss cannot be captured
    sharded = False
    route = 0  # how this rank means to update, as `Plan.update_route` has it. Each reduction carries `votes` on it.
    agreed_route = 0  # the one that all ranks meant at the latest count, or else 0

    @abc.abstractmethod
    def sum_(self, tensors: list[Tensor]) -> None:
        """Replace each scalar by its sum over the replicas, in one collective."""

    @abc.abstractmethod
    def average_(self, params: list[Tensor]) -> None:
        """Replace each `.grad` by its mean over the replicas."""

    @abc.abstractmethod
    def average(self, mean: Mean, params: list[Tensor], place: Place) -> Mean:
        """The count-weighted mean of all replicas' windows."""

    def early(self, params: list[Tensor]) -> Collection[Tensor]:
        """Those whose gradients can be sent before backward has ended."""
        return ()

    def overlap(self, earlier: Mean | None, params: list[Tensor], place: Place) -> Overlap:
        """If any are `early`, what takes the place of `average` for a window that so far holds `earlier`."""
        raise NotImplementedError

    def votes(self) -> list[float]:
        return [self.route, self.route**2]

    def count_votes(self, total: float, squares: float, all_count: bool) -> None:
        """Where reading waits for the device, a rank counts only while its route is not the agreed one."""
        unanimous = self.are_equal(total, squares)
        if self.agreed_route and not (unanimous or all_count):
            raise StepError(
                "This rank can no longer make the update as the others do, so their weights would drift apart; "
                "`explain()` says why. Give every rank's optimizer the same hooks, or pass compile=False."
            )
        self.agreed_route = self.route if unanimous else 0

    def all_have(self, number: int, device: torch.device) -> bool:
        """A collective of its own."""
        sums = [torch.tensor(float(number**power), device=device) for power in (1, 2)]
        self.sum_(sums)
        return self.are_equal(*map(float, sums))

    def are_equal(self, total: float, squares: float) -> bool:
        """The ranks' numbers are all equal only if the square of their mean is the mean of their squares."""
        return total**2 == squares * self.size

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
