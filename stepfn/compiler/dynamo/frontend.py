"""Capturing a function with Dynamo, in caches that belong to one step."""

import contextlib
import dataclasses
import itertools
import logging
import random
import re
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config as dynamo_config
from torch._dynamo import output_graph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import AutogradFunctionVariable

from ...core.errors import first_line
from ...core.interrupts import holding
from ..patches import patched, sparing_streams
from ..trace.stand_ins import typical
from .checkpoints import CHECKPOINTS, recomputed_checkpoints, refuse_repeats
from .derivatives import recorded_derivatives
from .narrowing import narrow_to_what_is_read
from .recurrent import RNN_LIMITS, as_single_nodes
from .validation import deferred_checks, gather_checks

# Dynamo's defaults trade safety for speed. These settings hold only while it captures.
SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook added later would be ignored
    "skip_tensor_guards_with_matching_dict_tags": False,  # or so would a layer frozen later
    "trace_numpy": False,  # or numpy's random numbers would come from torch's stream
    "allow_unspec_int_on_nn_module": True,  # a counter becomes an input
    "specialize_float": False,  # and so does a float that changes
    "automatic_dynamic_shapes": True,
    "capture_scalar_outputs": True,
    "allow_rnn": True,
    "rewrite_assert_with_torch_assert": False,  # or a failed `assert` would raise something else
    "suppress_errors": False,
    "record_runtime_overhead": False,  # two profiler calls on every step
    "recompile_limit": 256,  # the step keeps a lower limit of its own
}

# Breaks inside torch's own modules, by a part of Dynamo's message.
KNOWN_BREAKS = {
    RNN_LIMITS: RNN_LIMITS,
    CHECKPOINTS: CHECKPOINTS,
    "_detect_is_causal_mask": "nn.Transformer inspects its mask unless it is given is_causal or tgt_is_causal",
    "FloatTrueDiv(1.0, ToFloat(u": "BatchNorm with momentum=None reads its counter on the host",
}

LEAST_ROUNDING = 1e-4

FAKE_TENSOR_LOG = logging.getLogger("torch._subclasses.fake_tensor")

_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class CapturedGraph:
    """One capture. `module` returns the values passed to `mark`, then whatever Dynamo needs to finish the call."""

    module: fx.GraphModule
    marked: int
    outputs: int
    others: list[int]  # the outputs that repeat no marked value
    examples: list[Any]  # Dynamo's stand-in for each input; it shows which sizes may vary
    cause: str | None  # why an earlier capture would not do
    source: frozenset[str]  # the user's lines that made its nodes
    pure: bool  # whether running the graph is all that the Python code does
    validates: bool  # whether there is one more output, which says that its distributions' arguments were valid
    elements: int  # in all of its tensors, as a measure of its work
    rounding: float  # the share of a result that rounding may change without any cancellation
    reduces: bool  # whether it returns a scalar or a vector, as a loss would be
    floats: list[int]  # the inputs that are Python floats, if they are all that keeps the host at work


# Runs a graph on its inputs and returns its outputs.
Execute = Callable[[CapturedGraph, Sequence[Any]], Sequence[Any]]
# Gives a reason to refuse a graph, if there is one.
Objection = Callable[[CapturedGraph], str | None]


class CaptureError(Exception):
    """Dynamo could not capture the function. None of it has run."""


class PythonDraws:
    """Dynamo makes the loss's draws from `random` before it calls the graph."""

    def __init__(self, streams: Sequence[Any] = ()) -> None:
        self._before = [(stream, stream.getstate()) for stream in streams]

    def position(self) -> str:
        return f"at {hash(tuple(stream.getstate()[1] for stream, _ in self._before)) % 2**32:x}"

    def rewind(self) -> None:
        for stream, state in self._before:
            stream.setstate(state)


NO_DRAWS = PythonDraws()


