"""Cutting an update's graph into pieces that each concern one parameter, so that equal pieces share a kernel.

What joins parameters, such as a global norm, is a piece of its own, and divides theirs into stages.
"""

import collections
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..flat import is_flat
from ..trace.cutting import is_view, subgraph, with_repeated
from .memory import changed_by, is_draw, memories, written

# Owners other than a parameter's position. What is `FREE` depends only on the numbers, and is repeated in each piece.
FREE, SHARED = "free", "shared"
Owner = int | str
# Beside those tagged as pointwise, these do not mind a tensor's shape.
SHAPELESS = {
    *("detach", "alias", "clone", "copy", "_to_copy", "fill", "zero", "masked_fill", "lerp", "where", "clamp"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "addcmul", "addcdiv", "sign", "sgn"),
}
# And so do these, where they reduce all of it to a scalar.
REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "linalg_vector_norm", "norm", "var", "std", "any", "all"}


class Piece(NamedTuple):
    module: fx.GraphModule
    inputs: list[fx.Node]  # of the whole graph
    outputs: list[fx.Node]
    is_shared: bool
    like: Tensor | None  # if it can run on vectors: the parameter as which those are laid out
    vectors: list[int]  # the inputs that are such vectors
    form: Hashable  # equal for pieces that one kernel can run


def cut(graph: fx.Graph, owners: Sequence[Owner]) -> list[Piece]:
    """In the order in which to run them. `owners` are those of the graph's arguments, the parameters first."""
    arguments = list(graph.find_nodes(op="placeholder"))
    owner_of = _owners(graph, dict(zip(arguments, owners)))
    _merge_shared(graph, owner_of)
    repeated = _repeated(graph, owner_of)
    members: dict[tuple[int, Owner], list[fx.Node]] = collections.defaultdict(list)
    stage_of = _stages(graph, owner_of)
    for node in graph.nodes:
        if node.op == "call_function" and node not in repeated:
            members[stage_of[node], owner_of[node]].append(node)
    results = [node for node in graph.output_node().all_input_nodes if node in repeated]
    if results:
        members[1, SHARED] = results
    # A number is read where it is first used. The piece of that parameter should be like the others all the same.
    order = {node: (owner_of.get(node) != FREE, place) for place, node in enumerate(graph.nodes)}
    ordered = sorted(members.items(), key=lambda item: item[0][0])
    whole = [sorted(with_repeated(nodes, repeated), key=order.__getitem__) for _, nodes in ordered]
    wanted = {source for nodes in whole for source in _sources(nodes)} | set(graph.output_node().all_input_nodes)
    return [
        _piece(
            graph,
            nodes,
            [node for node in own if node in wanted],
            None if isinstance(owner, str) else arguments[owner],
            owner_of,
        )
        for ((_, owner), own), nodes in zip(ordered, whole)
    ]


def _owners(graph: fx.Graph, owner_of: dict[fx.Node, Owner]) -> dict[fx.Node, Owner]:
    """A tensor belongs to the parameter that it is made from, or else to the one that is written to it."""
    changed = changed_by(graph.nodes)
    for node in graph.nodes:
        if node.op in ("call_function", "get_attr"):
            targets = written(node)
            owner = owner_of[targets[0]] if targets else _joint_owner(node, owner_of)
            # Draws are left to torch's kernels, and so give eager's numbers.
            is_shared = is_draw(node) or (owner == FREE and not changed.isdisjoint(memories(node)))
            owner_of[node] = SHARED if is_shared else owner
    return owner_of


def _joint_owner(node: fx.Node, owner_of: dict[fx.Node, Owner]) -> Owner:
    found = {owner_of[source] for source in node.all_input_nodes} - {FREE}
    values = [item.meta.get("val") for item in (node, *node.all_input_nodes)]
    if any(isinstance(value, Tensor) and value.numel() > 1 for value in values) and len(found) > 1:
        found -= {SHARED}  # but a running sum of scalars stays shared
    return SHARED if len(found) > 1 else found.pop() if found else FREE


def _kept(graph: fx.Graph) -> set[int]:
    """The memory that is written to or returned, which must be made once and for itself."""
    return changed_by(graph.nodes) | memories(*graph.output_node().all_input_nodes)


def _merge_shared(graph: fx.Graph, owner_of: dict[fx.Node, Owner]) -> None:
    """A loop over the parameters works out the same scalars again for each."""
    kept, writes = _kept(graph), collections.Counter[int]()
    first: dict[Hashable, fx.Node] = {}
    same: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        writes.update(memories(*written(node)))
        is_pure = node.op == "call_function" and not is_draw(node) and kept.isdisjoint(memories(node))
        if is_pure and isinstance(owner_of[node], str):
            versions = [writes[memory] for memory in sorted(memories(*node.all_input_nodes))]
            operands = fx.map_arg((node.args, node.kwargs), lambda source: same.get(source, source))
            same[node] = first.setdefault((node.target, repr(operands), *versions), node)
            if same[node] is not node and owner_of[node] == SHARED:
                node.replace_all_uses_with(same[node])
                graph.erase_node(node)
                del owner_of[node]


