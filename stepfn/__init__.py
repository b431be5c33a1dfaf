"""Functional, composable training steps for PyTorch."""

from . import backends
from .counts import count_tokens
from .early_stopping import EarlyStopping
from .errors import StepError
from .evaluate import EvalOutput, EvalStep, make_eval_step, mean_loss
from .hooks import HookEvent, Hooks
from .step import StepOutput, TrainStep
from .train import make_train_step

__all__ = [
    "EarlyStopping",
    "EvalOutput",
    "EvalStep",
    "HookEvent",
    "Hooks",
    "StepError",
    "StepOutput",
    "TrainStep",
    "backends",
    "count_tokens",
    "make_eval_step",
    "make_train_step",
    "mean_loss",
]
