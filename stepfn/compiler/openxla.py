"""Compiling a traced graph with XLA, and replaying it with no further tracing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch_xla
import torch_xla.runtime as xr
from torch import Tensor, fx
from torch._decomp import get_decompositions

from ..parts.backend import Pending
from .trace.tracing import Rewrite
from .xla.cpu_forms import WithForms
from .xla.replay import Replay
from .xla.skips import undo_early

aten = torch.ops.aten

# These fall back to the CPU, or (batch norm) keep other statistics than torch's.
DECOMPOSED = get_decompositions(
    [
        *(aten.embedding_dense_backward, aten._safe_softmax, aten.native_layer_norm, aten.native_layer_norm_backward),
        *(aten._native_batch_norm_legit, aten.native_batch_norm, aten.native_batch_norm_backward),
    ]
)
# Integers and shardings are constants of an XLA program, so each value needs its own.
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
        undo_early(module.graph)
        module.recompile()
        on_host = [index for index, value in enumerate(values) if isinstance(value, Tensor) and value.is_cpu]
        integers = [index for index, value in enumerate(values) if isinstance(value, int)]
        variants: dict[tuple[Any, ...], Replay] = {}
        is_sharded = xr.is_spmd()
        forward = partial(_with_forms, module) if self._replay and xr.device_type() == "CPU" else module.forward

        def prepare(values: list[Any]) -> Callable[[], Sequence[Any]]:
            for index in on_host:
                values[index] = self.upload(values[index])
            tensors = [value for value in values if isinstance(value, Tensor)] if integers else values
            key = tuple(values[index] for index in integers)
            key += tuple(torch_xla._XLAC._get_xla_sharding_specs(tensors)) if is_sharded else ()
            if key not in variants:
                if not self._replay or len(variants) >= MOST_VARIANTS:
                    return partial(_lazily, forward, values)
                variants[key] = Replay(partial(_with_integers, forward, dict(zip(integers, key))), tensors)
            return partial(variants[key], tensors)

        prepare(values)
        return lambda: lambda values: prepare(values)()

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


def _with_forms(module: fx.GraphModule, *values: Any) -> Any:
    return WithForms(module).run(*values)


@torch.no_grad()
def _lazily(forward: Callable[..., Any], values: list[Any]) -> list[Any]:
    return list(forward(*values))


def _with_integers(forward: Callable[..., Any], integers: dict[int, int], *tensors: Tensor) -> Any:
    arguments: list[Any] = list(tensors)
    for index, value in integers.items():
        arguments.insert(index, value)
    return forward(*arguments)
