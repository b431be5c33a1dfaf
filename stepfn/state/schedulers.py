"""A scheduler's state as plain data. Its own state dict holds every attribute, other schedulers included."""

from __future__ import annotations

import copy
import inspect
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

# The one key of a dict that stands for an object: with its state, or with `None` if the live one is kept as it is.
HELD = "stepfn.held"


def scheduler_state(scheduler: Any) -> Any:
    return _plain(scheduler.state_dict())


def load_scheduler(scheduler: Any, state: Any) -> None:
    scheduler.load_state_dict(_revived(state, scheduler.state_dict()))


def _plain(node: Any) -> Any:
    if isinstance(node, (Optimizer, nn.Module, partial)) or inspect.isroutine(node):
        return {HELD: None}
    if hasattr(node, "load_state_dict"):
        return {HELD: scheduler_state(node)}
    if type(node) is dict:
        return {key: _plain(value) for key, value in node.items()}
    return type(node)(map(_plain, node)) if type(node) in (list, tuple) else copy.deepcopy(node)


def _revived(saved: Any, live: Any) -> Any:
    if live is not None and hasattr(saved, "load_state_dict"):  # the first release saved the objects themselves
        saved = _plain(saved)
    if type(saved) is dict and HELD in saved:
        if saved[HELD] is not None:
            load_scheduler(live, saved[HELD])
        return live
    if type(saved) is dict and type(live) is dict:
        return {key: _revived(value, live.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(map(_revived, saved, live))
    return saved
