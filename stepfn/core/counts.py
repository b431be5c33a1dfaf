"""How many items a micro-batch's loss is the mean of."""

from __future__ import annotations

import math
import numbers
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence, Union

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import internals
from .batches import Batch, is_movable
from .errors import StepError, bad_argument, check_choice
from .trees import leaves_of, map_tensors

Count = Union[float, Tensor]
CountFn = Callable[..., Count]

IGNORED = -100
# Comparing the divisors of several terms waits for an accelerator.
CALLS_READ = 16
CALLS_BETWEEN_READS = 50

COUNT_FN_ADVICE = "Pass count_fn, such as `count_fn=lambda x, *rest: len(x)`, or `stepfn.count_tokens()` for text."


def count_tokens(key: str | int = "labels", ignore_index: int = IGNORED, shift: bool = False) -> Callable[..., Tensor]:
    """A `count_fn` that counts the labels that are not `ignore_index`.

    Args:
        key: The labels' name, as a keyword argument or inside an argument, or their position in the call.
        ignore_index: The label that the loss leaves out.
        shift: Leave out each sequence's first label, as a causal language model does.
    """
    if not isinstance(key, (str, int)):
        raise bad_argument("key", key, "use the labels' name, or their position in the call")
    if not isinstance(ignore_index, numbers.Integral):
        raise bad_argument("ignore_index", ignore_index, "use a whole number, such as -100")
    check_choice("shift", shift, (False, True))

    def count(*args: Any, **kwargs: Any) -> Tensor:
        labels = _find_labels(key, args, kwargs)
        return ((labels[..., 1:] if shift else labels) != ignore_index).sum()

    return count


def count_items(count_fn: CountFn | None, batch: Batch) -> Count | None:
    """The count, as a number if it is on the host. `None` if there is no `count_fn` and the tensors disagree."""
    if count_fn is not None:
        return _checked(count_fn(*batch.args, **batch.kwargs))
    sizes = first_dimensions(batch)
    if len(sizes) > 1:
        return None
    return sizes.pop() if sizes else 1


class Basis(NamedTuple):
    """What a micro-batch's default weight is read from."""

    rows: Count | None
    sizes: tuple[Count, ...]  # the divisor of each mean in the loss, or else the size of each tensor in the batch
    of_the_loss: bool = False
    elements: int = 0  # in its first tensor

    def is_resized(self, other: Basis) -> bool:
        return bool(self.rows and other.rows) and self.rows != other.rows and self.elements != other.elements


BY_ROWS = Basis(None, ())  # of a window that was saved in format 1


def basis_of(batch: Batch, rows: Count | None, divisors: Sequence[Count]) -> Basis:
    if divisors:
        leaves = batch.args if batch.args and isinstance(batch.args[0], Tensor) else leaves_of(batch)
        return Basis(
            rows, tuple(divisors), True, next((leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)), 0)
        )
    arrays = [leaf for leaf in leaves_of(batch) if hasattr(leaf, "__array_interface__")]
    held = [
        item
        for item in (*leaves_of(batch, map_tensors), *arrays)
        if getattr(item, "ndim", 0) and not getattr(item, "is_nested", 0)
    ]
    if not first_dimensions(batch):  # it has only arrays, or objects that hold their tensors deep inside
        firsts = set(map(len, held)) or {1}
        rows = firsts.pop() if len(firsts) == 1 else rows
    return Basis(rows, tuple(math.prod(item.shape) - _ignored_labels(item) for item in held))


def _ignored_labels(item: Any) -> int:
    """Those that can be counted without waiting for a device."""
    are_labels = isinstance(item, Tensor) and item.is_cpu and item.dtype == torch.int64 and item.layout == torch.strided
    return int((item == IGNORED).sum()) if are_labels else 0


