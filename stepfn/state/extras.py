"""The part of a step's state that only some steps have: a rule's memory, and the average of the weights."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import misfit, require_keys
from .weights import check_weights, load_weights, take_out, weights_of


class Extras(NamedTuple):
    rule: dict[str, Tensor] | None
    target: nn.Module | None
    updates: int  # that the target has followed


def extras_state(extras: Extras, left_out: Mapping[str, str]) -> dict[str, Any]:
    """`left_out` has the fingerprints of the model's frozen parameters. The target's go too, where they are equal."""
    state: dict[str, Any] = {} if extras.rule is None else {"rule": dict(extras.rule)}
    if extras.target is not None:
        weights = weights_of(extras.target)
        frozen = {name: mark for name, mark in take_out(dict(weights), left_out).items() if mark == left_out[name]}
        kept = {name: value for name, value in weights.items() if name not in frozen}
        state["average"] = {"frozen": frozen, "target": kept, "updates": extras.updates}
    return state


def check_extras(extras: Extras, state: Mapping[str, Any]) -> None:
    """A step may have gained either since the state was saved, but dropping one would lose it."""
    for key, what, own in (("rule", "a rule's state", extras.rule), ("average", "an average", extras.target)):
        if key in state and own is None:
            raise misfit(f"it has {what}, and this step has none")
    if extras.rule is not None and "rule" in state:
        if extras.rule.keys() != state["rule"].keys():
            raise misfit("its rule's state has other entries. Use the same rule, and freeze the same parameters")
        check_weights(extras.rule, state["rule"], {}, "rule")
    if extras.target is not None and "average" in state:
        saved = state["average"]
        require_keys(saved, ("target", "frozen", "updates"), "The state's average")
        check_weights(weights_of(extras.target), saved["target"], saved["frozen"], "average")


def load_extras(extras: Extras, state: Mapping[str, Any], start: nn.Module | None) -> int:
    """Returns how many updates the target has followed. Given `start`, it begins again from that module's weights."""
    if extras.target is not None and start is not None:
        load_weights(extras.target, weights_of(start))
    with torch.no_grad():
        for path, values in state.get("rule", {}).items():
            (extras.rule or {})[path].copy_(values)
    if extras.target is None or "average" not in state:
        return 0 if start is not None else int(state["windows"])
    load_weights(extras.target, state["average"]["target"])
    return int(state["average"]["updates"])
