"""What train and eval steps share: placing arguments, describing themselves, closing."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from typing import Any, Callable, Iterator, TypeVar, cast

from torch import nn

from ..core import internals
from ..core.counts import Basis
from ..core.errors import StepError
from ..core.interrupts import protected
from ..distributed import replicas_of
from ..parts.backend import Backend
from ..parts.losses import Forward, refuse_outer_autocast
from ..parts.recipe import Recipe
from ..parts.replicas import Replicas
from .compilation import Compilation, CompileMode

Self = TypeVar("Self", bound="Step")
Method = TypeVar("Method", bound=Callable[..., Any])


class NoSuchSetting(StepError, AttributeError):
    pass


class Weighed:
    """What an output keeps for `mean_loss`."""

    _basis: Basis | None = None
    _replicas: Replicas | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_replicas"}


def in_turn(method: Method) -> Method:
    """Neither another thread nor Ctrl-C finds the method half done."""

    @functools.wraps(method)
    def locked(step: Step, /, *args: Any, **kwargs: Any) -> Any:
        with step._turn:
            return protected(method, (step, *args), kwargs)

    return cast(Method, locked)


class Step:
    def __init__(
        self, forward: Forward, backend: Backend, compile: CompileMode, details: str = "", recipe: Recipe | None = None
    ) -> None:
        self._backend = backend
        self._place = backend.batch_placer()
        self._ranks = replicas_of(forward.model) or backend.replicas()
        self._compilation = Compilation(compile, forward, backend, self._ranks, recipe)
        details += "" if self._ranks is None else f", ranks={self._ranks.size}"
        self._settings = (
            f"backend={backend.name}, device={backend.device}, precision={forward.precision}{details}, "
            f"compile={compile}"
        )
        self._first_parameter = next(forward.model.parameters(), None)
        self._closed = False
        self._turn = threading.RLock()  # a step reuses its memory, so threads take turns

    def explain(self) -> str:
        """Where the step runs, its plan, what is compiled, what is not and why, and what caused each compile."""
        return "\n".join([repr(self), *self._status()[1:]])

    def close(self) -> None:
        """Free the compiled graphs. The step cannot be called afterwards."""
        self._closed = True
        self._compilation.release()

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and not hasattr(type(self), name):
            raise NoSuchSetting(
                f"A step has no setting {name!r}. Only a train step's `accumulate` can be changed; for the others, "
                "build a new step."
            )
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._settings}): {'closed' if self._closed else self._status()[0]}"

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _status(self) -> list[str]:
        """A few words, and then the details."""
        return self._compilation.status()

    def _check_usable(self) -> None:
        if self._closed:
            raise StepError("This step is closed. Build a new one, or call `close()` only after the last call.")
        refuse_outer_autocast()
        if self._ranks is not None:
            self._ranks.rest()
        if self._first_parameter is not None and self._first_parameter.device != self._backend.device:
            raise StepError(
                f"The model is now on {self._first_parameter.device}, but this step was built for "
                f"{self._backend.device}. Move it back, or build a new step."
            )


def warn_of_dropped(micro_batches: int) -> None:
    if micro_batches:
        message = f"The step was closed with {micro_batches} micro-batches pending. Call `flush()` first to apply them."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in internals.submodules(model)]
    try:
        if any(training for _, training in modes):
            model.eval()
        yield
    finally:
        # Through `train`, which a module may override. Parents come first, since they set their children.
        for module, training in modes:
            if module.training != training:
                module.train(training)