def weight_among(first: Basis | None, new: Basis, number: int) -> Count:
    """The weight of a micro-batch, on the scale of the `first` that it is averaged with. It is the `number`th call."""
    first = first or new
    if not (first.of_the_loss and new.of_the_loss):
        rows = known_rows(new.rows)
        if first.of_the_loss:
            return _as_count(first.sizes[0]) * (rows / (known_rows(first.rows) or 1))
        if not new.of_the_loss:
            pairs = [(known_rows(first.rows), rows), *zip(first.sizes, new.sizes)]
            _common_growth(pairs, "The loss shows no mean, and the batch's rows and tensors have")
        return rows
    resized = first.is_resized(new)
    on_device = any(isinstance(size, Tensor) and not size.is_cpu for size in new.sizes)
    if on_device and not resized and number > CALLS_READ and number % CALLS_BETWEEN_READS:
        return _as_count(new.sizes[0])
    if len(new.sizes) == 1 and (isinstance(new.sizes[0], Tensor) or not resized):
        return _as_count(new.sizes[0])
    # A divisor that ignores the batch's size, as that of a mean over the classes does, says nothing of its weight.
    pairs = [pair for pair in zip(first.sizes, new.sizes) if not resized or not _is_constant(*pair)]
    growth = (
        _common_growth(pairs, "The loss adds means over") if pairs else known_rows(new.rows) / known_rows(first.rows)
    )
    leads = not resized or not _is_constant(first.sizes[0], new.sizes[0])
    return _as_count(new.sizes[0]) if leads else _as_count(first.sizes[0]) * growth


def _is_constant(old: Count, new: Count) -> bool:
    return not isinstance(new, Tensor) and bool(old == new)


def _common_growth(pairs: Iterable[tuple[Count, Count]], what: str) -> float:
    """Raises unless all sizes have changed alike."""
    olds, news = ([abs(float(size)) for size in side] for side in zip(*pairs))
    if not all(math.isclose(old * news[0], new * olds[0], rel_tol=1e-3) for old, new in zip(olds, news)):
        before, now = (", ".join(f"{size:g}" for size in side) for side in (olds, news))
        raise StepError(
            f"{what} {before} items in one micro-batch and {now} in another, so no known weight makes their average "
            f"that of the joined batch. {COUNT_FN_ADVICE}"
        )
    return news[0] / (olds[0] or 1)


def _as_count(divisor: Count) -> Count:
    if isinstance(divisor, Tensor):
        return abs(divisor.item()) if internals.is_free_to_read(divisor) else divisor.abs()
    return abs(divisor)


def known_rows(rows: Count | None) -> Count:
    if rows is None:
        raise StepError(
            "A batch's weight among others is unknown: its tensors disagree on the batch size, or some labels are "
            f"ignored, and the loss does not show what it is the mean of. {COUNT_FN_ADVICE}"
        )
    return rows


def first_dimensions(batch: Batch) -> set[int]:
    if not batch.kwargs and all(type(arg) is Tensor for arg in batch.args):
        return {arg.size(0) for arg in batch.args if arg.ndim}
    return set(_first_dimensions(leaves_of(batch)))


def is_zero_on_host(count: Count) -> bool:
    return not isinstance(count, Tensor) and count == 0


def _first_dimensions(leaves: list[Any], open_objects: bool = True) -> Iterator[int]:
    for leaf in leaves:
        if isinstance(leaf, PackedSequence):
            yield int(leaf.batch_sizes[0])
        elif isinstance(leaf, Tensor):
            if leaf.ndim:
                yield leaf.size(0)
        elif open_objects and is_movable(leaf):
            contents = dict(leaf) if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {})
            yield from _first_dimensions(leaves_of(contents), open_objects=False)


def _checked(count: Any) -> Count:
    if isinstance(count, Tensor) and count.numel() == 1:
        if not internals.is_free_to_read(count):
            return count.detach().reshape(()).clamp(min=0.0).float()  # checking it would wait for the device
        count = count.item()
    if not isinstance(count, numbers.Real):
        found = f"a tensor of shape {tuple(count.shape)}" if isinstance(count, Tensor) else repr(count)
        raise StepError(f"count_fn returned {found}. Return one number or a 0-d tensor, such as `mask.sum()`.")
    if not 0 <= float(count) < math.inf:
        raise StepError(f"count_fn returned {count}. Return how many items the loss is the mean of: 0 or more.")
    return int(count) if isinstance(count, numbers.Integral) else float(count)


def _find_labels(key: str | int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if isinstance(key, int):
        candidates = [args[key]] if -len(args) <= key < len(args) else []
    else:
        holders = (kwargs, *args, *kwargs.values())
        candidates = [item.get(key) if isinstance(item, Mapping) else getattr(item, key, None) for item in holders]
    for candidate in candidates:
        if isinstance(candidate, Tensor):
            return candidate
    raise StepError(
        f"count_tokens found no tensor under key={key!r}. Pass the labels by that name, "
        "or give their position in the call, as in `count_tokens(key=1)`."
    )
