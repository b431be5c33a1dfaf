"""The "ipu" entry of a train step's state, as data that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import copy
import random
from typing import Any, Mapping, NamedTuple

from torch import Tensor

from ..core.batches import Batch
from ..core.errors import misfit, require_keys
from ..core.trees import is_plain
from ..parts.streams import check_streams
from .inputs import Outline, Shard
from .mirror import has_moments


class Saved(NamedTuple):
    """The defaults are those of a step that has not run."""

    moments: Mapping[str, Any] | None = None
    device_random: list[int] | None = None
    host_random: Tensor | None = None
    windows_closed: int = 0
    window: tuple[list[Shard], ...] = ()
    outline: Outline | None = None
    example: Batch | None = None


def encode(saved: Saved, settings: Mapping[str, Any]) -> dict[str, Any]:
    window = [[(shard.tensors, shard.items) for shard in call] for call in saved.window]
    example = tuple(saved.example) if window and saved.example and is_plain(tuple(saved.example)) else None
    outline = saved.outline if window else None
    return {**saved._asdict(), "window": window, "example": example, "outline": outline, "settings": dict(settings)}


def decode(state: Mapping[str, Any], settings: Mapping[str, Any]) -> Saved:
    """Raises unless the state fits a step with these settings."""
    if any(has_moments(item["state"]["state"]) for item in state["optimizers"]):
        raise misfit(
            "its optimizer has moments from another backend, which cannot be moved to the IPU. To take only the "
            'weights, call `model.load_state_dict(state["model"])`'
        )
    if "ipu" not in state:
        if state.get("window") is not None:
            raise misfit("it has an open window from another backend. Call `flush()` before saving")
        return Saved(windows_closed=state.get("windows", 0))
    require_keys(state["ipu"], (*Saved._fields, "settings"), "The state's 'ipu' entry")
    entry = copy.deepcopy(state["ipu"])
    _check_entry(entry, settings)
    window = tuple([Shard(*shard) for shard in call] for call in entry["window"])
    example = entry["example"] and Batch(*entry["example"])
    return Saved(**{key: entry[key] for key in Saved._fields})._replace(window=window, example=example)


def _check_entry(entry: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    require_keys(entry["settings"], list(settings), "The state's IPU settings")
    if entry["moments"] is not None:
        require_keys(entry["moments"], ("ipu_state", "ipu_param", "state", "param_groups"), "The state's moments")
    for key, value in settings.items():
        matters = key != "accumulate" or entry["window"]
        if matters and entry["settings"][key] != value:
            raise misfit(f"it was saved with {key}={entry['settings'][key]!r}, and this step has {value!r}")
    check_streams(entry["host_random"], random.getstate())
