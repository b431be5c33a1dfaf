"""DistributedDataParallel: every rank has a whole copy, and the step averages each window's gradient itself.

DDP's reducer weights all ranks equally, must know before a forward pass whether a window will end, and cannot be
compiled. So inside a step the wrapper only calls its module. Its process group, its communication hook and its
treatment of buffers still apply.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Collection, ContextManager, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..body.mean import Mean, at_least_float32, share
from ..body.norms import norm_of
from ..core.errors import StepError
from ..core.gradients import Gradients, take_gradients
from ..parts.replicas import Overlap, Place, Replicas
from .buckets import Layout, as_gradient, lay_out, packed
from .collectives import gathered_sum, in_step, out_of_step
from .rounds import OverlappingRound, Round

# Options under which DDP works through hooks on the parameters, which a step cannot switch off.
REFUSED = {
    "mixed_precision": 'mixed_precision; use the step\'s precision="bf16" or "fp16"',
    "_delay_all_reduce_params": "delay_all_reduce_named_params; leave that out",
    "_use_python_reducer": "the Python reducer; leave Dynamo's optimize_ddp at its default",
}
# Window numbers are compared in digits of this base, so that the sums of their squares are exact in float32.
WINDOW_BASE = 32
WINDOW_DIGITS = 8


class _ThisThread(threading.local):
    in_a_step = False


_thread = _ThisThread()


class _Bypass:
    """Stands for a wrapper's `_use_python_reducer`. While that is true, DDP's forward only calls its module."""

    in_its_step = False  # for every thread, since autograd's own recompute the checkpoints

    def __bool__(self) -> bool:
        return self.in_its_step or _thread.in_a_step

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # a copy of the wrapper belongs to no step


class Copies(Replicas):
    why_split = "DDP's ranks average each window's gradient in between"

    def __init__(self, wrappers: list[Any]) -> None:
        if torch.__version__ < (2, 9):  # type: ignore[operator]
            raise StepError(f"A DDP model needs torch 2.9 or later, and this is {torch.__version__}. Upgrade torch.")
        for option, advice in REFUSED.items():
            if any(getattr(wrapper, option, None) for wrapper in wrappers):
                raise StepError(f"model= has a DistributedDataParallel with {advice}.")
        if len({wrapper.process_group for wrapper in wrappers}) > 1:
            raise StepError("model= has DDP wrappers over different process groups. Build one step for each group.")
        for wrapper in wrappers:
            if not isinstance(wrapper._use_python_reducer, _Bypass):
                wrapper._use_python_reducer = _Bypass()
        self._wrappers = wrappers
        self._last_window: int | None = None
        self._layout = Layout([], [], [])
        self._group = wrappers[0].process_group
        self.size, self.rank = dist.get_world_size(self._group), dist.get_rank()
        tables = (item for wrapper in wrappers for item in wrapper.modules())
        self._sparse = {
            item.weight for item in tables if isinstance(item, (nn.Embedding, nn.EmbeddingBag)) and item.sparse
        }

    def check_owned(self, names: Mapping[Tensor, str]) -> None:
        shared = {
            param
            for wrapper in self._wrappers
            for name, param in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        for param in names.keys() - shared:
            raise StepError(
                f"The parameter {names[param]!r} is outside DistributedDataParallel, or ignored by it, so the ranks "
                "would not agree on it. Wrap the whole model, or leave that parameter out of the optimizer."
            )

    def running(self) -> ContextManager[None]:
        return self._bypassing(others=True)  # the loss may reach another step's wrapper, such as a discriminator's

    def running_manually(self) -> ContextManager[None]:
        return self._bypassing(others=False)

    @contextlib.contextmanager
    def _bypassing(self, others: bool) -> Iterator[None]:
        for wrapper in self._wrappers:
            if wrapper.require_forward_param_sync:  # a call outside the step may have armed the reducer
                wrapper.reducer._reset_state()
                wrapper.require_forward_param_sync = False
            wrapper._use_python_reducer.in_its_step = True
        before, _thread.in_a_step = _thread.in_a_step, others
        try:
            yield
        finally:
            _thread.in_a_step = before
            for wrapper in self._wrappers:
                wrapper._use_python_reducer.in_its_step = False

    def share_buffers(self) -> None:
        for wrapper in self._wrappers:
            if wrapper.modules_buffers and wrapper.broadcast_buffers:
                with in_step():
                    wrapper._sync_buffers()

    def sum_(self, tensors: list[Tensor]) -> None:
        for tensor, total in zip(tensors, gathered_sum(torch.stack(tensors), self._group)):
            tensor.copy_(total)

    def average_(self, params: list[Tensor]) -> None:
        mine = Mean(params[0].new_zeros((), dtype=torch.float32), take_gradients(params), 1)
        for param, grad in self.average(mine, params, Place(0, 0)).grads.items():
            param.grad = grad

    def average(self, mean: Mean, params: list[Tensor], place: Place) -> Mean:
        trained = [param for param in params if param.requires_grad]
        hooked = [item for wrapper in self._wrappers for item in _hooked_buckets(wrapper, trained)]
        round = Round(self._layout_of(trained, hooked), self._group)
        result = self._conclude(trained, hooked, place, round, mean)
        if result is None:
            raise out_of_step("another rank's backward pass has raised, and this rank is closing its window")
        return result

    def early(self, params: list[Tensor]) -> Collection[Tensor]:
        # A communication hook needs the total count first, and must not see a window that is not finite.
        if self.size == 1 or any(wrapper._comm_hooks for wrapper in self._wrappers):
            return ()
        return self._layout_of([param for param in params if param.requires_grad], []).early

    def overlap(self, earlier: Mean | None, params: list[Tensor], place: Place) -> Overlap:
        trained = [param for param in params if param.requires_grad]
        conclude = functools.partial(self._conclude, trained, [], place)
        return OverlappingRound(self._layout_of(trained, []), self._group, earlier, conclude)

    def _layout_of(self, trained: list[Tensor], hooked: list[Any]) -> Layout:
        apart = self._sparse.union(*(bucket.parameters() for _, bucket in hooked))
        dense = [param for param in trained if param not in apart] if apart else trained
        if list(map(id, dense)) != list(map(id, self._layout.params)):
            self._layout = lay_out(dense, min(wrapper.bucket_bytes_cap for wrapper in self._wrappers))
        return self._layout

    @torch.no_grad()
    def _conclude(
        self, trained: list[Tensor], hooked: list[Any], place: Place, round: Round, last: Mean
    ) -> Mean | None:
        """Send what `round` has not, with the loss and the notes. `None` if the round is void."""
        layout = round.layout
        spoilt = bool(hooked) and not norm_of(list(last.grads.values())).isfinite()
        round.send_remaining(last)
        mean = round.window(last, [param for param in trained if param not in layout.early])
        digits = [place.window // WINDOW_BASE**power % WINDOW_BASE for power in range(WINDOW_DIGITS)]
        agreement = [n**power for n in (*digits, place.micro_batches) for power in (1, 2)]
        has = [param in round.has for param in trained]
        notes = [1.0, spoilt, *self.votes(), *agreement, *has, *round.votes()]
        flat, grads = packed(mean, layout.rest, notes)
        with in_step():
            dist.all_reduce(flat, group=self._group)
        round.wait()
        means, notes_summed = flat[: -len(notes)], flat[-len(notes) :].real
        total, used = notes_summed[0].clone(), trained
        steady = self._last_window in (place.window, place.window - 1) and all(has) and not hooked
        self._last_window = place.window
        # Reading waits for an accelerator.
        if flat.is_cpu or not steady or self.route != self.agreed_route or round.needs_votes:
            items, spoilt, votes, squares, *sums = notes_summed.tolist()
            total = items if flat.is_cpu else total  # of one type on all ranks, whichever have read it
            self._check_agreement(place, sums[: len(agreement)])
            if not round.count_votes(sums[len(agreement) + len(has) :], self.size):
                return None
            self.count_votes(votes, squares, all_count=flat.is_cpu or bool(hooked))
            used = [param for param, users in zip(trained, sums[len(agreement) :]) if users]
        for sums_of_gradients in (means, *(sent.flat for sent in round.sent)):
            sums_of_gradients.mul_(share(1.0, total))
        grads = {param: as_gradient(param, view) for param, view in grads.items()}
        while round.sent:  # one at a time, since half precision needs a copy
            grads.update({param: as_gradient(param, view) for param, view in round.sent.pop().views.items()})
        if spoilt:  # a hook with a memory, such as PowerSGD, would never recover from it
            grads.update({param: torch.full_like(param, torch.nan) for param in trained if param not in grads})
        elif len(grads) < len(trained):
            sparse = [param for param in used if param in self._sparse]
            grads.update(self._average_apart(mean.grads, share(mean.items, total), hooked, sparse))
        return Mean(means[-1].real.to(at_least_float32(mean.loss).dtype, copy=True), {p: grads[p] for p in used}, total)

    def _check_agreement(self, place: Place, sums: list[float]) -> None:
        *same_digits, same_length = map(self.are_equal, sums[::2], sums[1::2])
        if not all(same_digits):
            raise StepError(
                f"This rank has closed {place.window} windows, and another rank has not. Load states from the same "
                "save on all ranks."
            )
        if not same_length:
            raise out_of_step(f"this window has {place.micro_batches} micro-batches here, and another number elsewhere")

    def _average_apart(self, mine: Gradients, weight: Any, buckets: list[Any], sparse: list[Tensor]) -> Gradients:
        """The gradients that go through a communication hook, which averages, or that are sparse."""
        grads: Gradients = {}
        for _, bucket in buckets:
            for param, slot in zip(bucket.parameters(), bucket.gradients()):
                if param in mine:
                    slot.copy_(mine[param]).mul_(weight * self.size)
        with in_step():
            futures = [wrapper.reducer._run_comm_hook(bucket) for wrapper, bucket in buckets]
            for future, (_, bucket) in zip(futures, buckets):
                result = future.wait()
                bucket.set_buffer(result[0] if isinstance(result, list) else result)
                grads.update({p: as_gradient(p, slot) for p, slot in zip(bucket.parameters(), bucket.gradients())})
            grads.update({param: _sparse_share(param, mine.get(param), weight) for param in sparse})
            for work in [dist.all_reduce(grads[param], group=self._group, async_op=True) for param in sparse]:
                work.wait()
        return grads


def _sparse_share(param: Tensor, grad: Tensor | None, weight: Any) -> Tensor:
    if grad is None:
        return torch.zeros_like(param[:0]).to_sparse(1).sparse_resize_(param.shape, 1, 1)
    part: Tensor = grad * weight
    return part if part.is_sparse else part.to_sparse(1)


def _hooked_buckets(wrapper: Any, trained: list[Tensor]) -> list[tuple[Any, Any]]:
    """Zeroed buckets for the wrapper's communication hook, if it has one and any of `trained`."""
    if not wrapper._comm_hooks or set(wrapper.parameters()).isdisjoint(trained):
        return []
    if any(getattr(module, "sparse", False) is True for module in wrapper.modules()):
        raise StepError("A DDP communication hook cannot go with sparse gradients. Use sparse=False, or no hook.")
    return [(wrapper, bucket) for bucket in wrapper.reducer._get_zeros_like_grad_buckets()]
