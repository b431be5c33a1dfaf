"""Functional, composable training steps for PyTorch."""

from . import backends, testing
from .body.links import GradRule, Rule, chain, only, stateful
from .body.norms import global_norm
from .body.stock_rules import clip_adaptively, clip_by_norm, clip_by_value, sam
from .build import make_eval_step, make_manual_step, make_predict_step, make_train_step
from .core.counts import count_tokens
from .core.errors import StepError
from .early_stopping import EarlyStopping
from .parts.hooks import HookEvent, Hooks
from .state.checkpoint import load_sharded, save, save_sharded
from .steps.averaging import ema
from .steps.evaluate import EvalOutput, EvalStep, mean_loss
from .steps.manual import ManualStep, Ops
from .steps.predict import PredictStep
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
    "PredictStep",
    "Rule",
    "StepError",
    "StepOutput",
    "TrainStep",
    "backends",
    "chain",
    "clip_adaptively",
    "clip_by_norm",
    "clip_by_value",
    "count_tokens",
    "ema",
    "global_norm",
    "load_sharded",
    "make_eval_step",
    "make_manual_step",
    "make_predict_step",
    "make_train_step",
    "mean_loss",
    "only",
    "sam",
    "save",
    "save_sharded",
    "stateful",
    "testing",
]
