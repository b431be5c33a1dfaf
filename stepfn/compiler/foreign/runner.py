"""Running a graph as its pieces, each by a generated kernel or by torch's own."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...parts.backend import Compiled, GraphCompiler, Pending
from ..flat import for_any_shape, start_kernel
from .pieces import Owner, Piece, cut
from .quick import picker

# The forms with the most work get a kernel. The others run on torch's own.
MOST_KERNELS = 12

Picker = Callable[[Sequence[Any]], Sequence[Any]]


class Form(NamedTuple):
    """What equal pieces share. The examples are the largest one's, since its length decides if threads are used."""

    module: fx.GraphModule
    examples: list[tuple[Any, ...]]  # the shape, strides and dtype of each input
    vectors: list[int]
    length: int


class Run(NamedTuple):
    """Of one piece. Places are among the pieces' lengths, the graph's arguments and the pieces' outputs so far."""

    form: Hashable
    pick: Picker  # its inputs, and then its length
    spent: list[int]  # the temporaries that it is the last to use
    shaped: list[int]  # the outputs that a kernel gives as vectors
    layout: tuple[Any, ...]  # that they are to have


class Schedule(NamedTuple):
    """It can be pickled."""

    forms: dict[Hashable, Form]
    busiest: list[Hashable]
    runs: list[Run]
    lengths: list[int]
    pick_results: Picker


def schedule(graph: fx.Graph, owners: Sequence[Owner]) -> Schedule:
    pieces = cut(graph, owners)
    work: collections.Counter[Hashable] = collections.Counter()
    for piece in pieces:
        work[piece.form] += 0 if piece.is_shared else _size(piece) + 2**14
    forms = {piece.form: _form(piece) for piece in sorted(pieces, key=_size)}
    results: Any = graph.output_node().args[0]
    made = [node for piece in pieces for node in piece.outputs]
    place_of = {node: place for place, node in enumerate([*graph.find_nodes(op="placeholder"), *made], len(pieces))}
    temporaries = set(made) - set(results)
    last_use = {node: number for number, piece in enumerate(pieces) for node in piece.inputs if node in temporaries}
    runs = [
        Run(
            piece.form,
            picker([*map(place_of.__getitem__, piece.inputs), number]),
            [place_of[node] for node in piece.inputs if last_use.get(node) == number],
            *_shaped(piece),
        )
        for number, piece in enumerate(pieces)
    ]
    busiest = [form for form, size in work.most_common(MOST_KERNELS) if size]
    return Schedule(forms, busiest, runs, list(map(_length, pieces)), picker([place_of[node] for node in results]))


def _size(piece: Piece) -> int:
    values = (source.meta["val"] for source in piece.inputs)
    return max((value.numel() for value in values if isinstance(value, Tensor)), default=0)


def _length(piece: Piece) -> int:
    return 0 if piece.like is None else piece.like.numel()


def _form(piece: Piece) -> Form:
    values = (source.meta["val"] for source in piece.inputs)
    examples = [(value.shape, value.stride(), value.dtype) for value in values]
    return Form(piece.module, examples, piece.vectors, _length(piece))


def _shaped(piece: Piece) -> tuple[list[int], tuple[Any, ...]]:
    like = piece.like
    if like is None:
        return [], ()
    places = [place for place, node in enumerate(piece.outputs) if node.meta["val"].shape == like.shape]
    return places, (like.shape, like.stride())


class Kernels:
    def __init__(self) -> None:
        self._started: dict[Any, Pending] = {}

    def runner(self, compiler: GraphCompiler, plan: Schedule) -> Compiled:
        for form in plan.busiest:
            if (compiler, form) not in self._started:
                self._started[compiler, form] = _start(compiler, plan.forms[form])
        return in_order(plan, {form: self._started.get((compiler, form)) for form in plan.forms})


def _start(compiler: GraphCompiler, form: Form) -> Pending:
    module, examples, vectors, length = form  # a kernel is saved only if all that its body holds has a name
    tensors = [torch.empty_strided(*layout, dtype=dtype, device=compiler.device) for *layout, dtype in examples]
    pending = start_kernel(compiler, lambda inputs: module(*inputs[:-1]), tensors, vectors, length)
    return for_any_shape(pending, tensors, vectors)


def _call(run: Run, module: fx.GraphModule, pending: Pending | None) -> Compiled:
    if pending is None:
        return lambda values: module.forward(*values[:-1])
    kernel = pending()

    def call(values: list[Any]) -> Sequence[Any]:
        outputs = list(kernel(values))
        for place in run.shaped:
            outputs[place] = outputs[place].as_strided(*run.layout)
        return outputs

    return call if run.shaped else kernel


def in_order(plan: Schedule, kernels: dict[Hashable, Pending | None]) -> Compiled:
    steps = [(_call(run, plan.forms[run.form].module, kernels.get(run.form)), run.pick, run.spent) for run in plan.runs]

    def run_all(given: list[Any]) -> Sequence[Any]:
        values: list[Any] = plan.lengths + given
        for call, pick, spent in steps:
            values += call([*pick(values)])
            for place in spent:
                values[place] = None
        return plan.pick_results(values)

    return run_all
