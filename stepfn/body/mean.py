"""Accumulation: the count-weighted mean of a window's losses and gradients.

A running mean, not a sum, so that large token counts cannot overflow half-precision gradients, a short window needs
no correction, and a window of one is the micro-batch's own gradient, untouched.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import bulk, internals
from ..core.counts import Count, is_zero_on_host
from ..core.gradients import Gradients

WIDE_DTYPES = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})


class Mean(NamedTuple):
    """A loss and its gradients, each the mean over so many items."""

    loss: Tensor
    grads: Gradients
    items: Count


def merge(earlier: Mean | None, new: Mean, may_fail: bool = True) -> Mean:
    """The mean of both, which uses up `new`. If the call `may_fail` yet, `earlier` is left whole."""
    earlier = None if earlier is None or is_zero_on_host(earlier.items) else earlier
    if earlier is None and not isinstance(new.items, Tensor):
        return zeroed_if_empty(new)
    if _suits_bulk(earlier, new):
        return _merged_in_bulk(earlier, new, may_fail)
    new = zeroed_if_empty(new)
    if earlier is None:
        return new
    total = earlier.items + new.items
    kept = share(earlier.items, total)
    return Mean(_blended_loss(earlier.loss, new.loss, kept), _blend(earlier.grads, new.grads, kept), total)


def _suits_bulk(earlier: Mean | None, new: Mean) -> bool:
    others = (earlier or new).grads
    if not (bulk.pays(new.loss) and new.grads) or is_zero_on_host(new.items) or len(others) != len(new.grads):
        return False
    return all(param in others and bulk.can_fuse(grad, others[param]) for param, grad in new.grads.items())


def _merged_in_bulk(earlier: Mean | None, new: Mean, may_fail: bool) -> Mean:
    """Counts become tensors, so that a CUDA graph, which takes them as inputs, rounds in the same way."""
    total = items = _on_device(new.items, new.loss)
    empty, ends = items <= 0, list(new.grads.values())
    loss = new.loss.masked_fill(empty, 0)
    if earlier is None:
        starts, weight = bulk.zeros_like(ends), torch.ones_like(items)
    else:
        starts = [earlier.grads[param] for param in new.grads]
        starts, total = bulk.clones(starts) if may_fail else starts, _on_device(earlier.items, loss) + items
        weight = share(items, total)
        loss = _blended_loss(earlier.loss, loss, 1 - weight)
    bulk.lerp_all_unless_(empty, starts, ends, weight)
    return Mean(loss, dict(zip(new.grads, starts)), total)


def _on_device(count: Count, like: Tensor) -> Tensor:
    return count.float() if isinstance(count, Tensor) else like.new_full((), count, dtype=torch.float32)


def _blended_loss(earlier: Tensor, new: Tensor, kept: Count) -> Tensor:
    loss = at_least_float32(new)
    return (at_least_float32(earlier) * kept + loss * (1 - kept)).to(loss.dtype)


def share(items: Any, total: Count) -> Any:
    """The weight of `items` among `total`, which is 0 where there are none at all."""
    return items / (torch.where(total > 0, total, 1.0) if isinstance(total, Tensor) else total or 1.0)


def weighted(loss: Tensor, weight: Count) -> Tensor:
    return zeroed_if_empty(Mean(loss, {}, weight)).loss * weight


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in WIDE_DTYPES else tensor.float()


def zeroed_if_empty(mean: Mean) -> Mean:
    """The mean of nothing is usually NaN, which a weight of 0 would not remove."""
    if not isinstance(mean.items, Tensor):
        return mean if mean.items else Mean(torch.zeros_like(mean.loss), {}, 0)
    empty = mean.items <= 0
    for grad in mean.grads.values():
        (internals.sparse_values(grad) if grad.is_sparse else grad).masked_fill_(empty, 0)
    return mean._replace(loss=mean.loss.masked_fill(empty, 0))


def _blend(earlier: Gradients, new: Gradients, kept: Count) -> Gradients:
    if not isinstance(kept, Tensor) and len(earlier) == len(new):
        starts, ends = list(new.values()), [earlier[param] for param in new if param in earlier]
        if len(starts) == len(ends) and not any(grad.is_sparse or grad.dtype == torch.half for grad in starts + ends):
            internals.lerp_all_(starts, ends, kept)
            return new
    blended = {param: grad.mul_(1 - kept) for param, grad in new.items()}
    for param, grad in earlier.items():
        part, rest = (grad * kept).to(grad.dtype), blended.get(param)
        blended[param] = part if rest is None else part.add_(rest) if rest.is_sparse else rest.add_(part)
    return blended
