"""What the nodes of a graph read and write, and the part of a graph that some of its results need."""

from collections.abc import Collection, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, fx

from ...core.internals import argument_names
from ..trace.draws import draws
from ..trace.tracing import memory_of


def written(node: fx.Node) -> list[fx.Node]:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return []
    given: dict[str, Any] = {**dict(zip(argument_names(op), node.args)), **node.kwargs}
    targets: list[fx.Node] = []
    fx.map_arg([given.get(item.name) for item in op._schema.arguments if item.is_write], targets.append)
    return targets


def memories(*nodes: fx.Node) -> set[int]:
    values = (value for node in nodes for value in optree.tree_leaves(node.meta.get("val", ())))
    return {memory_of(value) for value in values if isinstance(value, Tensor)}


def changed_by(nodes: Any) -> set[int]:
    return memories(*(target for node in nodes for target in written(node)))


def is_draw(node: fx.Node) -> bool:
    return draws(node.target, node.args, node.kwargs)


def needed(graph: fx.Graph, results: Sequence[fx.Node], lasting: Collection[int] = ()) -> list[fx.Node]:
    """In order, all that `results` and the final contents of the `lasting` memory depend on."""
    wanted, read, found = set(results), {*lasting, *memories(*results)}, []
    for node in reversed(graph.nodes):
        if node in wanted or not read.isdisjoint(memories(*written(node))):
            wanted.update(node.all_input_nodes)
            read |= memories(*node.all_input_nodes)
            found.append(node)
    return found[::-1]


def drop_what_is_unused(graph: fx.Graph) -> None:
    arguments = list(graph.find_nodes(op="placeholder"))
    kept = set(needed(graph, [*arguments, graph.output_node(), *filter(is_draw, graph.nodes)], memories(*arguments)))
    for node in reversed(graph.nodes):
        if node not in kept:
            graph.erase_node(node)


def settle_names(graph: fx.Graph) -> None:
    """An operation that works in place returns its argument, which would otherwise reach a piece under two names."""
    for node in graph.nodes:
        targets = written(node)
        if targets and torch.Tag.inplace_view in node.target.tags:
            node.target = _as_a_view(node.target, targets[0])
        elif len(targets) == 1 and isinstance(node.meta.get("val"), Tensor):
            node.replace_all_uses_with(targets[0])


def _as_a_view(op: Any, target: fx.Node) -> Any:
    """A temporary that is reshaped in place may as well be viewed, since all later uses take the result."""
    packet: Any = getattr(torch.ops.aten, op.overloadpacket.__name__[:-1], None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    view = next((form for form in forms if form.is_view and argument_names(form) == argument_names(op)), None)
    if target.op == "placeholder" or view is None:
        raise NotImplementedError(f"the optimizer reshapes a tensor in place, with {op}")
    return view
