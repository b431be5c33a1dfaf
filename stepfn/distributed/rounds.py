"""One round of all-reduces: each bucket in turn, as soon as backward has filled it, and then the rest.

Every rank sends the same tensors in the same order, whether it starts during backward or after it. A bucket is summed
in place, so a backward that raises halfway cannot take its share back. That rank sends zeros to the end of the round
and marks it void, and the others run their pass again.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..body.mean import Mean, merge
from ..core import internals
from ..core.counts import Count
from ..core.errors import StepError
from ..core.gradients import Gradients, sole_sources
from ..parts.replicas import Overlap
from .buckets import Layout, packed
from .collectives import collectives_so_far, in_step


class Sent(NamedTuple):
    work: Any
    flat: Tensor
    views: Gradients


class Round:
    def __init__(self, layout: Layout, group: Any) -> None:
        self.layout, self._group = layout, group
        self.sent: list[Sent] = []
        self.has: set[Tensor] = set()  # the parameters for which this rank has sent a gradient

    @property
    def needs_votes(self) -> bool:
        """Whether the round may be void."""
        return self.layout.overlaps

    def window(self, last: Mean, params: list[Tensor]) -> Mean:
        """The window's mean for these parameters, whose gradients it takes out of `last`."""
        mean = self._merged(last._replace(grads={p: last.grads.pop(p) for p in params if p in last.grads}), params)
        self.has.update(mean.grads)
        return mean

    @torch.no_grad()
    def send_next(self, last: Mean) -> Sent:
        bucket = self.layout.buckets[len(self.sent)]
        flat, views = packed(self.window(last, bucket), bucket)
        with in_step():
            self.sent.append(Sent(dist.all_reduce(flat, group=self._group, async_op=True), flat, views))
        return self.sent[-1]

    def send_remaining(self, last: Mean) -> None:
        while len(self.sent) < len(self.layout.buckets):
            self.send_next(last)

    def wait(self) -> None:
        with in_step():
            for sent in self.sent:
                sent.work.wait()

    def votes(self) -> list[float]:
        """Whether the round counts, whether the next may overlap, and when each bucket was full."""
        return [True, False, *(0 for _ in self.layout.buckets)]

    def count_votes(self, sums: list[float], size: int) -> bool:
        """Returns whether the round counts on every rank."""
        whole, willing, *turns = sums
        if whole < size:
            return False
        layout = self.layout
        layout.overlaps = bool(turns) and willing == size
        if layout.overlaps:
            layout.buckets = [layout.buckets[index] for index in sorted(range(len(turns)), key=turns.__getitem__)]
        return True

    def _merged(self, last: Mean, params: list[Tensor]) -> Mean:
        return last


class OverlappingRound(Round, Overlap):
    """A round that begins during backward.

    Args:
        earlier: The window without its last micro-batch. It is left whole.
        conclude: Ends a round, and gives `None` if that is void.
    """

    def __init__(
        self, layout: Layout, group: Any, earlier: Mean | None, conclude: Callable[[Round, Mean], Mean | None]
    ) -> None:
        super().__init__(layout, group)
        self._earlier, self._conclude = earlier, conclude
        self._no_loss = layout.params[0].new_zeros((), dtype=torch.float32)
        self._start()

    @property
    def needs_votes(self) -> bool:
        return self.layout.overlaps or self.layout.quiet  # or the ranks may be about to agree on overlapping

    def _start(self) -> None:
        self.sent, self.has, self._is_whole = [], set(), True
        self._has_begun = False
        self._turns: dict[Tensor, int] = {}
        self._waiting: Gradients = {}
        self._collectives = collectives_so_far(self._group, self._no_loss.device)

    @contextlib.contextmanager
    def around_backward(self, loss: Tensor, items: Count) -> Iterator[None]:
        taken: set[Tensor] = set()

        def take(param: Tensor, grad: Tensor) -> None:
            taken.add(param)
            param.grad = grad if param.grad is None else param.grad + grad
            self.offer(param, param.grad, items)

        def arrived(param: Tensor) -> None:
            """Autograd calls it even for a node that has returned `None`."""
            if param in taken:
                taken.remove(param)
            elif param.grad is not None:
                self.offer(param, param.grad, items)

        for param, node in sole_sources(loss).items():  # a compiled module would return all its gradients at once
            if hasattr(node, "takers") and param in self.layout.early and not internals.has_gradient_hooks(param):
                node.takers[param] = functools.partial(take, param)
        self._has_begun = True
        hooks = [param.register_post_accumulate_grad_hook(arrived) for param in self.layout.early]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def offer(self, param: Tensor, grad: Tensor, items: Count) -> None:
        layout, self._has_begun = self.layout, True
        if param in self._turns:
            layout.repeated.add(param)
            self._is_whole &= param in self._waiting
        self._turns[param], self._waiting[param] = len(self._turns), grad
        while layout.overlaps and len(self.sent) < len(layout.buckets):
            bucket = layout.buckets[len(self.sent)]
            if not (all(map(self._is_final, bucket)) and self._is_alone()):
                break
            self._send_early({param: self._waiting.pop(param) for param in bucket}, items)

    def finish(self, last: Mean) -> Mean | None:
        self._waiting = {}
        self._is_alone()
        return self._conclude(self, last)

    def abandon(self) -> None:
        if self._has_begun and self.layout.overlaps:
            self._is_whole = False
            with contextlib.suppress(StepError):  # a peer has gone, and the caller has an error of its own
                self.finish(Mean(self._no_loss, {}, 0))
        self._start()

    def votes(self) -> list[float]:
        never = len(self.layout.early)
        turns = {param: turn for param, turn in self._turns.items() if param not in self.layout.repeated}
        full = (max(turns.get(param, never) for param in bucket) for bucket in self.layout.buckets)
        return [self._is_whole, self.layout.quiet, *full]

    def _merged(self, last: Mean, params: list[Tensor]) -> Mean:
        earlier = self._earlier
        if earlier is not None:
            earlier = earlier._replace(grads={p: earlier.grads[p] for p in params if p in earlier.grads})
        return merge(earlier, last)

    def _is_final(self, param: Tensor) -> bool:
        return param in self._waiting and param not in self.layout.repeated

    def _is_alone(self) -> bool:
        """A rank that sends a bucket later than its peers would meet the model's own collectives in another order."""
        so_far = collectives_so_far(self._group, self._no_loss.device)
        self.layout.quiet &= so_far is not None and so_far - len(self.sent) == self._collectives
        return self.layout.quiet

    @torch.no_grad()
    def _send_early(self, grads: Gradients, items: Count) -> None:
        for param, view in self.send_next(Mean(self._no_loss, dict(grads), items)).views.items():
            grad, param.grad = grads[param], None
            if grad is not view and grad.dtype == view.dtype and not grad.is_sparse:
                # A program holds on to the tensor until it returns, but now not to its memory.
                grad.set_(view)  # type: ignore[call-overload]
