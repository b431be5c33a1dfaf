"""Leaving out positions that nothing reads.

A classifier reads one position of its last layer, such as `hidden[:, 0]`. All that works position by position, back to
the attention's queries, is then needed only there, and so is its backward pass.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..trace.stand_ins import is_dense

POINTWISE = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.pow),
    *(torch.add, torch.mul, torch.pow, torch.rsqrt, torch.erf, torch.relu, torch.sigmoid, torch.tanh),
    *(F.relu, F.gelu, F.silu, "add", "mul", "pow", "relu", "sigmoid", "tanh", "contiguous", "clone", "float", "to"),
}
RESHAPING = {"view", "reshape"}


class Position(NamedTuple):
    dim: int
    index_: int


# For each argument of a node that is needed at only one position, that position.
Needs = dict[fx.Node, Position]


def narrow_to_what_is_read(graph: fx.Graph) -> None:
    """In a graph whose nodes have Dynamo's example values."""
    narrowed: dict[fx.Node, Position] = {}
    needs: dict[fx.Node, Needs] = {}
    for node in reversed(graph.nodes):
        wanted = {needs.get(user, {}).get(node) for user in node.users if not _is_an_unused_size(user)}
        position = wanted.pop() if len(wanted) == 1 else None
        if position is not None and _is_unedited(node) and (found := _needs(node, position)):
            narrowed[node], needs[node] = position, found
        elif found := _selection(node):
            needs[node] = found
    if any(node.target is F.linear for node in narrowed):
        for node in reversed(needs):
            _rewrite(graph, node, needs[node], narrowed)


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_an_unused_size(node: fx.Node) -> bool:
    is_size = isinstance(_value(node), torch.Size | torch.SymInt) and node.target in ("size", operator.getitem)
    return is_size and all(map(_is_an_unused_size, node.users))


def _is_unedited(node: fx.Node) -> bool:
    """A view shares its version, so nothing edits its memory at any time."""
    value = _value(node)
    is_plain = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_plain and not value.is_inference() and not value._version and "out" not in node.kwargs


def _selection(node: fx.Node) -> Needs:
    """Of `tensor[:, index]` and the like."""
    if node.target is not operator.getitem or not isinstance(node.args[1], tuple) or not _is_unedited(node):
        return {}
    source: Any = node.args[0]
    picked: list[Any] = [(dim, index) for dim, index in enumerate(node.args[1]) if index != slice(None)]
    is_one = len(picked) == 1 and type(picked[0][1]) is int and is_dense(_value(source))
    return {source: Position(*picked[0])} if is_one and _stays_unedited(node) else {}


def _stays_unedited(node: fx.Node) -> bool:
    """A selection becomes dense, so `contiguous` and its like may no longer copy it. Only an edit could show that."""
    found, seen = [node], {node}
    for made in found:
        users = [user for user in made.users if user.target is not F.linear and user not in seen]
        seen.update(users)
        found += users
    return all(_is_unedited(made) for made in found if isinstance(_value(made), Tensor))


def _needs(node: fx.Node, position: Position) -> Needs:
    """Empty unless the node's result at `position` depends on its arguments at one position."""
    target, value, source = node.target, _value(node), node.args[0] if node.args else None
    after = value.ndim - 1 - position.dim  # how many dimensions
    if _is_one(value.size(position.dim)):
        return {}
    if (isinstance(target, str) or target is F.dropout) and not (isinstance(source, fx.Node) and _is_unedited(source)):
        return {}  # these copy or not, as the strides have it
    if target in POINTWISE:
        return _broadcast(node.all_input_nodes[: 1 if target == "to" else None], after, position.index_)
    if target is F.scaled_dot_product_attention:
        return _of_attention(node, after, position)
    if not isinstance(source, fx.Node) or source in (*node.args[1:], *node.kwargs.values()):
        return {}
    dim = _source_dim(node, position.dim, after)
    return {} if dim is None else {source: position._replace(dim=dim)}