@dataclasses.dataclass
class _Call:
    """How the graph learns what the current call wants. Dynamo keeps this for good, so it is emptied after each."""

    execute: Execute | None = None
    objection: Objection | None = None
    refusal: str | None = None
    cause: str | None = None
    started: bool = False
    draws: PythonDraws = NO_DRAWS
    capturing: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class Frontend:
    """Captures `entry`, which calls `mark` once and returns a tuple, or returns `None` if it is not being captured.

    It has two caches: one for the usual shapes, whose graphs stay specialised, and one for all others.
    """

    def __init__(self, entry: Callable[..., Any]) -> None:
        self._call = _Call()
        self._backend = _make_backend(self._call)
        # Dynamo caches by code object, and remembers by name what has varied. So the second starts out dynamic.
        name = f"stepfn_{next(_serial_numbers)}"
        self._entries = [_copy_function(entry, name) for _ in range(2)]

    @property
    def last_cause(self) -> str | None:
        return self._call.cause

    def draws(self) -> PythonDraws:
        """Those of the call whose graph is running."""
        return self._call.draws

    def run_cached(self, arguments: tuple[Any, ...], execute: Execute) -> Any:
        """Run a graph whose guards hold. `None` if there is none, and then nothing has run."""
        self._call.execute, self._call.draws = execute, NO_DRAWS
        usual, other = self._entries
        # What `torch._dynamo.run` does, without its ten microseconds of bookkeeping.
        previous = set_eval_frame(False)
        try:
            return usual(*arguments) or other(*arguments)
        finally:
            set_eval_frame(previous)
            self._call.execute = None

    def capture_and_run(
        self,
        arguments: tuple[Any, ...],
        execute: Execute,
        usual: bool = True,
        cause: str | None = None,
        objection: Objection | None = None,
    ) -> Any:
        call = self._call
        call.execute, call.objection, call.refusal, call.cause, call.started = execute, objection, None, cause, False
        call.draws = NO_DRAWS

        def note_cause(failure: Any) -> None:
            call.cause = call.cause or _readable_guard(failure.reason)

        try:
            with call.capturing as stack:  # until the graph starts to run
                stack.enter_context(holding(False))
                stack.enter_context(sparing_streams())
                stack.enter_context(patched(output_graph, "_get_gen_rand_values_fn", partial(_noting_draws, call)))
                stack.enter_context(as_single_nodes())
                stack.enter_context(deferred_checks())
                stack.enter_context(recorded_derivatives())
                stack.enter_context(recomputed_checkpoints())
                stack.enter_context(patched(AutogradFunctionVariable, "call_apply", _unless_transformed))
                stack.enter_context(dynamo_config.patch({**SETTINGS, **_harmless_calls()}))
                # torch logs a traceback when a shape is wrong. The eager run that follows raises the real one.
                stack.enter_context(patched(FAKE_TENSOR_LOG, "filter", lambda record: not record.exc_info))
                optimize = torch._dynamo.optimize(self._backend, nopython=True, guard_fail_fn=note_cause)
                result = optimize(self._entries[0 if usual else 1])(*arguments)
        except Exception as error:
            if call.started:
                raise
            raise CaptureError(call.refusal or _readable_break(error)) from error
        finally:
            call.execute = call.objection = None
        if result is None:
            raise CaptureError("torch.compile is switched off in this process")
        return result


def mark(first: Tensor, *others: Any) -> Tensor:
    """Shows which values in the graph are wanted. Returns the first."""
    return first.view_as(first)


torch.compiler.allow_in_graph(mark)


def _unless_transformed(*args: Any, apply: Any = AutogradFunctionVariable.call_apply, **kwargs: Any) -> Any:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("under torch.func, Dynamo leaves out an autograd.Function's own backward")
    return apply(*args, **kwargs)


def _noting_draws(call: _Call, calls: Any, make: Any = output_graph._get_gen_rand_values_fn) -> Any:
    draw = make(calls)

    def noted(*streams: Any) -> Any:
        call.draws = PythonDraws((random, *streams))
        return draw(*streams)

    return noted


def _harmless_calls() -> dict[str, Any]:
    """Hugging Face models log through methods that do nothing after their first call, yet break the graph."""
    name = "ignore_logging_functions" if hasattr(dynamo_config, "ignore_logging_functions") else "ignore_logger_methods"
    once = {method for key, method in vars(logging.Logger).items() if key.endswith("_once")}
    return {name: {*getattr(dynamo_config, name), *once}}


def _copy_function(function: Any, name: str) -> Any:
    # Dynamo stores what it compiles in the function's globals, so these are copied too, and go when the step does.
    return types.FunctionType(function.__code__.replace(co_name=name), dict(function.__globals__), name)


def _make_backend(call: _Call) -> Callable[..., Any]:
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        copy, marked, outputs, validates = _with_marked_first(module)
        returned: Any = copy.graph.output_node().args[0]
        others = [index for index in range(marked, outputs) if returned[index] not in returned[:marked]]
        source = frozenset(node.meta.get("stack_trace") or "" for node in module.graph.nodes)
        marked_and_returned = module.graph.find_nodes(op="call_function", target=mark)[0], module.graph.output_node()
        traits = (
            _is_pure(),
            validates,
            _elements(module),
            _rounding(module),
            _reduces(marked_and_returned[0]),
            _floats(module, marked_and_returned),
        )
        graph = CapturedGraph(copy, marked, outputs, others, examples, call.cause, source, *traits)
        if not graph.pure:
            refuse_repeats(module)
        call.refusal = call.objection(graph) if call.objection else None
        if call.refusal is not None:
            raise CaptureError(call.refusal)

        def run(*inputs: Any) -> Sequence[Any]:
            assert call.execute is not None
            if not call.started:
                call.started = True
                call.capturing.close()
            return call.execute(graph, inputs)[marked:outputs]

        return run

    return backend


