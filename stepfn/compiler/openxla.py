"""Compiling a traced graph with XLA, and replaying it with no further tracing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch_xla._dynamo.dynamo_bridge import extract_internal

from ..parts.backend import Pending
from .trace.tracing import Rewrite

aten = torch.ops.aten

# These fall back to the CPU, or (batch norm) keep other statistics than torch's.
DECOMPOSED = get_decompositions(
    [
        *(aten.embedding_dense_backward, aten._safe_softmax, aten.native_layer_norm, aten.native_layer_norm_backward),
        *(aten._native_batch_norm_legit, aten.native_batch_norm, aten.native_batch_norm_backward),
    ]
)
# Integers are constants of an XLA program, so each value needs its own.
MOST_VARIANTS = 16


class XlaCompiler:
    def __init__(self, device: torch.device, replay: bool) -> None:
        self.device = device
        self._replay = replay

    def rewrites(self) -> Sequence[Rewrite]:
        return (_Decompose(),)

    def compile(self, module: fx.GraphModule, examples: list[Any], values: list[Any]) -> Pending:
        for node in module.graph.nodes:  # arithmetic on changing floats was traced on the host
            if "device" in node.kwargs or node.target is aten.scalar_tensor.default:
                node.update_kwarg("device", self.device)
        module.recompile()
        on_host = [index for index, value in enumerate(values) if isinstance(value, Tensor) and value.is_cpu]
        integers = [index for index, value in enumerate(values) if isinstance(value, int)]
        variants: dict[tuple[int, ...], Callable[..., Any]] = {}

        def prepare(values: list[Any]) -> Callable[..., Any]:
            for index in on_host:
                values[index] = self.upload(values[index])
            key = tuple(values[index] for index in integers)
            if key not in variants:
                lazy = partial(_with_integers, module, dict(zip(integers, key)))
                if not self._replay or len(variants) >= MOST_VARIANTS:
                    return lazy
                variants[key] = _extract(lazy, _tensors(values))
            return variants[key]

        @torch.no_grad()
        def run(values: list[Any]) -> Sequence[Any]:
            return list(prepare(values)(*(_tensors(values) if integers else values)))

        with torch.no_grad():
            prepare(values)
        return lambda: run

    def upload(self, tensor: Tensor) -> Tensor:
        """As data, where `to` would make a 0 or a 1 a constant of the graph and so cause a compile."""
        (uploaded,) = torch_xla._XLAC._xla_tensors_from_aten([tensor], [torch_xla._XLAC._xla_get_default_device()])
        return uploaded  # type: ignore[no-any-return]


class _Decompose(Rewrite):
    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.addmm.default and kwargs:  # XLA has it only without `alpha` and `beta`
            return kwargs.get("beta", 1) * args[0] + kwargs.get("alpha", 1) * aten.mm.default(*args[1:])
        if op is aten.lerp_.Tensor:  # and this only with a weight of the same dtype
            return args[0].add_(((args[1] - args[0]) * args[2]).to(args[0].dtype))
        if op is aten.native_dropout.default and args[2] is not False:
            # XLA's own mask is secretly scaled, so that backward scales the gradient twice.
            noise = aten.bernoulli_.float(torch.empty_like(args[0]), 1 - args[1])
            return args[0] * noise * (0.0 if args[1] == 1 else 1 / (1 - args[1])), noise > 0
        return DECOMPOSED[op](*args, **kwargs) if op in DECOMPOSED else NotImplemented


def _with_integers(module: fx.GraphModule, integers: dict[int, int], *tensors: Tensor) -> Any:
    """A graph of tensors only. torch_xla writes results to the wrong arguments if there are numbers among them."""
    arguments: list[Any] = list(tensors)
    for index, value in integers.items():
        arguments.insert(index, value)
    return module.forward(*arguments)


class _Functional:
    """A graph as torch_xla's bridge can take it: it changes no input, and every result is a node of its own.

    The bridge merges results that share a node, then reads them back as if it had not, and so hands out the wrong ones.
    """

    def __init__(self, run: Callable[..., Any], arguments: list[Tensor]) -> None:
        self.xla_args = [argument.detach().clone() for argument in arguments]  # a view would be wiped with the trace
        self.written: list[int] = []
        self._run = run

    def parameters(self) -> tuple[()]:
        return ()

    def __call__(self, *tensors: Tensor) -> list[Any]:
        copies = [tensor.clone() for tensor in tensors]
        results = self._run(*copies)
        self.written = [index for index, copy in enumerate(copies) if copy._version]
        always = torch.ones((), dtype=torch.bool, device=tensors[0].device)
        results = [*(copies[index] for index in self.written), *results]
        return [torch.where(always, value, value) if isinstance(value, Tensor) else value for value in results]


def _tensors(values: list[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _settle() -> None:
    """Run all that is pending, without moving the random stream on as a barrier does."""
    seed = xm.get_rng_state()
    torch_xla.sync()
    xm.set_rng_state(seed)


def _extract(lazy: Callable[..., Any], values: list[Tensor]) -> Callable[..., Any]:
    """Run `lazy` once without executing it, compile what it asked for, and return a function that replays that."""
    _settle()
    before, seed, graph = _fallbacks(), xm.get_rng_state(), _Functional(lazy, values)
    try:
        replay = extract_internal(graph)
    finally:
        graph.xla_args = []
        xm.set_rng_state(seed)
    fallen_back = [name for name, count in _fallbacks().items() if count != before.get(name)]
    if fallen_back:  # its result would be frozen into the program
        raise NotImplementedError(f"XLA runs {', '.join(fallen_back)} on the CPU")

    def run(*tensors: Tensor) -> Any:
        # Left to itself, torch_xla would compute just these, and free memory that a copy of one still needs.
        if any(torch_xla._XLAC._check_tensor_need_materialization(tensors)):
            _settle()
        results = replay(*tensors)
        results = results if isinstance(results, (list, tuple)) else [results]
        for index, value in zip(graph.written, results):
            tensors[index].copy_(value)
        return results[len(graph.written) :]

    return run


def _fallbacks() -> dict[str, int]:
    return {name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")}
