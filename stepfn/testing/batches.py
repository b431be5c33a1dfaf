"""Batches as a test writes them."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterable, Mapping

from torch import Tensor, nn

from ..core.batches import Batch
from ..core.counts import first_dimensions
from ..core.errors import StepError, bad_argument
from ..core.trees import map_leaves


def as_arguments(batch: Any) -> Batch:
    if isinstance(batch, Mapping):
        return Batch((), dict(batch))
    is_sequence = isinstance(batch, (tuple, list)) and not isinstance(batch, nn.utils.rnn.PackedSequence)
    return Batch(tuple(batch) if is_sequence else (batch,), {})


def check_batches(name: str, batches: Iterable[Any], at_least: int) -> list[Any]:
    one_batch = isinstance(batches, (Mapping, Tensor)) or (
        isinstance(batches, tuple) and any(isinstance(item, Tensor) for item in batches)
    )
    found = [] if one_batch or not isinstance(batches, Iterable) else list(batches)
    if len(found) < at_least:
        raise bad_argument(name, batches, f"pass a list of at least {at_least}, such as `[(x1, y1), (x2, y2)]`")
    return found


def cut_in_two(batch: Any) -> list[Any]:
    """Two parts of unequal sizes, since equal ones would hide a count that is constant."""
    sizes = first_dimensions(as_arguments(batch))
    if len(sizes) != 1 or min(sizes) < 3:
        raise StepError(
            f"batch= can be cut only if its tensors share a first dimension of at least 3, and they have "
            f"{sorted(sizes)}. Pass a larger batch, or its micro-batches as parts=."
        )

    def take(rows: slice, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf[rows] if leaf.ndim else leaf
        if first_dimensions(Batch((leaf,), {})):
            raise StepError(f"batch= holds a {type(leaf).__name__}, which cannot be cut. Pass its parts as parts=.")
        return leaf

    at = min(sizes) // 3
    return [map_leaves(partial(take, rows), batch) for rows in (slice(at), slice(at, None))]
