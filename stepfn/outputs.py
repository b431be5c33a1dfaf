"""Handing results to the caller, who may keep them for as long as they like."""

from __future__ import annotations

from functools import partial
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
    return None if tree is None else map_leaves(partial(_detach, known or {}, ()), tree)


def _detach(known: Mapping[int, Tensor], open_objects: tuple[int, ...], leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return known[id(leaf)] if id(leaf) in known else detached_tensor(leaf)
    if isinstance(leaf, PackedSequence):
        return leaf._replace(data=_detach(known, open_objects, leaf.data))
    if callable(leaf) or isinstance(leaf, ModuleType) or id(leaf) in open_objects:  # it may refer back to itself
        return leaf
    return map_attributes(partial(_detach, known, (*open_objects, id(leaf))), leaf)


def detached_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach() if internals.is_fresh_result(tensor) else tensor.detach().clone()
