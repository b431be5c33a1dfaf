"""Running a graph as its pieces, each by a generated kernel or by torch's own."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...parts.backend import Compiled, GraphCompiler, Pending
from ..flat import for_any_shape, start_kernel
from .pieces import Owner, Piece, cut
from .quick import picker

# The forms with the most work get a kernel. The others run on torch's own.
MOST_KERNELS = 12


class Kernels:
    def __init__(self) -> None:
        self._started: dict[Any, Pending] = {}

    def runner(self, compiler: GraphCompiler, graph: fx.Graph, owners: Sequence[Owner]) -> Compiled:
        pieces = cut(graph, owners)
        work: collections.Counter[Hashable] = collections.Counter()
        for piece in pieces:
            work[piece.form] += 0 if piece.is_shared else _size(piece) + 2**14
        chosen = {(compiler, form) for form, size in work.most_common(MOST_KERNELS) if size}
        for piece in sorted(pieces, key=_size, reverse=True):  # the first length decides whether threads are used
            if (compiler, piece.form) in chosen - self._started.keys():
                self._started[compiler, piece.form] = _start(compiler, piece)
        return _in_order(graph, pieces, [_call(piece, self._started.get((compiler, piece.form))) for piece in pieces])


def _size(piece: Piece) -> int:
    values = (source.meta["val"] for source in piece.inputs)
    return max((value.numel() for value in values if isinstance(value, Tensor)), default=0)


def _length(piece: Piece) -> int:
    return 0 if piece.like is None else piece.like.numel()


def _start(compiler: GraphCompiler, piece: Piece) -> Pending:
    examples, vectors = [source.meta["val"] for source in piece.inputs], piece.vectors
    tensors = [
        torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=item.device) for item in examples
    ]
    module = piece.module  # a kernel is saved only if all that its body holds has a name in `keys.py`
    pending = start_kernel(compiler, lambda inputs: module(*inputs[:-1]), tensors, vectors, _length(piece))
    return for_any_shape(pending, tensors, vectors)


def _call(piece: Piece, pending: Pending | None) -> Compiled:
    """It takes the piece's inputs and then its length."""
    if pending is None:
        return lambda values: piece.module.forward(*values[:-1])
    kernel, like = pending(), piece.like
    shaped = [at for at, node in enumerate(piece.outputs) if like is not None and node.meta["val"].shape == like.shape]
    if like is None or not shaped:
        return kernel
    layout = like.shape, like.stride()

    def call(values: list[Any]) -> Sequence[Any]:
        outputs = list(kernel(values))
        for place in shaped:
            outputs[place] = outputs[place].as_strided(*layout)
        return outputs

    return call


def _in_order(graph: fx.Graph, pieces: list[Piece], calls: list[Compiled]) -> Compiled:
    """Each temporary is dropped after its last use."""
    arguments, lengths = list(graph.find_nodes(op="placeholder")), list(map(_length, pieces))
    results: Any = graph.output_node().args[0]
    made = [node for piece in pieces for node in piece.outputs]
    place_of = {node: place for place, node in enumerate([*arguments, *made], len(lengths))}
    temporaries = set(made) - set(results)
    last_use = {node: number for number, piece in enumerate(pieces) for node in piece.inputs if node in temporaries}
    steps = [
        (
            call,
            picker([*map(place_of.__getitem__, piece.inputs), number]),
            [place_of[node] for node in piece.inputs if last_use.get(node) == number],
        )
        for number, (call, piece) in enumerate(zip(calls, pieces))
    ]
    pick_results = picker([place_of[node] for node in results])

    def run(given: list[Any]) -> Sequence[Any]:
        values: list[Any] = lengths + given
        for call, pick, spent in steps:
            values += call([*pick(values)])
            for place in spent:
                values[place] = None
        return pick_results(values)

    return run