def _repeated(graph: fx.Graph, owner_of: dict[fx.Node, Owner]) -> set[fx.Node]:
    """Views too, since the compiler takes a kernel's arguments to be separate."""
    kept = _kept(graph)

    def is_rescaled_argument(node: fx.Node) -> bool:
        """Such as a clipped gradient, which would take a pass and memory to keep."""
        sources = node.all_input_nodes
        is_scaling = node.target is torch.ops.aten.mul.Tensor and owner_of[sources[-1]] == FREE
        is_constant = is_scaling and kept.isdisjoint(memories(node, *sources))
        return is_constant and all(source.op == "placeholder" for source in sources)

    made = ((node, owner) for node, owner in owner_of.items() if node.op != "placeholder")
    return {
        node
        for node, owner in made
        if owner == FREE or (owner != SHARED and (is_view(node) or is_rescaled_argument(node)))
    }


def _stages(graph: fx.Graph, owner_of: dict[fx.Node, Owner]) -> dict[fx.Node, int]:
    """Each node runs as late as it can, up to stage 0, so that little is kept from one stage to the next."""
    before: dict[fx.Node, list[fx.Node]] = {}
    touching: dict[int, list[fx.Node]] = collections.defaultdict(list)  # the latest to write, and all that read since
    for node in graph.nodes:
        if node in owner_of:
            read = memories(*node.all_input_nodes)
            before[node] = [*node.all_input_nodes, *(touching[memory][0] for memory in read if touching[memory])]
            for memory in read:
                touching[memory].append(node)
            for memory in memories(*written(node)):
                before[node] += touching[memory][:-1]
                touching[memory] = [node]
            for memory in memories(node):
                touching[memory] = touching[memory] or [node]
    for earlier, later in itertools.pairwise(filter(is_draw, before)):
        before[later].append(earlier)
    stage_of = dict.fromkeys(before, 0)
    for node in reversed(before):
        for earlier in before[node]:
            stage_of[earlier] = min(stage_of[earlier], stage_of[node] - (owner_of[earlier] != owner_of[node]))
    # A tuple does not leave its piece.
    return {node: stage_of[node.all_input_nodes[0] if node.target is operator.getitem else node] for node in stage_of}


def _sources(nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))


def _piece(
    whole: fx.Graph, nodes: list[fx.Node], outputs: list[fx.Node], param: fx.Node | None, owner_of: dict[fx.Node, Owner]
) -> Piece:
    inputs = _sources(nodes)
    module = subgraph(whole.owning_module, inputs, nodes, outputs)
    own = [node for node in (*inputs, *nodes) if owner_of[node] != FREE]
    like = param.meta["val"] if param is not None and _runs_on_vectors(own, set(nodes), param.meta["val"]) else None
    values = [source.meta["val"] for source in inputs]
    flat = [like is not None and source in own and value.shape == like.shape for source, value in zip(inputs, values)]
    types = [
        (value.dtype, *(() if is_vector else (value.shape, value.stride()))) for value, is_vector in zip(values, flat)
    ]
    vectors = [place for place, is_vector in enumerate(flat) if is_vector]
    return Piece(module, inputs, outputs, param is None, like, vectors, (module.code, *types))


def _runs_on_vectors(nodes: list[fx.Node], computed: set[fx.Node], param: Tensor) -> bool:
    """The evidence that a piece is elementwise, but for reductions of a whole tensor."""
    values = [node.meta.get("val") for node in nodes]
    if param.numel() < 2 or param.is_complex() or not all(isinstance(value, Tensor) for value in values):
        return False
    fitting = all(value.shape in ((), (1,), param.shape) for value in values) and is_flat([param, *values])  # type: ignore[union-attr,list-item]
    own = [node for node in nodes if node in computed]
    operands = [source.meta["val"] for node in own for source in node.all_input_nodes if source not in nodes]
    return fitting and all(map(_is_shapeless, own)) and all(value.shape in ((), (1,)) for value in operands)


def _is_shapeless(node: Any) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    name = node.target.overloadpacket.__name__
    if name in REDUCTIONS and node.meta["val"].ndim == 0:
        return not any(isinstance(value, list | tuple) and value for value in (*node.args, *node.kwargs.values()))
    return torch.Tag.pointwise in node.target.tags or name.rstrip("_") in SHAPELESS
