"""The devices that torch drives by itself: CPU, CUDA and MPS."""

from __future__ import annotations

import dataclasses

import torch

from ..core.errors import StepError
from ..parts.backend import Backend, GraphCompiler, TunedCompiler
from ..parts.report import Report

DEVICE_TYPES = ("cpu", "cuda", "mps")


@dataclasses.dataclass
class Native(Backend):
    device: torch.device

    def graph_compiler(self) -> GraphCompiler:
        from ..compiler.inductor import Inductor

        return Inductor(self.device)

    def tuned_compiler(self, report: Report) -> TunedCompiler | None:
        if self.device.type != "cpu":
            return None
        from ..compiler.cpu import TunedInductor

        return TunedInductor(self.device, report)


def native_backend(device: torch.device) -> Native:
    """A backend whose device compares equal to that of the tensors on it."""
    if device.type == "cpu":
        return Native(torch.device("cpu"))
    available = torch.cuda.device_count() if device.type == "cuda" else int(torch.backends.mps.is_available())
    if (device.index or 0) >= available:
        raise StepError(
            f"backend={str(device)!r} is not available: torch sees {available} {device.type} devices. "
            'Use backend="cpu" or "auto".'
        )
    return Native(torch.empty(0, device=device).device)
