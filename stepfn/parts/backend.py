"""What every backend supplies."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Callable, ContextManager, List, NamedTuple, Protocol, Sequence

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from ..body.close import Outcome
from ..body.norms import Policy
from ..core.batches import Batch, place
from ..core.devices import move
from .replicas import Replicas
from .report import Report

Compiled = Callable[[List[Any]], Sequence[Any]]
# Waits for what of a compile still runs in the background.
Pending = Callable[[], Compiled]


class GraphCompiler(Protocol):
    device: torch.device

    def rewrites(self) -> Sequence[Any]:
        """Changes to single operations, for one trace."""

    def compile(self, module: fx.GraphModule, examples: list[Any], values: list[Any]) -> Pending:
        """A function of a list of arguments that does what `module` does, to its inputs too.

        `examples` are fake arguments, and `values` the real ones, which must not change.
        """

    def upload(self, tensor: Tensor) -> Tensor:
        """A small host tensor on the device, without waiting for it."""


class TunedCompiler(GraphCompiler, Protocol):
    def tensorwise(self, policy: Policy, layout: Any, state: Any) -> Callable[[], Callable[[Any], Outcome]]:
        """Start to compile an update that calls a kernel for each tensor. The result waits for it."""


class Compilers(NamedTuple):
    plain: GraphCompiler
    tuned: TunedCompiler | None

    def in_order(self, tuned: bool) -> list[GraphCompiler]:
        """Those to try."""
        return [self.tuned, self.plain] if tuned and self.tuned is not None else [self.plain]


class Backend:
    device: torch.device
    uploads_floats = False  # whether a changing Python float enters a program as a tensor on the device

    @property
    def name(self) -> str:
        return self.device.type

    @property
    def draws_as_eager(self) -> bool:
        """Whether its programs draw the very numbers that eager code does. Elsewhere Inductor may reorder the draws."""
        return self.device.type in ("cpu", "xla")

    def check_precision(self, precision: str) -> None:
        """Raises for one that autocast accepts and the hardware lacks."""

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

    def tuned_compiler(self, report: Report) -> TunedCompiler | None:
        """One that makes faster code than `graph_compiler`'s. If it raises, the step does without."""
        return None

    def random_state(self) -> Any:
        """The state of the device's own random stream, if it has one: plain data, or a generator."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Go back to what `random_state` gave, or to its saved form."""

    def begin_call(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = ()) -> None:
        """The start of a call that uses these, or may update them in place."""

    def compute(self, values: Sequence[Any]) -> None:
        """Those of `values` that are lazy are about to be read, one by one."""

    def barrier(self) -> None:
        """The end of a call. It does not wait for the call's work."""

    def graph_compiler(self) -> GraphCompiler:
        """What turns a traced graph into something to run. Raises if this machine has nothing that can."""
        raise NotImplementedError(f"the {self.name} backend has no graph compiler")
