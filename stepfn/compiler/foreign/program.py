"""An update that runs as pieces, and the optimizers' contents as it takes them."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._C import _increment_version
from torch.optim import Optimizer

from ...body.close import Outcome, apply_update
from ...body.health import Health
from ...body.norms import Policy, Verdict
from ...core.errors import first_line
from ...core.gradients import Gradients
from ...parts.backend import Compiled, GraphCompiler, Pending
from ...parts.optimizers import Owned
from ...parts.plan import UPDATE
from ...parts.report import Report
from ..bodies import FlatMean
from ..flat import start_kernel
from ..patches import sparing_streams
from ..programs import Program, Unsettled
from .contents import Contents, Reading, map_numbers
from .numbers import is_number
from .pieces import FREE, SHARED, Owner, Piece, cut
from .tracing import RESULT, MoreVary, Traced, trace_steps

# The forms with the most work get a kernel. The others run on torch's own.
MOST_KERNELS = 12
MOST_TRACES = 16


class State(NamedTuple):
    contents: Contents
    reading: Reading
    health: Health
    window: FlatMean
    tainted: Tensor | None


class ForeignUpdates:
    def __init__(self, optimizers: Sequence[Optimizer], policy: Policy, report: Report) -> None:
        self._optimizers, self._policy, self._report = optimizers, policy, report
        self._varying = {"lr"}
        self._contents: Contents | None = None
        self._kernels: dict[Any, Pending] = {}
        self._traces = 0

    def read(self, owned: Owned) -> tuple[Contents, Reading]:
        contents = self._contents
        reading = contents.read() if contents is not None and contents.params is owned.params else None
        if contents is None or reading is None:
            self._varying |= contents.changed_names() if contents else set()
            contents = self._contents = Contents(self._optimizers, owned.params, self._varying)
            reading = contents.read()
        assert reading is not None
        return contents, reading

    def compile(self, compiler: GraphCompiler, state: State) -> Program:
        """Raises `MoreVary` if the optimizers must be read again first."""
        if self._traces >= MOST_TRACES:
            raise Unsettled
        self._traces += 1
        with sparing_streams(), torch.inference_mode(False), self._report.busy():
            try:
                traced = trace_steps(state.contents, state.reading, state.window.grads, state.window.loss)
            except MoreVary as more:
                self._varying |= more.args[0]
                self._contents = None
                raise
            except NotImplementedError:
                raise
            except Exception as error:
                raise NotImplementedError(f"its `step` cannot be traced ({first_line(error)})") from error

            def fits(numbers: Sequence[Any]) -> bool:
                return traced.registers(numbers) is not None

            if traced.graph is None:
                return Program(sizes_fit=fits)
            with self._report.compiling(UPDATE, "the optimizer took another branch" if self._kernels else None):
                graph = self._runner(compiler, traced.graph.module, _owners(state))
        return Program(lambda _, call: _update(self._policy, traced, graph, call().state), fits)

    def _runner(self, compiler: GraphCompiler, module: fx.GraphModule, owners: list[Owner]) -> Compiled:
        pieces = cut(module.graph, owners)
        work: collections.Counter[Hashable] = collections.Counter()
        for piece in pieces:
            work[piece.form] += 0 if piece.is_shared else _size(piece) + 2**14
        chosen = {(compiler, form) for form, size in work.most_common(MOST_KERNELS) if size}
        for piece in sorted(pieces, key=_size, reverse=True):  # the first length decides whether threads are used
            if (compiler, piece.form) in chosen - self._kernels.keys():
                self._kernels[compiler, piece.form] = _start(compiler, piece)
        calls = [_call(piece, self._kernels.get((compiler, piece.form))) for piece in pieces]
        return _in_order(module.graph, pieces, calls)


def _owners(state: State) -> list[Owner]:
    contents, grads = state.contents, state.window.grads
    held = [contents.slots[place].owner for place in contents.tensors]
    with_gradients = [place for place, grad in enumerate(grads) if grad is not None]
    return [*range(len(grads)), *with_gradients, *(SHARED if at is None else at for at in held), FREE, FREE, FREE]


def _size(piece: Piece) -> int:
    values = (source.meta["val"] for source in piece.inputs)
    return max((value.numel() for value in values if isinstance(value, Tensor)), default=0)


def _start(compiler: GraphCompiler, piece: Piece) -> Pending:
    examples = [source.meta["val"] for source in piece.inputs]
    tensors = [
        torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=item.device) for item in examples
    ]
    return start_kernel(compiler, lambda inputs: piece.module(*inputs[:-1]), tensors, piece.vectors, _size_of(piece))


def _size_of(piece: Piece) -> int:
    return 0 if piece.like is None else piece.like.numel()


def _call(piece: Piece, pending: Pending | None) -> Compiled:
    if pending is None:
        return lambda values: piece.module.forward(*values)
    kernel, length, vectors, like = pending(), _size_of(piece), piece.vectors, piece.like
    shaped = [at for at, node in enumerate(piece.outputs) if like is not None and node.meta["val"].shape == like.shape]
    layout = () if like is None else (like.shape, like.stride())
    reshapes = like is not None and like.ndim > 1

    def call(values: list[Any]) -> Sequence[Any]:
        for place in vectors if reshapes else ():
            values[place] = values[place].as_strided((length,), (1,))
        outputs = list(kernel([*values, length]))
        for place in shaped:
            outputs[place] = outputs[place].as_strided(*layout)
        return outputs

    return call


def _in_order(graph: fx.Graph, pieces: list[Piece], calls: list[Compiled]) -> Compiled:
    """Each temporary is dropped after its last use."""
    arguments = list(graph.find_nodes(op="placeholder"))
    results: Any = graph.output_node().args[0]
    made = [node for piece in pieces for node in piece.outputs]
    place_of = {node: place for place, node in enumerate([*arguments, *made])}
    last_use = {
        source: number for number, piece in enumerate(pieces) for source in piece.inputs if source not in results
    }
    spent = [
        [place_of[node] for node in piece.inputs if last_use.get(node) == number] for number, piece in enumerate(pieces)
    ]
    steps = [(call, [place_of[node] for node in piece.inputs], done) for call, piece, done in zip(calls, pieces, spent)]
    picks = [place_of[node] for node in results]

    def run(values: list[Any]) -> Sequence[Any]:
        for call, places, done in steps:
            values += call([values[place] for place in places])
            for place in done:
                values[place] = None
        return [values[place] for place in picks]

    return run


def _update(policy: Policy, traced: Traced, graph: Compiled, state: Any) -> Outcome:
    contents, reading, health, window, tainted = State(*state)

    @torch.no_grad()
    def optimize(grads: Gradients, verdict: Verdict) -> None:
        if verdict.skipped:
            return
        registers: Any = traced.registers(reading.numbers)
        numbers = [registers[place] for place in traced.vector]
        vector = torch.tensor(numbers + [0.0] * (traced.room - len(numbers)), dtype=torch.float64, device="cpu")
        factor = vector.new_ones(()) if verdict.factor is None else verdict.factor.double()
        given = [*contents.params, *(grad for grad in window.grads if grad is not None), *reading.tensors]
        given += [vector, factor, window.loss]
        assert traced.graph is not None
        results = iter(traced.graph.assemble(list(graph(list(given))), given))
        _increment_version([given[place] for place in traced.graph.effects.changed])
        for place, value in traced.writes.items():
            holder, key, *_ = contents.slots[place]
            holder[key] = next(results) if value is RESULT else map_numbers(functools.partial(_now, registers), value)

    return apply_update(health, policy, optimize, window.mean(list(contents.params)), tainted)


def _now(registers: list[Any], number: Any) -> Any:
    return registers[number.place] if is_number(number) else number
