"""Tensors inside containers: optree's own, and those that optree takes for leaves."""

from __future__ import annotations

import copy
import dataclasses
import enum
import numbers
import operator
from collections import UserDict
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, Mapping

import optree
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import internals

NAMESPACE = "stepfn"
CONSTANTS = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)

Visit = Callable[[Any], Any]


def map_leaves(visit: Visit, tree: Any) -> Any:
    """`tree` with every leaf replaced by `visit(leaf)`, in containers of the same types.

    `tree` is never edited. It comes back itself if no leaf changes.
    """
    leaves, spec = optree.tree_flatten(tree, is_leaf=_is_packed, namespace=NAMESPACE)
    visited = [visit(leaf) if isinstance(leaf, Tensor) else _map_inside(visit, leaf) for leaf in leaves]
    return tree if all(map(operator.is_, leaves, visited)) else spec.unflatten(visited)


def leaves_of(tree: Any, walk: Callable[[Visit, Any], Any] = map_leaves) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    walk(collect, tree)
    return found


def map_attributes(visit: Visit, holder: Any) -> Any:
    """Like `map_leaves`, over an object's attributes."""
    attributes = dict(getattr(holder, "__dict__", {}))
    if dataclasses.is_dataclass(holder):  # it may have slots
        names = (field.name for field in dataclasses.fields(holder))
        attributes.update({name: getattr(holder, name) for name in names if hasattr(holder, name)})
    visited = map_leaves(visit, attributes)
    if visited is attributes:
        return holder
    twin = copy.copy(holder)
    for name, value in visited.items():
        object.__setattr__(twin, name, value)  # also works when frozen
    return twin


def map_tensors(change: Callable[[Tensor], Any], tree: Any, open_objects: tuple[int, ...] = ()) -> Any:
    """Like `map_leaves`, but it also looks inside objects, which may refer back to themselves."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if callable(leaf) or isinstance(leaf, (ModuleType, *CONSTANTS)) or id(leaf) in open_objects:
            return leaf
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=change(leaf.data))
        return map_attributes(lambda inner: map_tensors(change, inner, (*open_objects, id(leaf))), leaf)

    return map_leaves(visit, tree)


def is_plain(node: Any) -> bool:
    """Whether `torch.load(weights_only=True)` reads it. Exact types matter, so this does not go through optree."""
    if type(node) is dict:
        return is_plain(list(node.items()))
    if type(node) in (list, tuple):
        return all(map(is_plain, node))
    return type(node) in (Tensor, type(None), bool, int, float, str)


def _is_packed(node: Any) -> bool:
    # A named tuple, but its `batch_sizes` must stay on the CPU, and its rows are not items.
    return isinstance(node, PackedSequence)


def _map_inside(visit: Visit, node: Any) -> Any:
    if isinstance(node, (dict, UserDict)) or (isinstance(node, Mapping) and not hasattr(node, "to")):
        return _map_values(visit, node)
    if isinstance(node, SimpleNamespace) or (dataclasses.is_dataclass(node) and not isinstance(node, type)):
        return map_attributes(visit, node)
    if isinstance(node, (list, tuple)) and not _is_packed(node):
        items = list(node)
        visited = map_leaves(visit, items)
        return node if visited is items else type(node)(visited)
    return visit(node)


def _map_values(visit: Visit, mapping: Any) -> Any:
    items = dict(mapping.items())
    visited = map_leaves(visit, items)
    if visited is items:
        return mapping
    if not isinstance(mapping, (dict, UserDict)):
        return type(mapping)(visited)
    twin = copy.copy(mapping)
    for key, value in visited.items():  # Hugging Face outputs forbid `update`
        twin[key] = value
    return twin


def detached(tree: Any, known: Mapping[int, Tensor] | None = None) -> Any:
    """`tree` without autograd history, and sharing no memory with weights, buffers or the batch.

    `known` maps the `id` of a tensor to a safe copy that already exists.
    """
    copies = known or {}
    return (
        None if tree is None else map_tensors(lambda t: copies[id(t)] if id(t) in copies else detached_tensor(t), tree)
    )


def detached_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach() if internals.is_fresh_result(tensor) else tensor.detach().clone()
