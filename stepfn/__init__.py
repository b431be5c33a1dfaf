"""Functional, composable training steps for PyTorch."""

from . import backends, testing
from .body.norms import global_norm
from .body.rules import GradRule, sam
from .build import make_eval_step, make_manual_step, make_train_step
from .core.counts import count_tokens
from .core.errors import StepError
from .early_stopping import EarlyStopping
from .parts.hooks import HookEvent, Hooks
from .state.checkpoint import load_sharded, save, save_sharded
from .steps.evaluate import EvalOutput, EvalStep, mean_loss
from .steps.manual import ManualStep, Ops
from .steps.train import StepOutput, TrainStep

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
    "load_sharded",
    "make_eval_step",
    "make_manual_step",
    "make_train_step",
    "mean_loss",
    "sam",
    "save",
    "save_sharded",
    "testing",
]
