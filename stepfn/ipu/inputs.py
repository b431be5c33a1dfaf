"""A call's arguments as PopTorch needs them: a fixed outline, and flat tensors cut into one shard per replica."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any, Dict, Iterable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..body.mean import share
from ..core.batches import Batch, is_movable
from ..core.counts import COUNT_FN_ADVICE, IGNORED, CountFn, count_items, first_dimensions
from ..core.errors import StepError
from ..core.trees import CONSTANTS, leaves_of, map_tensors
from .refusals import refusal

Outline = Dict[str, str]

INT32 = torch.iinfo(torch.int32)


class Shard(NamedTuple):
    """One replica's part of a micro-batch, and how many of its items are in it."""

    tensors: list[Tensor]
    items: float


def tensors_of(tree: Any) -> list[Tensor]:
    return leaves_of(tree, map_tensors)


def with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def outline_of(batch: Batch) -> Outline:
    """All that a compiled program fixes about a call, by place in the arguments."""
    return dict([*_describe(batch.args, "args"), *_describe(batch.kwargs, "kwargs")])


def check_outline(expected: Outline, found: Outline) -> None:
    if found == expected:
        return
    place = next(key for key in (*expected, *found) if expected.get(key) != found.get(key))
    raise StepError(
        f"{place} is {found.get(place, 'absent')}, but this IPU step is fixed to {expected.get(place, 'its absence')}. "
        "Give the loader `drop_last=True`, pad sequences to one length, and pass a value that varies as a tensor."
    )


def snapshot(batch: Batch, precision: str) -> Batch:
    """A copy in the device's dtypes. The loader may refill its tensors before the window runs."""
    copied: Batch = map_tensors(lambda tensor: _narrowed(tensor, precision), batch)
    return copied


def has_padded_labels(batch: Batch) -> bool:
    return any(tensor.dtype in (torch.int32, torch.int64) and (tensor == IGNORED).any() for tensor in tensors_of(batch))


def refuse_padded_labels(batch: Batch) -> None:
    if has_padded_labels(batch):
        raise StepError(f"Some labels are -100, and the IPU cannot read how many the loss counts. {COUNT_FN_ADVICE}")


def cut(batch: Batch, count: float, count_fn: CountFn | None, replicas: int) -> list[Shard]:
    tensors = tensors_of(batch)
    if replicas == 1:
        return [Shard(tensors, count)]
    sizes = sorted(first_dimensions(batch))
    if len(sizes) != 1 or sizes[0] % replicas:
        raise StepError(
            f"replicationFactor({replicas}) splits every tensor's rows among the replicas, but this call's tensors "
            f"have {sizes} rows. Use one batch size that {replicas} divides, and keep other tensors in model buffers."
        )
    parts = [[item.chunk(replicas)[index] if item.ndim else item for item in tensors] for index in range(replicas)]
    counts = [float(count_items(count_fn, with_tensors(batch, part)) or 0) for part in parts]
    return [Shard(part, share(count * items, sum(counts))) for part, items in zip(parts, counts)]


def _describe(node: Any, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, Tensor):
        yield place, f"a {node.dtype} tensor of shape {tuple(node.shape)}"
    elif isinstance(node, CONSTANTS) or (callable(node) and not isinstance(node, nn.Module)):
        yield place, repr(node)
    else:
        children = _children(node, place)
        order = f" of {list(node)}" if isinstance(node, OrderedDict) else ""
        yield place, f"a {type(node).__name__}{order}"
        for key, child in children:
            yield from _describe(child, f"{place}[{key!r}]")


def _children(node: Any, place: str) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, (list, tuple)) and not isinstance(node, PackedSequence):
        return enumerate(node)
    if dataclasses.is_dataclass(node):
        fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
        return {**fields, **getattr(node, "__dict__", {})}.items()  # not every attribute is a field
    if isinstance(node, SimpleNamespace) or (is_movable(node) and not isinstance(node, PackedSequence)):
        return vars(node).items()
    reason = "the device would keep the first call's contents for good"
    raise refusal(f"{place}, a {type(node).__name__},", reason, "Pass tensors of fixed shape, in any container")


def _narrowed(tensor: Tensor, precision: str) -> Tensor:
    if tensor.is_complex():
        raise refusal(f"An argument in {tensor.dtype}", "the IPU has no complex type", "Use `torch.view_as_real`")
    if tensor.dtype == torch.int64 and bool(((tensor < INT32.min) | (tensor > INT32.max)).any()):
        what = f"An argument with values from {int(tensor.min())} to {int(tensor.max())}"
        raise refusal(what, "PopTorch cuts integers to 32 bits", "Keep them below 2**31")
    dtype = tensor.dtype
    if tensor.is_floating_point() and dtype != torch.float16:
        dtype = torch.float16 if precision == "fp16" and tensor.ndim else torch.float32
    narrowed = tensor.detach().to("cpu", dtype, copy=True)
    if dtype == torch.float16 and tensor.dtype != dtype and bool((narrowed.isinf() & tensor.cpu().isfinite()).any()):
        reason = 'precision="fp16" makes them infinite, and the device cannot skip the update'
        raise refusal("An argument with values beyond 65504", reason, 'Scale it down, or use "fp32"')
    return narrowed
