"""The part of a step's state that is the user's objects, and writing a state to disk."""

from __future__ import annotations

import contextlib
import copy
import os
import types
from pathlib import Path
from typing import Any, Collection, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.errors import StepError, bad_argument, misfit, require_keys
from ..distributed import plain_parameters, share_of
from ..parts.peculiar import inner_optimizers
from ..parts.recipe import Recipe
from .files import write_atomically
from .schedulers import load_scheduler, scheduler_state
from .weights import check_weights, frozen_names, load_weights, take_out, weights_of

FORMAT = 2


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """`torch.save`, made atomic and durable: after a crash or a full disk, `path` is the old file or the new, whole."""
    write_atomically(path, lambda file: torch.save(state, file))


def save_sharded(state: dict[str, Any], folder: str | os.PathLike[str]) -> None:
    """`torch.distributed.checkpoint.save`, made atomic and durable as `save` is. All ranks call it.

    Args:
        state: Such as `{"step": step, "epoch": 3}`.
    """
    from .folders import save_folder

    save_folder(_checked(state), Path(folder))


def load_sharded(state: dict[str, Any], folder: str | os.PathLike[str]) -> None:
    """Fill in `state` as `torch.distributed.checkpoint.load` does, but run no code from `folder`. All ranks call it."""
    from .folders import load_folder

    load_folder(_checked(state), Path(folder))


def _checked(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict):
        raise bad_argument("state", state, 'pass a dict, such as `{"step": step}`')
    return state


def objects_state(recipe: Recipe, trained: Collection[Tensor] = (), frozen: bool = True) -> dict[str, Any]:
    """The model, the optimizers and the schedulers. Like their own state dicts, it shares their tensors."""
    params = plain_parameters(recipe.forward.model)
    since_frozen = [name for name, param in params.items() if not param.requires_grad and param in trained]
    names = {id(param): name for name, param in params.items()}
    weights = weights_of(recipe.forward.model)
    return {
        "format": FORMAT,
        **({} if frozen else {"frozen": take_out(weights, frozen_names(recipe.forward.model, trained))}),
        **({"once_trained": since_frozen} if since_frozen else {}),
        "model": weights,
        "optimizers": [_optimizer_state(optimizer, names) for optimizer in recipe.optimizers],
        "schedulers": [
            {"class": type(scheduler).__name__, "state": scheduler_state(scheduler)} for scheduler in recipe.schedulers
        ],
    }


def once_trained(recipe: Recipe, state: Mapping[str, Any]) -> list[Tensor]:
    params = plain_parameters(recipe.forward.model)
    return [params[name] for name in state.get("once_trained", ()) if name in params]


def check_format(state: Any) -> None:
    require_keys(state, ("format",), "The state")
    if state["format"] not in range(1, FORMAT + 1):
        raise StepError(
            f"The state has format {state['format']!r}, and this stepfn reads 1 to {FORMAT}. Upgrade stepfn."
        )


def check_objects(recipe: Recipe, state: Any) -> None:
    """Raise unless `load_objects` will take `state` whole."""
    check_format(state)
    if "shards_of" in state:
        raise misfit('it is sharded. To take only the weights, load its "model" with torch.distributed.checkpoint')
    require_keys(state, ("model", "optimizers", "schedulers"), "The state")
    ours = objects_state(recipe)
    check_weights(ours["model"], state["model"], state.get("frozen", {}), "model")
    for part, keys in (("optimizers", ("class", "parameters")), ("schedulers", ("class",))):
        for item in state[part]:
            require_keys(item, (*keys, "state"), f"One of the state's {part}")
        expected, found = ([[item[key] for key in keys] for item in source[part]] for source in (ours, state))
        if found != expected:
            raise misfit(f"its {part} are {found}, and this step's are {expected}")
    for item, own in zip(state["optimizers"], ours["optimizers"]):
        require_keys(item["state"], list(own["state"]), "An optimizer's state")
        if item.get("entries", _entries(item["state"])) != _entries(item["state"]):
            raise misfit(
                "an optimizer's moments are missing, as they are when torch.distributed.checkpoint fills in the "
                "state of a fresh step that is not sharded. Use stepfn.save and torch.load for such a step"
            )


def load_objects(recipe: Recipe, state: Mapping[str, Any]) -> None:
    """All or nothing: an optimizer may find a fault that `check_objects` cannot, so the model comes last."""
    before = objects_state(recipe)
    try:
        _load_optimizers(recipe, state)
    except Exception as error:
        with contextlib.suppress(ValueError):  # a wrapper may refuse its own state from before its first step
            _load_optimizers(recipe, before)
        raise misfit(f"an optimizer or a scheduler refused it ({error!r})") from error
    load_weights(recipe.forward.model, state["model"])


def _load_optimizers(recipe: Recipe, state: Mapping[str, Any]) -> None:
    # torch would go on to update the very tensors that it is given.
    for optimizer, saved in zip(recipe.optimizers, copy.deepcopy(state["optimizers"])):
        _own_method(optimizer, "load_state_dict")(saved["state"])
        for name, inner in _wrapped(optimizer).items():
            inner.load_state_dict(saved["wrapped"][name])
            if "param_groups" in vars(optimizer) and not share_of(optimizer):  # loading replaced the list they shared
                optimizer.param_groups = inner.param_groups
    for scheduler, saved in zip(recipe.schedulers, copy.deepcopy(state["schedulers"])):
        load_scheduler(scheduler, saved["state"])


def _optimizer_state(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    state, share = _own_method(optimizer, "state_dict")(), share_of(optimizer)
    kind = " around ".join(type(item).__name__ for item in (optimizer, *inner_optimizers(optimizer).values()))
    return {
        "class": f"{kind}, {share}" if share else kind,
        "parameters": [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups],
        "state": state,
        "entries": _entries(state),
        "wrapped": {name: inner.state_dict() for name, inner in _wrapped(optimizer).items()},
    }


def _own_method(optimizer: Optimizer, name: str) -> Any:
    """ZeRO's state dict needs a collective, and the optimizer inside it has this rank's moments, so it gets torch's."""
    if not hasattr(optimizer, name):
        raise StepError(
            f"{type(optimizer).__name__} has no `{name}`, so the step cannot be saved or loaded. Give it one."
        )
    return types.MethodType(getattr(Optimizer, name), optimizer) if share_of(optimizer) else getattr(optimizer, name)


def _entries(optimizer_state: Mapping[str, Any]) -> int:
    return len(optimizer_state.get("state", ()))


def _wrapped(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Optimizers inside a wrapper such as SAM's, whose moments its own state dict may leave out."""
    own = getattr(optimizer, "state", None)
    return {name: inner for name, inner in inner_optimizers(optimizer).items() if inner.state is not own}
