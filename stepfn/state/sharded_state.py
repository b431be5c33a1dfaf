"""A sharded step's state, in a shape that `torch.distributed.checkpoint` can load.

It fills in the keys of a fresh step's state, skips all others in silence, and keeps one rank's copy of whatever is not
sharded. So every shard of a trained parameter has a key at all times, and the rest is one value that all ranks share.
"""

from __future__ import annotations

import collections
import copy
import io
from typing import Any, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..core.errors import misfit, require_keys
from ..core.shards import is_sharded
from ..distributed.collectives import in_step
from .checkpoint import check_format

SECTIONS = ("model", "moments", "grads")


def pack(state: dict[str, Any], optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """`state` is an ordinary one, and is used up. All ranks must call this."""
    packed: dict[str, Any] = {"format": state["format"], "model": dict(state["model"]), "moments": {}, "grads": {}}
    for optimizer, saved in zip(optimizers, state["optimizers"]):
        names = [name for group in saved["parameters"] for name in group]
        owned = [(group, param) for group in optimizer.param_groups for param in group["params"]]
        for name, (group, param) in zip(names, owned):
            if not (param.requires_grad or optimizer.state.get(param)):
                continue
            packed["grads"][name] = torch.zeros_like(param).to("cpu")
            if not optimizer.state.get(param):
                moments = _first_moments(optimizer, group, param)
                packed["moments"].update({f"{name}/{key}": value for key, value in moments.items()})
    for section, name, holder, key in _places(state):
        if is_sharded(holder[key]):
            packed[section][name], holder[key] = holder[key], section
    file = io.BytesIO()
    torch.save(state, file)
    packed["ranks"] = [None] * dist.get_world_size()
    with in_step():
        dist.all_gather_object(packed["ranks"], file.getvalue())
    # An empty dict is neither saved nor loaded by a distributed checkpoint, so it marks only a rank's own file.
    return {**packed, "shards_of": {_this_rank(): {}}}


def unpack(packed: Mapping[str, Any]) -> Any:
    check_format(packed)
    if "ranks" not in packed:
        raise misfit("it is not sharded. Load its weights into the model before `fully_shard`")
    require_keys(packed, (*SECTIONS, "shards_of"), "The state")
    if list(packed["shards_of"]) != [_this_rank()]:
        raise misfit(f"it holds the shards of {', '.join(packed['shards_of'])}. Use torch.distributed.checkpoint")
    ranks = packed["ranks"]
    state = torch.load(io.BytesIO(ranks[dist.get_rank() % len(ranks)]), weights_only=True)
    for section, name, holder, key in _places(state):
        if isinstance(holder[key], str) and holder[key] == section:
            if name not in packed[section]:
                raise misfit(f"{name!r} was not loaded into its {section}. If it is frozen here, unfreeze it to load")
            holder[key] = packed[section][name]
    return state


def _places(state: dict[str, Any]) -> Iterator[tuple[str, str, dict[Any, Any], Any]]:
    """Where a shard may be: its section and name when packed, and the dict and the key that hold it in `state`."""
    for section, holder in (("model", state["model"]), ("grads", state["window"]["grads"] if state["window"] else {})):
        yield from ((section, name, holder, name) for name in holder)
    for part, holder in (("rule", state.get("rule", {})), ("average", state.get("average", {}).get("target", {}))):
        yield from (("moments", f"{part}:{name}", holder, name) for name in holder)
    for saved in state["optimizers"]:
        names = [name for group in saved["parameters"] for name in group]
        for index, moments in saved["state"]["state"].items():
            yield from (("moments", f"{names[index]}/{key}", moments, key) for key in moments)


def _first_moments(optimizer: Optimizer, group: dict[str, Any], param: Tensor) -> Mapping[str, Any]:
    """The sharded state that a first update would create. Only its shapes matter."""
    twin = torch.zeros_like(param, requires_grad=True)
    twin.grad = torch.zeros_like(param)
    probe = object.__new__(type(optimizer))
    hooks: dict[str, Any] = {"_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}
    vars(probe).update(vars(optimizer), **hooks, state=collections.defaultdict(dict))
    probe.param_groups = [{**copy.deepcopy({**group, "params": None}), "params": [twin]}]
    type(optimizer).step(probe)
    return {key: value.detach().to("cpu") for key, value in probe.state[twin].items() if is_sharded(value)}


def _this_rank() -> str:
    return f"rank {dist.get_rank()} of {dist.get_world_size()}"
