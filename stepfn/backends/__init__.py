"""Where a step runs. A backend supplies placement, a barrier and a graph compiler; the arithmetic is shared."""

from __future__ import annotations

from typing import Any, Union

import torch
from torch import nn

from ..core.errors import StepError, bad_argument
from ..distributed import replicas_of
from ..parts.backend import Backend
from .graphcore import Ipu, ipu
from .native import DEVICE_TYPES, Native, native_backend
from .xla_versions import check_versions

__all__ = ["Backend", "BackendSpec", "Ipu", "ipu", "xla"]

BackendSpec = Union[str, torch.device, Backend]


def xla(mesh: Any = None) -> Backend:
    """The XLA backend. With an SPMD `mesh`, each batch is split along its "data" axis, or else its first."""
    check_versions()
    from .openxla import Xla

    return Xla(mesh)


def resolve(spec: BackendSpec, model: nn.Module) -> Backend:
    backend = _named(spec, model)
    if replicas_of(model) is not None and not (isinstance(backend, Native) and backend.device == _device_of(model)):
        raise StepError(
            f"backend={spec!r} cannot go with a DDP or FSDP model, which trains where it was wrapped, on the CPU or a "
            'GPU. Use backend="auto", or pass the bare model: XLA and the IPU replicate it by themselves.'
        )
    return backend


def _named(spec: BackendSpec, model: nn.Module) -> Backend:
    if isinstance(spec, Backend):
        return spec
    if spec == "ipu":
        return ipu()
    fix = 'use "auto", "cpu", "cuda", "cuda:1", "mps", "xla", "ipu" or a torch.device'
    if not isinstance(spec, (str, torch.device)):
        raise bad_argument("backend", spec, fix)
    try:
        device = _device_of(model) if spec == "auto" else torch.device(spec)
    except RuntimeError:
        raise bad_argument("backend", spec, fix) from None
    if device.type == "xla":
        return xla()
    if device.type not in DEVICE_TYPES:
        raise StepError(f"backend={spec!r} means the device {device}, which stepfn does not support: {fix}.")
    return native_backend(device)


def _device_of(model: nn.Module) -> torch.device:
    devices = {param.device for param in model.parameters()} or {buffer.device for buffer in model.buffers()}
    if len(devices) > 1:
        raise StepError(
            f'backend="auto" found parameters on {sorted(map(str, devices))}, and a step runs on one device. '
            'Name it, as in backend="cuda:0".'
        )
    return devices.pop() if devices else torch.device("cpu")
