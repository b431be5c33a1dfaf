"""Compiling a traced graph with Inductor."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, fx
from torch._C import _set_grad_enabled
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config as functorch_config
from torch._functorch.compile_utils import fx_graph_cse
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from stepfn.parts.backend import Compiled, Pending

from .cpu.bundles import bundled_kernels, wait_for_kernels
from .cpu.formulas import RecomputedSilu
from .cpu.kernels import FastKernels, has_onednn
from .cpu.layouts import use_channels_last
from .cpu.pooling import MaxPooling
from .cpu.toolchain import awaited_when_needed, start_preparing
from .cpu.workspace import Workspace
from .trace.exact_ops import DenseJoins, ExactOps, PlainViews
from .trace.tracing import Rewrite

SETTINGS = {
    "size_asserts": False,  # every input is guarded before the call
    "alignment_asserts": False,
    # Round half precision where eager does. Earlier versions fail on this for the CPU.
    "emulate_precision_casts": torch.__version__ >= "2.13",
    "cpp.min_chunk_size": 2**14,  # as in torch's own kernels, a shorter loop is not worth waking a thread
    "fallback_random": True,  # a rule may replay, compiled, a pass that first ran eagerly
    "reorder_for_locality": False,  # it puts off the gradients until the end, and so keeps what they are made from
    "triton.cudagraphs": False,
    "freezing": False,
}


class Inductor:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cpu":
            start_preparing()
            # glibc hands freed memory back to the system, to be faulted in again on every step, until it has seen a
            # block of about that size freed. This is the largest that it learns from. No page of it is touched.
            torch.empty(2**25 - 2**16, dtype=torch.uint8, device=device)

    def rewrites(self) -> Sequence[Rewrite]:
        on_cpu = (ExactOps(), MaxPooling(), RecomputedSilu(), FastKernels()) if self.device.type == "cpu" else ()
        return (DenseJoins(), PlainViews(), *on_cpu)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def compile(self, module: fx.GraphModule, examples: list[Any], values: list[Any]) -> Pending:
        signature = _signature(module)
        generated: list[tuple[Any, bool]] = []  # the code, and whether it has the module's inputs and outputs

        def generate(functional: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            same_signature = _signature(functional) == signature
            graph = functional.graph
            # Inductor merges equal nodes only when it derives backward itself. Data-dependent sizes do not survive it.
            if not any(node.meta.get("unbacked_bindings") for node in graph.nodes):
                graph = fx_graph_cse(graph)
            if self.device.type == "cpu" and has_onednn():
                use_channels_last(graph)
            functional.graph = graph
            with awaited_when_needed(), bundled_kernels():
                result: Any = compile_fx_inner(functional, *args, **kwargs)
            generated.append((getattr(result, "current_callable", result), same_signature))
            return result

        uncached = functorch_config.patch(enable_autograd_cache=False)
        with compile_lock, torch.no_grad(), inductor_config.patch(SETTINGS), uncached:
            wrapped: Any = compile_fx(module, examples, inner_compile=generate)
        ((code, same_signature),) = generated
        branches = any(isinstance(child, fx.GraphModule) for child in module.children())

        def finish() -> Compiled:
            wait_for_kernels(code)
            if not same_signature:
                return _without_autograd(lambda values: wrapped(*values))
            # With the same inputs and outputs, the layers around the generated code would only take time.
            reuses = self.device.type == "cpu" and not branches and Workspace.suits(code)
            return _without_autograd(Workspace(code) if reuses else code)

        return finish


def _signature(module: fx.GraphModule) -> tuple[int, int]:
    (output,) = module.graph.find_nodes(op="output")
    return len(module.graph.find_nodes(op="placeholder")), len(output.args[0])


def _without_autograd(compiled: Compiled) -> Compiled:
    def run(values: list[Any]) -> Sequence[Any]:
        enabled = torch.is_grad_enabled()
        _set_grad_enabled(False)
        try:
            return compiled(values)
        finally:
            _set_grad_enabled(enabled)

    return run
