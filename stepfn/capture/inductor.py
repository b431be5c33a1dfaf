"""Compiling a traced graph with Inductor."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import fx
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cpp_builder import get_cpp_compiler

from .cpu_kernels import FastKernels
from .exact_ops import ExactOps
from .tracing import Rewrite

SETTINGS = {
    "size_asserts": False,  # every input is guarded before the call
    "alignment_asserts": False,
    "emulate_precision_casts": True,  # round half precision where eager does
    "triton.cudagraphs": False,
    "freezing": False,
}


class Inductor:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cpu":
            try:
                get_cpp_compiler()
            except Exception as error:
                raise RuntimeError("no C++ compiler was found; install g++ or clang, or set CXX") from error

    def rewrites(self) -> Sequence[Rewrite]:
        return (ExactOps(), FastKernels()) if self.device.type == "cpu" else ()

    def compile(self, module: fx.GraphModule, examples: list[Any]) -> Callable[[list[Any]], Sequence[Any]]:
        with torch.no_grad(), inductor_config.patch(SETTINGS):
            compiled: Any = compile_fx(module, examples)

        def run(arguments: list[Any]) -> Sequence[Any]:
            with torch.no_grad():
                return compiled(*arguments)  # type: ignore[no-any-return]

        return run
