"""The devices that torch drives by itself: CPU, CUDA and MPS."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, ContextManager

import torch
from torch import Tensor

from ..core import internals
from ..core.batches import Batch, is_placed, place
from ..core.devices import wait_for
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


class Gpu(Native):
    """It serves one step, and remembers the latest batch's way from the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._moved = False
        self._vectors: dict[Tensor, tuple[Tensor, Any]] = {}  # of integers: each one's source, and its stamp
        self._reads_the_loaders = False
        self._arrival: torch.cuda.Event | None = None

    def batch_placer(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Batch]:
        return self._place

    def eager_context(self) -> ContextManager[Any]:
        return internals.adapting_lengths(self._on_host) if self._moved else contextlib.nullcontext()

    def barrier(self) -> None:
        """A loader may refill its buffer once the call returns. By now the device has this call's work queued."""
        if self._arrival is not None:
            wait_for(self._arrival)
            self._arrival = None

    def _place(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if is_placed(args, kwargs, self.device):
            return Batch(args, kwargs)
        self._moved, self._vectors, self._reads_the_loaders = True, {}, False
        batch = place(args, kwargs, self.device, self._upload)
        if self._reads_the_loaders:
            self._arrival = torch.cuda.current_stream(self.device).record_event()
        return batch

    def _upload(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_cpu and type(tensor) is Tensor and tensor.layout == torch.strided):
            return tensor.to(self.device)
        source, is_cuda = tensor, self.device.type == "cuda"
        if is_cuda and tensor.is_pinned():
            self._reads_the_loaders = True
        elif is_cuda:  # a copy from ordinary memory would wait for the device
            source = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        moved = source.to(self.device, non_blocking=is_cuda)
        if tensor.ndim == 1 and tensor.dtype == torch.int64 and not moved.is_inference():
            self._vectors[moved] = source, internals.edit_stamp([moved])
        return moved

    def _on_host(self, lengths: Tensor) -> Tensor:
        """torch wants them there, and it was the step that moved them."""
        source, stamp = self._vectors.get(lengths, (lengths, None))
        return source if stamp and stamp == internals.edit_stamp([lengths]) else lengths.cpu()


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
    return Gpu(torch.empty(0, device=device).device)
