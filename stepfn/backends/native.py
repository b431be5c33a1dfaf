"""The devices that torch drives by itself: CPU, CUDA and MPS."""

from __future__ import annotations

import dataclasses

import torch

from stepfn.core.errors import StepError
from stepfn.parts.backend import Backend, GraphCompiler

DEVICE_TYPES = ("cpu", "cuda", "mps")


@dataclasses.dataclass
class Native(Backend):
    device: torch.device

    def barrier(self) -> None:
        """Nothing to do: these devices run each operation as it comes."""

    def graph_compiler(self) -> GraphCompiler:
        from stepfn.compiler.inductor import Inductor

        return Inductor(self.device)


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
