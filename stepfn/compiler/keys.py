"""A name for all that a trace depends on, which is the same in any process. What might run a user's code has none."""

import functools
import hashlib
import inspect
import operator
import platform
import re
import sys
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._C._dynamo.guards import GlobalStateGuard
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import _config as shapes_config

from .dynamo.frontend import CapturedGraph
from .trace.tracing import memory_of

LITERALS = {type(None), type(...), bool, int, float, complex, str, range}
LITERALS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
# Dynamo's helpers look objects up by number, and a collective finds its group by name.
KNOWN_MODULES = re.compile(r"(stepfn|torch(?!\._dynamo|\.distributed)|builtins|math|_?operator)(\.|$)")
KNOWN_PACKAGES = {"stepfn", "torch", "typing_extensions", *sys.stdlib_module_names}
KNOWN_NAMESPACES = ("aten", "prim", "prims", "stepfn")
# All that these do is in their subgraphs.
KNOWN_HIGHER_ORDER = ("cond", "autograd_function_apply")
PROCESSOR = re.compile(r"^(?:vendor_id|model name|flags|Features|CPU part)\s*:.*", re.MULTILINE)
BACKEND_SWITCHES = (
    *("mkldnn.enabled", "mkldnn.deterministic", "mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision"),
    *("opt_einsum.enabled", "opt_einsum.strategy"),
)
BACKEND_QUERIES = (
    *("cpu.get_cpu_capability", "mha.get_fastpath_enabled", "opt_einsum.is_available"),
    *("cuda.flash_sdp_enabled", "cuda.math_sdp_enabled", "cuda.fp16_bf16_reduction_math_sdp_allowed"),  # the CPU's too
)


class Unnamed(Exception):
    """Something may differ between processes in a way that cannot be seen."""


def key_of(ingredients: Any, values: Sequence[Any]) -> str:
    """`values` are the program's arguments. A tensor among the `ingredients` must be one of them, or fake."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack() or not _SOURCE:
        raise Unnamed("a mode is active, or stepfn's files cannot be read")
    places = {id(value): place for place, value in enumerate(values) if isinstance(value, Tensor)}
    described = _Describer(places)((ingredients, _settings())), _arguments(values), _SOURCE, _platform()
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _arguments(values: Sequence[Any]) -> list[Any]:
    """With the values of varying sizes, since they decide which kernels are used."""
    sharers: dict[int, int] = {}
    return [
        (_layout(value), sharers.setdefault(memory_of(value), place))
        if isinstance(value, Tensor)
        else _Describer({})(value)
        for place, value in enumerate(values)
    ]


def _layout(tensor: Tensor) -> Any:
    if type(tensor) not in (Tensor, nn.Parameter, FakeTensor) or tensor.is_nested or tensor.layout != torch.strided:
        raise Unnamed("a tensor is not plain")
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.device, list(map(_size, (*tensor.shape, *tensor.stride()))), flags


def _size(size: Any) -> Any:
    return str(size.node.expr) if isinstance(size, SYMBOLS) else size


class _Describer:
    """Turns an object into lists and tuples of literals."""

    def __init__(self, places: dict[int, int]) -> None:
        self._places = places
        self._intact: set[str] = set()  # modules that hold no function of a user's

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if kind in LITERALS:
            return item
        if isinstance(item, (tuple, list)):
            return _name(kind), self._each(item)
        if isinstance(item, dict):
            return _name(kind), self._each(item.items())
        if kind is slice:
            return "slice", self._each((item.start, item.stop, item.step))
        if isinstance(item, SYMBOLS):
            return _name(kind), _size(item)
        if kind is FakeTensor:
            return "fake", _layout(item)
        if id(item) in self._places:
            return "argument", self._places[id(item)]
        if isinstance(item, fx.Node):
            return "node", item.name
        if isinstance(item, fx.GraphModule):
            return "graph", [self._node(item, node) for node in item.graph.nodes]
        if kind is CapturedGraph:
            return "capture", self._each((item.module, item.marked, item.validates, item.examples))
        return self._callable(item)

    def _each(self, items: Iterable[Any]) -> list[Any]:
        return list(map(self, items))

    def _node(self, module: fx.GraphModule, node: Any) -> Any:
        target = node.target
        if node.op in ("get_attr", "call_module"):
            target = operator.attrgetter(target)(module)
        elif node.op == "call_method":
            target = target, getattr(Tensor, target, None)
        return node.op, node.name, self._each((target, node.args, node.kwargs))

    def _callable(self, item: Any) -> Any:
        if isinstance(item, functools.partial):
            return "partial", self._each((item.func, item.args, item.keywords))
        if isinstance(item, types.FunctionType):
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            return self._place_of(item), ["itself" if cell is item else self(cell) for cell in cells]
        if isinstance(item, BUILT_IN):
            return _name(item)
        if isinstance(item, type):  # one of torch's optimizers, say, whose methods a user may have replaced
            methods = [inspect.unwrap(value) for value in vars(item).values() if isinstance(value, types.FunctionType)]
            return _name(item), [self._place_of(method) for method in methods if not isinstance(method, BUILT_IN)]
        if isinstance(item, torch._ops.HigherOrderOperator) and item.name() in KNOWN_HIGHER_ORDER:
            return "operation", item.name()
        is_operation = isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        if is_operation and str(item).partition(".")[0] in KNOWN_NAMESPACES:
            return "operation", str(item)
        raise Unnamed(f"it holds a {type(item).__name__}")

    def _place_of(self, function: types.FunctionType) -> tuple[str, str, int]:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        if not KNOWN_MODULES.match(module):
            raise Unnamed(f"it calls {module}.{code.co_name}")
        if module not in self._intact:
            for name, value in list(function.__globals__.items()):
                if type(value) is types.FunctionType and _package_of(value) not in KNOWN_PACKAGES:
                    raise Unnamed(f"{module}.{name} has been replaced")
            self._intact.add(module)
        return module, code.co_name, code.co_firstlineno


def _name(item: Any) -> str:
    module = getattr(item, "__objclass__", item).__module__
    if not KNOWN_MODULES.match(module or ""):
        raise Unnamed(f"it uses {module}.{item.__qualname__}")
    return f"{module}.{item.__qualname__}"


def _package_of(function: Any) -> str:
    """By its globals, since a wrapper takes the name of what it wraps."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _settings() -> Any:
    configs = [config.get_config_copy() for config in (inductor_config, functorch_config, shapes_config)]
    configs[0].pop("compile_threads", None)  # it is filled in by the first compile, and changes no code
    return (
        configs,
        GlobalStateGuard().__getstate__(),  # threads, autocast, the default dtype, the gradient mode and determinism
        operator.attrgetter(*BACKEND_SWITCHES)(torch.backends),
        [query() for query in operator.attrgetter(*BACKEND_QUERIES)(torch.backends)],
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        torch._C._get_sdp_priority_order(),
        _top_saved_tensors_default_hooks(True),
    )


@functools.cache
def _platform() -> Any:
    info = Path("/proc/cpuinfo")
    processor = sorted(set(PROCESSOR.findall(info.read_text()))) if info.exists() else platform.processor()
    return sys.version, sys.platform, str(torch.__version__), torch.version.git_version, processor


def _source() -> str:
    found = Path(__file__).parent.parent.rglob("*.*")
    files = sorted(path for path in found if path.is_file() and path.parent.name != "__pycache__")
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest() if files else ""


# Read once, since stepfn may be upgraded while a job runs.
_SOURCE = _source()
