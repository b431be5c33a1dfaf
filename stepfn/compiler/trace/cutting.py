"""Making graphs of the parts of a traced one."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch import fx


def subgraph(root: Any, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[Any]) -> fx.GraphModule:
    """Its names go by position, so that equal parts have equal code."""
    graph = fx.Graph()
    copies = {source: graph.placeholder(f"given{place}") for place, source in enumerate(inputs)}
    for place, node in enumerate(nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=f"made{place}")
    for node, copy in copies.items():
        copy.meta["val"] = node.meta.get("val")
    graph.output(fx.map_arg(list(outputs), copies.__getitem__))
    return fx.GraphModule(root, graph)


def is_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def with_repeated(nodes: Sequence[fx.Node], repeated: Collection[fx.Node]) -> set[fx.Node]:
    """`nodes`, and those of `repeated` that they are made from."""
    found, waiting = set(nodes), list(nodes)
    for node in waiting:
        more = [source for source in node.all_input_nodes if source in repeated and source not in found]
        found.update(more)
        waiting += more
    return found
