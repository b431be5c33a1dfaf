"""Capturing the loss with Dynamo, in caches that belong to one step."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import re
import types
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
import torch._dynamo
from torch import Tensor, fx, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config as dynamo_config

from ..batches import Batch
from ..losses import Forward
from ..report import first_line

# Dynamo's defaults trade safety for speed. These settings hold only while it captures.
SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook added later would be ignored
    "skip_tensor_guards_with_matching_dict_tags": False,  # or so would a layer frozen later
    "trace_numpy": False,  # or numpy's random numbers would come from torch's stream
    "allow_unspec_int_on_nn_module": True,  # a counter becomes an input
    "specialize_float": False,  # and so does a float that changes
    "automatic_dynamic_shapes": True,
    "capture_scalar_outputs": True,
    "suppress_errors": False,
    "record_runtime_overhead": False,  # two profiler calls on every step
    "recompile_limit": 256,  # the step keeps a lower limit of its own
}

_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class LossGraph:
    """One capture of the loss. `module` returns the loss, then whatever Dynamo needs to finish the call."""

    module: fx.GraphModule
    examples: list[Any]  # Dynamo's stand-in for each input; it shows which sizes may vary
    cause: str | None  # why an earlier capture would not do


# Runs a graph on its inputs and returns its outputs.
Execute = Callable[[LossGraph, Sequence[Any]], Sequence[Any]]


class Traced(NamedTuple):
    loss: Tensor
    aux: Any
    weights_in_aux: list[tuple[Tensor, Tensor]]  # each with a copy from before the update


class CaptureError(Exception):
    """Dynamo could not capture the loss. None of it has run."""


@dataclasses.dataclass
class _Call:
    """How the graph learns what the current call wants. Dynamo keeps this for good, so it is emptied after each."""

    execute: Execute | None = None
    cause: str | None = None
    started: bool = False


class Frontend:
    """Two caches: one for the usual shapes, whose graphs stay specialised, and one for all others."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._call = _Call()
        self._backend = _make_backend(self._call)
        # Dynamo caches by code object, and remembers by name what has varied. So the second starts out dynamic.
        name = f"stepfn_loss_{next(_serial_numbers)}"
        self._entries = [_copy_function(_entry, name) for _ in range(2)]

    @property
    def last_cause(self) -> str | None:
        return self._call.cause

    def run_cached(self, batch: Batch, execute: Execute) -> Traced | None:
        """Run a graph whose guards hold. `None` if there is none, and then nothing has run."""
        self._call.execute = execute
        usual, other = self._entries
        # What `torch._dynamo.run` does, without its ten microseconds of bookkeeping.
        previous = set_eval_frame(False)
        try:
            result = usual(self._forward, *batch) or other(self._forward, *batch)
        finally:
            set_eval_frame(previous)
            self._call.execute = None
        return None if result is None else Traced(*result)

    def capture_and_run(self, batch: Batch, execute: Execute, usual: bool, cause: str | None) -> Traced:
        call = self._call
        call.execute, call.cause, call.started = execute, cause, False

        def note_cause(failure: Any) -> None:
            call.cause = call.cause or _readable_guard(failure.reason)

        try:
            with dynamo_config.patch({**SETTINGS, **_harmless_calls()}), _QuietFakeTensors():
                optimize = torch._dynamo.optimize(self._backend, nopython=True, guard_fail_fn=note_cause)
                result = optimize(self._entries[0 if usual else 1])(self._forward, *batch)
        except Exception as error:
            if call.started:
                raise
            raise CaptureError(_readable_break(error)) from error
        finally:
            call.execute = None
        if result is None:
            raise CaptureError("torch.compile is switched off in this process")
        return Traced(*result)


def _mark_loss(loss: Tensor) -> Tensor:
    """Shows which value in the graph is the loss."""
    return loss.view_as(loss)


torch.compiler.allow_in_graph(_mark_loss)


def _entry(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no cached graph fits
    loss, aux = forward(args, kwargs)
    weights = [] if aux is None else _weights_in(aux)
    return _mark_loss(loss), aux, [(weight, weight.clone()) for weight in weights]


def _weights_in(aux: Any) -> list[Tensor]:
    """Parameters that are returned as they are. Spelled out, since Dynamo must be able to follow it."""
    if isinstance(aux, Tensor):
        return [aux] if isinstance(aux, nn.Parameter) else []
    if isinstance(aux, Mapping):
        aux = list(aux.values())
    elif hasattr(aux, "__dataclass_fields__"):
        aux = [getattr(aux, name, None) for name in aux.__dataclass_fields__]
    elif isinstance(aux, types.SimpleNamespace) or (hasattr(aux, "loss") and not isinstance(aux, tuple)):
        aux = list(vars(aux).values())
    return [weight for item in aux for weight in _weights_in(item)] if isinstance(aux, (tuple, list)) else []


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
        graph = LossGraph(_with_loss_first(module), examples, call.cause)

        def run(*inputs: Any) -> Sequence[Any]:
            assert call.execute is not None
            call.started = True
            return call.execute(graph, inputs)[1:]

        return run

    return backend


def _with_loss_first(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    outputs: Any = graph.graph_copy(module.graph, copies)
    (marker,) = graph.find_nodes(op="call_function", target=_mark_loss)
    (loss,) = marker.all_input_nodes
    graph.output((loss, *outputs))
    marker.replace_all_uses_with(loss)
    graph.erase_node(marker)
    for node in graph.nodes:
        _fix_if_specialised(node)
        node.meta = {}  # it refers to the model
    return fx.GraphModule(module, graph)


def _fix_if_specialised(node: fx.Node) -> None:
    """Put in the value of a float that Dynamo has guarded after all, such as a dropout rate."""
    value = node.meta.get("example_value")
    if isinstance(value, torch.SymFloat) and value.node.expr.is_number:
        node.op, node.target, node.args, node.kwargs = "call_function", float, (float(value.node.expr),), {}


class _QuietFakeTensors:
    """torch logs a traceback when a shape is wrong under capture. The eager run that follows raises the real one."""

    logger = logging.getLogger("torch._subclasses.fake_tensor")

    def filter(self, record: logging.LogRecord) -> bool:
        return record.exc_info is None

    def __enter__(self) -> None:
        self.logger.addFilter(self)

    def __exit__(self, *exception: object) -> None:
        self.logger.removeFilter(self)


def _readable_guard(reason: str) -> str:
    line = re.sub(r"^\W*\d+/\d+: ", "", reason.strip().splitlines()[0]).split("  #")[0].strip()
    line = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", line)
    return f"this no longer held: {line.replace('forward.model', 'model').replace('forward.loss_fn', 'loss_fn')}"


def _readable_break(error: Exception) -> str:
    text = str(error)
    explanation = re.search(r"Explanation: (.+)", text)
    reason = first_line(error) + (f" ({explanation[1].strip()[:200]})" if explanation else "")
    places = re.findall(r'File "(.+?)", line (\d+)', text.partition("from user code:")[2])
    ours = [place for place in places if not re.search(r"[\\/](torch|stepfn)[\\/]", place[0])]
    return f"{reason} at {ours[-1][0]}:{ours[-1][1]}" if ours else reason
