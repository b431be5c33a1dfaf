"""The checked arguments of `make_train_step`: what to train, whichever backend does it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .counts import CountFn
from .hooks import HookLists
from .losses import Forward
from .rules import GradRule
from .update import Policy


class Recipe(NamedTuple):
    forward: Forward
    optimizer: Any  # as it was passed, for hook events
    optimizers: tuple[Optimizer, ...]
    schedulers: tuple[LRScheduler, ...]
    count_fn: CountFn | None
    grad_rule: GradRule | None
    passes_closure: bool
    hooks: HookLists
    policy: Policy

    @property
    def replays(self) -> bool:
        """Whether a window may have to run again."""
        return self.grad_rule is not None or self.passes_closure
