"""Handing results to the caller, who may keep them for as long as they like."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Mapping

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import internals
from .trees import map_attributes, map_leaves


def detached(tree: Any, known: Mapping[int, Tensor] | None = None) -> Any:
    """`tree` without autograd history, and sharing no memory with weights, buffers or the batch.

    `known` maps the `id` of a tensor to a safe copy that already exists.
    """
    if tree is None:
        return None
    open_objects: set[int] = set()

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return known[id(leaf)] if known and id(leaf) in known else detached_tensor(leaf)
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=visit(leaf.data))
        if callable(leaf) or isinstance(leaf, ModuleType) or id(leaf) in open_objects:
            return leaf
        open_objects.add(id(leaf))  # an object may refer back to itself
        twin = map_attributes(visit, leaf)
        open_objects.remove(id(leaf))
        return twin

    return map_leaves(visit, tree)


def detached_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach() if internals.is_fresh_result(tensor) else tensor.detach().clone()