def _source_dim(node: fx.Node, dim: int, after: int) -> int | None:
    """The first argument's dimension that is the result's `dim`, if no work goes across it."""
    target, value, (source, *settings) = node.target, _value(node), node.args
    if target is F.linear:
        return (
            dim
            if after and _value(_argument(node, 1, "weight")).ndim == 2 and _is_a_row(_argument(node, 2, "bias"))
            else None
        )
    if target in (F.layer_norm, torch.layer_norm, torch.rms_norm, F.rms_norm):
        shape = _argument(node, 1, "normalized_shape")
        return dim if isinstance(shape, tuple | list) and after >= len(shape) else None
    if target is F.dropout:
        return dim if not _draws(node) or (is_dense(value) and _length(node, dim) is not None) else None
    if node.kwargs:
        return None
    numbers = _spread(settings)
    if target in RESHAPING and len(numbers) == value.ndim:
        is_sized = all(isinstance(_value(number), int | torch.SymInt) for number in numbers)
        return _reshaped_dim(_value(source).shape, value.shape, dim) if is_sized else None
    if target in ("transpose", "permute") and all(type(number) is int for number in numbers):
        order: list[int] = [number % value.ndim for number in numbers]
        return order[dim] if target == "permute" else dict(zip(order, order[::-1])).get(dim, dim)
    return None


def _of_attention(node: fx.Node, after: int, position: Position) -> Needs:
    query, key, values = (_argument(node, place, name) for place, name in enumerate(("query", "key", "value")))
    mask, rate, causal = (
        _argument(node, 3, "attn_mask"),
        _argument(node, 4, "dropout_p"),
        _argument(node, 5, "is_causal"),
    )
    if after != 1 or rate or causal or query in (key, values) or mask in (key, values):
        return {}
    return _broadcast([query] if mask is None else [query, mask], after, position.index_)


def _broadcast(sources: Sequence[fx.Node], after: int, index: int) -> Needs:
    tensors = {source: value for source in sources if isinstance(value := _value(source), Tensor)}
    dims = {source: value.ndim - 1 - after for source, value in tensors.items()}
    return {
        source: Position(dim, index)
        for source, dim in dims.items()
        if dim >= 0 and not _is_one(tensors[source].size(dim))
    }


def _reshaped_dim(old: Sequence[Any], new: Sequence[Any], dim: int) -> int | None:
    def matches(place: int) -> bool:
        same_start = statically_known_true(math.prod(old[:place]) == math.prod(new[:dim]))
        return same_start and statically_known_true(old[place] == new[dim])

    return next(filter(matches, range(len(old))), None)


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _is_a_row(bias: Any) -> bool:
    return bias is None or _value(bias).ndim <= 1


def _argument(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def _spread(settings: Sequence[Any]) -> list[Any]:
    """Sizes and dimensions come one by one, or as one sequence."""
    return list(settings[0] if len(settings) == 1 and isinstance(settings[0], tuple | list) else settings)


def _draws(dropout: fx.Node) -> bool:
    return bool(_argument(dropout, 2, "training", True) and _argument(dropout, 1, "p", 0.5))


def _length(node: fx.Node, dim: int) -> Any:
    """A number, or the graph's input that has it."""
    size, inputs = _value(node).size(dim), node.graph.find_nodes(op="placeholder")
    equal = (x for x in inputs if isinstance(_value(x), torch.SymInt) and statically_known_true(_value(x) == size))
    return size if isinstance(size, int) else next(equal, None)


def _rewrite(graph: fx.Graph, node: fx.Node, needs: Needs, narrowed: dict[fx.Node, Position]) -> None:
    position = narrowed.get(node)
    if position is None:
        ((source, (dim, _)),) = needs.items()
        if source in narrowed:
            node.target, node.args = _selected, (source, dim)
        return
    with graph.inserting_before(node):
        for source in [source for source in needs if source not in narrowed]:
            node.replace_input_with(source, graph.call_function(torch.narrow, (source, *needs[source], 1)))
    if node.target in RESHAPING:
        sizes = [1 if dim == position.dim else size for dim, size in enumerate(_spread(node.args[1:]))]
        node.op, node.target, node.args = "call_function", torch.reshape, (node.args[0], sizes)
    elif node.target is F.dropout and _draws(node):
        settings = _argument(node, 1, "p", 0.5), _argument(node, 2, "training", True)
        node.args = node.args[0], *position, _length(node, position.dim), *settings
        node.target, node.kwargs = _dropped, {}


def _selected(tensor: Tensor, dim: int) -> Tensor:
    return tensor.select(dim, 0).contiguous()


def _dropped(tensor: Tensor, dim: int, index: int, length: int, rate: float, training: bool) -> Tensor:
    """The whole mask is drawn, so that the random stream moves as it would have."""
    ones = tensor.new_ones(*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
    return tensor * F.dropout(ones, rate, training).narrow(dim, index, 1)
