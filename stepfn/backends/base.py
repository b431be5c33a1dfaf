"""What every backend supplies."""

from __future__ import annotations

import abc
import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from ..batches import Batch, place
from ..replicas import Replicas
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

    def batch_placer(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Batch]:
        """What moves the arguments of one step's calls."""
        return partial(place, device=self.device)

    def replicas(self) -> Replicas | None:
        """Other processes that train the same model because of how this one was started."""
        return None

    def eager_context(self) -> ContextManager[Any]:
        """Around user code that runs eagerly."""
        return contextlib.nullcontext()

    def eager_update_compiler(self) -> GraphCompiler | None:
        """For a device that must not be read even when eager: what runs a traced update, which skips by itself."""
        return None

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