def _is_pure() -> bool:
    """Whether the code being captured leaves existing Python objects and Python's random stream alone."""
    output = InstructionTranslator.current_tx().output
    effects = output.side_effects

    def is_put_back(variable: Any) -> bool:  # as Hugging Face models do with a context variable
        stores = effects.store_attr_mutations.get(variable, {})
        holder = getattr(variable, "value", None)
        return bool(stores) and all(
            value.is_python_constant() and value.as_python_constant() is getattr(holder, name, ...)
            for name, value in stores.items()
        )

    changed = [item for item in effects._get_modified_vars() if type(item.mutation_type).__name__.endswith("Existing")]
    return not output.random_calls and all(map(is_put_back, changed))


def _elements(module: fx.GraphModule) -> int:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return sum(typical(value.numel()) for value in values if isinstance(value, Tensor))


def _rounding(module: fx.GraphModule) -> float:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and value.is_floating_point()}
    return max([LEAST_ROUNDING, *(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)])


def _reduces(marker: fx.Node) -> bool:
    values = (node.meta.get("example_value") for node in marker.all_input_nodes)
    return any(isinstance(value, Tensor) and value.is_floating_point() and value.ndim < 2 for value in values)


def _floats(module: fx.GraphModule, ends: Sequence[fx.Node]) -> list[int]:
    """Dynamo passes each as a tensor on the host, which the graph only reads with `item`."""
    values = {node: node.meta.get("example_value") for node in module.graph.nodes}
    on_host = [node for node, value in values.items() if isinstance(value, Tensor) and value.is_cpu]
    only_read = all(node.op == "placeholder" and all(user.target == "item" for user in node.users) for node in on_host)
    returned = any(
        isinstance(values[node], torch.SymFloat | torch.SymBool) for end in ends for node in end.all_input_nodes
    )
    inputs = list(module.graph.find_nodes(op="placeholder"))
    return [inputs.index(node) for node in on_host] if only_read and not returned else []


def _with_marked_first(module: fx.GraphModule) -> tuple[fx.GraphModule, int, int, bool]:
    """A copy of `module`, how many marked values it returns, how many with Dynamo's, and whether it validates."""
    graph = fx.Graph()
    outputs: Any = graph.graph_copy(module.graph, {})
    (marker,) = graph.find_nodes(op="call_function", target=mark)
    marked = marker.args
    checks = gather_checks(graph)
    graph.output((*marked, *outputs, *checks))
    marker.replace_all_uses_with(marked[0])
    graph.erase_node(marker)
    narrow_to_what_is_read(graph)
    for node in graph.nodes:
        _fix_if_specialised(node)
        node.meta = {}  # it refers to the model
    return fx.GraphModule(module, graph), len(marked), len(marked) + len(outputs), bool(checks)


def _fix_if_specialised(node: fx.Node) -> None:
    """Put in the value of a float that Dynamo has guarded after all, such as a dropout rate."""
    value = node.meta.get("example_value")
    if isinstance(value, torch.SymFloat) and value.node.expr.is_number:
        value = float(value.node.expr)
    if isinstance(value, float) and node.op != "placeholder":
        node.op, node.target, node.args, node.kwargs = "call_function", float, (value,), {}


def _readable_guard(reason: str) -> str:
    line = re.sub(r"^\W*\d+/\d+: ", "", reason.strip().splitlines()[0]).split("  #")[0].strip()
    line = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", line)
    return f"this no longer held: {line.replace('forward.model', 'model').replace('forward.loss_fn', 'loss_fn')}"


def _readable_break(error: Exception) -> str:
    text = str(error)
    explanation = re.search(r"Explanation: (.+)", text)
    reason = first_line(error) + (f" ({explanation[1].strip()[:200]})" if explanation else "")
    reason = next((hint for mark, hint in KNOWN_BREAKS.items() if mark in text), reason)
    places = re.findall(r'File "(.+?)", line (\d+)', text.partition("from user code:")[2])
    ours = [place for place in places if not re.search(r"[\\/](torch|stepfn)[\\/]", place[0])]
    return f"{reason} at {ours[-1][0]}:{ours[-1][1]}" if ours else reason
