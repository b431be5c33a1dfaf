"""A module that returns its logits and a loss made from them, as Hugging Face's do, is compiled up to the logits.

The rest runs on torch's own operations, so autograd sees that one output is made from the other.
"""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import fx

from ..dynamo.frontend import CapturedGraph
from ..trace.cutting import subgraph

LONGEST_TAIL = 16  # operations
# These enter or leave a mode, or draw numbers, which the check would take for the head's.
NOT_IN_A_TAIL = re.compile(
    "autocast|grad_enabled|inference_mode|nesting|rand|dropout|normal|bernoulli|multinomial|gumbel"
)


class Tied(NotImplementedError):
    def __init__(self, sources: Collection[int], changed: Sequence[int]) -> None:
        super().__init__("an output is made from another, whose hooks would miss that part of its gradient")
        self.sources = sources  # the outputs that others are made from
        self.changed = changed  # the inputs that the whole graph edits


class Cut(NamedTuple):
    head: CapturedGraph
    tail: fx.GraphModule  # takes the whole graph's inputs and then the head's outputs
    places: list[int]  # of the head's outputs among the whole graph's
    changed: Sequence[int]


def cut_at(graph: CapturedGraph, tied: Tied) -> Cut | None:
    *nodes, end = graph.module.graph.nodes
    inputs, results = list(graph.module.graph.find_nodes(op="placeholder")), list[Any](end.args[0])
    nodes = [node for node in nodes if node.op != "placeholder"]
    first = min(nodes.index(results[at]) for at in tied.sources) + 1
    early, late = nodes[:first], nodes[first:]
    crossing = [node for node in early if not node.users.keys().isdisjoint([*late, end])]
    suits = len(late) <= LONGEST_TAIL and not any(NOT_IN_A_TAIL.search(str(node.target)) for node in late)
    if not suits or not all(node in results[: graph.marked] for node in crossing):
        return None
    module, count = subgraph(graph.module, inputs, early, crossing), len(crossing)
    head = dataclasses.replace(graph, module=module, marked=count, outputs=count, others=[])
    tail = subgraph(graph.module, [*inputs, *crossing], late, results)
    return Cut(head, tail, list(map(results.index, crossing)), tied.changed)
