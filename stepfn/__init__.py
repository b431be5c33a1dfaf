"""Functional, composable training steps for PyTorch."""

from . import backends, testing
from .checkpoint import save
from .counts import count_tokens
from .early_stopping import EarlyStopping
from .errors import StepError
from .evaluate import EvalOutput, EvalStep, make_eval_step, mean_loss
from .hooks import HookEvent, Hooks
from .manual import ManualStep, Ops, make_manual_step
from .rules import GradRule, sam
from .step import StepOutput, TrainStep
from .train import make_train_step
from .update import global_norm

__all__ = [
    "EarlyStopping",
    "EvalOutput",
    "EvalStep",
    "GradRule",
    "HookEvent",
    "Hooks",
    "ManualStep",
    "Ops",
    "StepError",
    "StepOutput",
    "TrainStep",
    "backends",
    "count_tokens",
    "global_norm",
    "make_eval_step",
    "make_manual_step",
    "make_train_step",
    "mean_loss",
    "sam",
    "save",
    "testing",
]
