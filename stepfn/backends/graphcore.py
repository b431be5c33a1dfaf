"""The choice of the IPU. Its device program owns backward and the update, so `stepfn.ipu` has steps of its own."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ..parts.backend import Backend


@dataclasses.dataclass
class Ipu(Backend):
    options: Any = None
    device: torch.device = dataclasses.field(default=torch.device("cpu"), init=False)  # where PopTorch wants tensors

    @property
    def name(self) -> str:
        return "ipu"


def ipu(options: Any = None) -> Backend:
    """The IPU backend, with your own `poptorch.Options`: replicas, the IPU Model, the executable cache."""
    return Ipu(options)
