"""The eval step without a loss."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .evaluate import EvalStep


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """A `loss_fn` whose `aux` is what is wanted."""

    fn: Callable[..., Any] | None
    device: torch.device

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        result = model(*args, **kwargs) if self.fn is None else self.fn(model, *args, **kwargs)
        return torch.zeros((), device=self.device), result


class PredictStep:
    """Call it with one batch. Built by `make_predict_step`."""

    __slots__ = ("__weakref__", "_step")

    def __init__(self, step: EvalStep) -> None:
        self._step = step

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._step(*args, **kwargs).aux

    def explain(self) -> str:
        """Where the step runs, its plan, what is compiled, what is not and why, and what caused each compile."""
        return self._step.explain().replace("EvalStep", "PredictStep", 1)

    def close(self) -> None:
        """Free the compiled graphs. The step cannot be called afterwards."""
        self._step.close()

    def __repr__(self) -> str:
        return self.explain().partition("\n")[0]

    def __enter__(self) -> PredictStep:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
