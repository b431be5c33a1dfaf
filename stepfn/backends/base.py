"""What every backend supplies."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from .placement import move

if TYPE_CHECKING:
    from ..capture.programs import GraphCompiler


class Backend(abc.ABC):
    device: torch.device

    @property
    def name(self) -> str:
        return self.device.type

    def place(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        move(model, optimizers, self.device)

    def random_state(self) -> Any:
        """The state of the device's own random stream, if it has one."""
        return None if self.device.type == "cpu" else getattr(torch, self.device.type).get_rng_state(self.device)

    def set_random_state(self, state: Any) -> None:
        getattr(torch, self.device.type).set_rng_state(state, self.device)

    @abc.abstractmethod
    def barrier(self) -> None:
        """End a call's work on the device, without waiting for it."""

    @abc.abstractmethod
    def graph_compiler(self) -> GraphCompiler:
        """What turns a traced graph into something to run. Raises if this machine has nothing that can."""
