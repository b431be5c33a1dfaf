"""How many items a micro-batch's loss is the mean of."""

from __future__ import annotations

import math
import numbers
from typing import Any, Callable, Iterator, Mapping, Union

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .batches import Batch, is_movable
from .errors import StepError, bad_argument, check_choice
from .trees import leaves_of

Count = Union[float, Tensor]
CountFn = Callable[..., Count]

COUNT_FN_ADVICE = "Pass count_fn, such as `count_fn=lambda x, *rest: len(x)`, or `stepfn.count_tokens()` for text."


def count_tokens(key: str | int = "labels", ignore_index: int = -100, shift: bool = False) -> Callable[..., Tensor]:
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


def weight_of(count_fn: CountFn | None, batch: Batch, matters: bool) -> Count:
    """The count for training, which `matters` if this micro-batch is averaged with others."""
    count = count_items(count_fn, batch)
    if count is None and matters:
        raise StepError(
            f"The tensors in this call disagree on the batch size ({sorted(first_dimensions(batch))}), which is its "
            f"weight among other micro-batches and ranks. {COUNT_FN_ADVICE}"
        )
    return 1 if count is None else count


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
        if count.device.type != "cpu":
            return count.detach().reshape(()).float().clamp(min=0)  # checking it would wait for the device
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
