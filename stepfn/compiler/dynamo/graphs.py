"""When to capture the loss again, and when to leave a call to the eager path."""

import re
import sys
import types
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack
from torch.nn.modules.module import _has_any_global_hook

from ...core import buffers
from ...core.batches import Batch
from ...core.errors import cannot_compile
from ...core.trees import leaves_of
from ...parts.losses import Forward, run_eagerly
from ...parts.plan import LOSS, Planner
from .frontend import CapturedGraph, CaptureError, Execute, Frontend, PythonDraws, mark

# A loss that never settles gets a few captures. One that changes now and then, by unfreezing say, earns more.
FREE_CAPTURES = 8
CALLS_TO_EARN_A_CAPTURE = 200
MOST_CAPTURES = 64
# Other shapes than the usual run eagerly while they are as rare as an epoch's short last batch.
RARE_SHARE = 1 / 16
RARE_CALLS = 2
SETTING_DATA = ("set_", "shallow_copy_data_")
COLLECTIVE = re.compile(r"torch\.ops\._?c10d|_functional_collectives")


class Traced(NamedTuple):
    loss: Tensor
    aux: Any
    weights_in_aux: list[tuple[Tensor, Tensor]]  # each with a copy from before the update


class LossGraphs:
    def __init__(self, forward: Forward, planner: Planner) -> None:
        self.gave_up = False
        self._forward = forward
        self._frontend = Frontend(_entry)
        self._planner = planner
        self._usual_shapes: list[Any] | None = None
        self._captures = self._hits = self._odd_calls = 0
        self._unconfirmed: str | None = None  # why the latest call was not captured
        self._resized: list[str] = []  # the containers whose length caused a capture
        if not guards_work():
            planner.decline(LOSS, "on Python 3.13.0 Dynamo misses changes to a module; upgrade to 3.13.1 or later")

    def run(self, batch: Batch, execute: Execute, may_capture: bool = True) -> Traced | None:
        """Run the loss through a captured graph. `None` leaves it to the caller, and then nothing has run."""
        self._unconfirmed = None
        if is_watched():
            return None
        traced = self._frontend.run_cached((self._forward, *batch), execute) if self._captures else None
        if traced is None:
            return None if self.gave_up or not may_capture else self._on_miss(batch, execute)
        self._hits += 1
        return Traced(*traced)

    @property
    def has_failed(self) -> bool:
        """Whether the latest call fits no graph, and none can be made for it."""
        return self.gave_up or self._unconfirmed is not None

    def is_a_one_off(self, batch: Batch) -> bool:
        """For a call whose loss is not captured."""
        shapes = shapes_in(batch)
        self._usual_shapes = self._usual_shapes or shapes
        self._hits += shapes == self._usual_shapes
        return shapes != self._usual_shapes and self._is_rare()

    def python_draws(self) -> PythonDraws:
        return self._frontend.draws()

    def confirm_failure(self) -> None:
        """The eager path has run a loss that could not be captured, so the batch was not at fault."""
        if self._unconfirmed is not None:
            # Calls that fit an earlier capture still run it, so then the plan stands.
            (self._planner.report if self._captures else self._planner).decline(LOSS, self._unconfirmed)
            self.gave_up, self._unconfirmed = True, None

    def _on_miss(self, batch: Batch, execute: Execute) -> Traced | None:
        shapes = shapes_in(batch)
        usual = self._usual_shapes in (None, shapes)
        if not usual and self._is_rare():
            return None
        model = self._forward.model
        if has_lazy_tensors(model):
            return None
        if len(self._resized) > 1 and self._resized[-1] == self._resized[-2]:
            self._unconfirmed = f"it keeps adding to {self._resized[-1]}; return the value as aux instead"
            return None
        if self._captures >= min(FREE_CAPTURES + self._hits // CALLS_TO_EARN_A_CAPTURE, MOST_CAPTURES):
            self._unconfirmed = f"it has changed {self._captures} times; `explain()` lists how"
            return None
        cause = None if usual else f"the shapes changed from {self._usual_shapes} to {shapes}"

        def captured(graph: CapturedGraph, inputs: Sequence[Any]) -> Sequence[Any]:
            self._captures += 1
            self._resized += re.findall(r"held: len\((.+)\) ==", self._frontend.last_cause or "")
            self._usual_shapes = shapes if usual else self._usual_shapes
            return execute(graph, inputs)

        try:
            with self._planner.report.busy():
                arguments = (self._forward, *batch)
                return Traced(
                    *self._frontend.capture_and_run(arguments, captured, usual, cause, partial(objection, model))
                )
        except CaptureError as error:
            self._unconfirmed = str(error)
            failure = error.__cause__
        if self._planner.required:
            self._raise_the_users_error(batch)
            raise cannot_compile(self._unconfirmed) from failure
        return None

    def _is_rare(self) -> bool:
        self._odd_calls += 1
        return not self._planner.required and self._odd_calls <= max(RARE_CALLS, self._hits * RARE_SHARE)

    def _raise_the_users_error(self, batch: Batch) -> None:
        """Run the loss once, and undo it. If it fails by itself, that is the error to show."""
        saved = buffers.snapshot(self._forward.model)
        try:
            run_eagerly(self._forward, *batch)
        finally:
            buffers.restore(saved)


def objection(model: nn.Module, graph: CapturedGraph) -> str | None:
    """Cases in which Dynamo's graph does not do what the code does."""
    if any(getattr(node.target, "__name__", node.target) in SETTING_DATA for node in graph.module.graph.nodes):
        return "it assigns to a tensor's `.data`; use `.data.copy_(...)`"
    if any(COLLECTIVE.search(getattr(module, "code", "")) for module in graph.module.modules()):
        return "it communicates with other ranks, so that one rank could not check it alone"
    encoders = [module for module in model.modules() if isinstance(module, nn.TransformerEncoder)]
    drops_padding = any(encoder.use_nested_tensor and not encoder.training for encoder in encoders)
    if drops_padding and any(re.search("key_padding_mask|_canonical_mask", lines) for lines in graph.source):
        return "nn.TransformerEncoder zeroes padded positions only when eager; pass enable_nested_tensor=False"
    return None


def guards_work() -> bool:
    return sys.version_info[:3] != (3, 13, 0)


def shapes_in(tree: Any) -> list[Any]:
    return [tuple(leaf.shape) for leaf in leaves_of(tree) if isinstance(leaf, Tensor) and not leaf.is_nested]


def has_lazy_tensors(model: nn.Module) -> bool:
    """Dynamo would initialise them, and then put the random stream back."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _entry(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no cached graph fits
    loss, aux = forward(args, kwargs)
    values = [] if aux is None else values_in(aux)
    weights = [value for value in values if _may_be_a_weight(value)] if torch.is_grad_enabled() else []
    return mark(loss, *values), aux, [(weight, weight.clone()) for weight in weights]


def _may_be_a_weight(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return isinstance(value, nn.Parameter) or (value.is_floating_point() and not value.requires_grad)


def values_in(aux: Any) -> list[Any]:
    """Its tensors, numbers and strings. Spelled out, since Dynamo must be able to follow it."""
    if aux is None:
        return []
    if isinstance(aux, (Tensor, int, float, str)):
        return [aux]
    if isinstance(aux, Mapping):
        aux = list(aux.values())
    elif hasattr(aux, "__dataclass_fields__"):
        aux = [getattr(aux, name, None) for name in aux.__dataclass_fields__]
    elif isinstance(aux, types.SimpleNamespace) or (hasattr(aux, "loss") and not isinstance(aux, tuple)):
        aux = list(vars(aux).values())
    return [value for item in aux for value in values_in(item)] if isinstance(aux, (tuple, list)) else []


def is_watched() -> bool:
    """Whether a debugger or a profiler follows the operations or all modules, which Dynamo's guards do not notice."""
    return bool(torch.is_anomaly_enabled() or _len_torch_dispatch_stack() or _has_any_global_hook())
