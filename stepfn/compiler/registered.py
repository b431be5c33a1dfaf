"""Compiling a traced graph with a backend that a device has registered for `torch.compile`.

It gets what the strictest of them, TorchTPU's, can take: fixed sizes, tensors alone in and out, and no calls to Python.
The paths in comments are files of TorchTPU 0.3, under `torch_tpu/_internal/`.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.registry import lookup_backend
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import _disable_current_modes

from ..core.devices import upload
from ..core.errors import first_line
from ..parts.backend import Pending
from .handover import drop_handovers
from .patches import sparing_streams
from .trace.tracing import Rewrite

MOST_VARIANTS = 16
TOO_MANY = (
    f"A graph of this step has had over {MOST_VARIANTS} different sizes or integers, and this device compiles for "
    "each. Further ones run operation by operation. Pad to a few sizes, and pass a changing integer as a tensor."
)
CANNOT_BUILD = "This device's compiler failed on a module's new sizes, which run operation by operation: {}"
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)

Build = Callable[[fx.GraphModule, list[Tensor]], Callable[..., Sequence[Tensor]]]


class Registered:
    def __init__(self, device: torch.device, name: str, **settings: Any) -> None:
        self.device = device
        self.name = f"the backend {name!r} of torch.compile"
        self._build: Any = partial(lookup_backend(name), **settings)

    def rewrites(self) -> Sequence[Rewrite]:
        return ()

    def upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)

    def compile(self, module: fx.GraphModule, examples: list[Any], values: list[Any]) -> Pending:
        if any(node.meta.get("unbacked_bindings") for node in module.graph.nodes):
            raise NotImplementedError(f"a size or a number depends on the data, which {self.name} cannot take")
        drop_handovers(module)
        variants = _Variants(module, self._build, is_half=not values)
        if values:  # a module's halves come without, and are built as they first run
            variants.program(values, _standalone_tensors(values))
        return lambda: variants.run


class _Variants:
    """A graph whose integers may vary, as one program for each set of those that its tensors depend on."""

    def __init__(self, module: fx.GraphModule, build: Build, is_half: bool) -> None:
        self._module, self._build, self._is_half = module, build, is_half
        inputs = enumerate(map(_value, module.graph.find_nodes(op="placeholder")))
        self._integers = {at: value for at, value in inputs if isinstance(value, torch.SymInt)}
        binding = _symbols_of_tensors(module.graph)
        self._key = [at for at, value in self._integers.items() if binding.intersection(free_symbols(value))]
        outputs = enumerate(map(_value, _outputs(module.graph)))
        self._numbers = {at: value for at, value in outputs if isinstance(value, NUMBERS)}
        self._programs: dict[tuple[int, ...], Callable[..., Sequence[Tensor]] | None] = {}
        self._warned = False

    @torch.no_grad()
    def run(self, values: list[Any]) -> Sequence[Any]:
        copies: list[tuple[Tensor, Tensor]] = []
        tensors = _standalone_tensors(values, copies)
        program = self.program(values, tensors)
        if program is None:
            return self._module.forward(*values)  # type: ignore[no-any-return]
        outputs: list[Any] = list(program(*tensors))
        for view, copy in copies:
            if copy._version:
                view.copy_(copy)
        for at, number in self._numbers.items():
            outputs.insert(at, self._evaluate(number, values))
        return outputs

    def program(self, values: list[Any], tensors: list[Tensor]) -> Callable[..., Sequence[Tensor]] | None:
        key = tuple(values[at] for at in self._key)
        if key not in self._programs and len(self._programs) < MOST_VARIANTS:
            self._programs[key] = self._built(values, tensors)
        elif key not in self._programs and not self._warned:
            self._warned = True
            warnings.warn(TOO_MANY, RuntimeWarning, stacklevel=2)
        return self._programs.get(key)

    def _built(self, values: list[Any], tensors: list[Tensor]) -> Callable[..., Sequence[Tensor]] | None:
        try:
            with _apart_from_the_call():
                return self._build(_of_tensors(self._module, values), tensors)
        except Exception as error:
            # Elsewhere the step can run the call again eagerly. A checked module is in the middle of the user's loss.
            if not (self._is_half and self._programs):
                raise
            warnings.warn(CANNOT_BUILD.format(first_line(error)), RuntimeWarning, stacklevel=2)
            return None

    def _evaluate(self, number: Any, values: list[Any]) -> Any:
        """Such as a counter that the loss keeps. A program returns only tensors (export/export.py)."""
        if not isinstance(number, torch.SymInt):
            return number
        return int(number.node.expr.xreplace({item.node.expr: values[at] for at, item in self._integers.items()}))


@contextlib.contextmanager
def _apart_from_the_call() -> Iterator[None]:
    """A new size may come in the middle of a check, or under inference mode."""
    with sparing_streams(), _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _standalone_tensors(values: list[Any], copies: list[tuple[Tensor, Tensor]] | None = None) -> list[Tensor]:
    """A program fixes where in its memory each argument starts (compile/_backend.py), so a slice is copied."""
    tensors = [value.detach() if value.requires_grad else value for value in values if isinstance(value, Tensor)]
    for at, tensor in enumerate(tensors):
        if tensor.storage_offset() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            with torch.inference_mode(False):  # so that its version shows a write
                tensors[at] = tensor.clone()
            if copies is not None:
                copies.append((tensor, tensors[at]))
    return tensors


def _of_tensors(module: fx.GraphModule, values: list[Any]) -> fx.GraphModule:
    """A copy with the numbers among `values` written in, and none among its results."""
    graph, inputs = fx.Graph(), module.graph.find_nodes(op="placeholder")
    copies = {node: value for node, value in zip(inputs, values) if not isinstance(value, Tensor)}
    graph.graph_copy(module.graph, copies)
    graph.output(tuple(copies[node] for node in _outputs(module.graph) if not isinstance(_value(node), NUMBERS)))
    for node in graph.nodes:
        node.meta = {}  # its sizes are symbolic
    return fx.GraphModule(module, graph)


def _symbols_of_tensors(graph: fx.Graph) -> set[Any]:
    """Those in a tensor's size, or among the arguments that make one."""
    making = [node for node in graph.nodes if node.op != "output" and not isinstance(_value(node), NUMBERS)]
    values = (_value(item) for node in making for item in (node, *node.all_input_nodes))
    return {symbol for value in values if isinstance(value, (Tensor, *NUMBERS)) for symbol in free_symbols(value)}


def _outputs(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node
