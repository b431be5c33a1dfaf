"""The part of a step's state that is its own: counters, the loss scale, random streams and an open window."""

from __future__ import annotations

import copy
from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ..body.health import Health, LossScale
from ..body.mean import Mean
from ..core import buffers
from ..core.batches import Batch
from ..core.counts import BY_ROWS, Basis
from ..core.errors import StepError, misfit, require_keys
from ..core.trees import is_plain, map_leaves
from ..distributed import plain_names, plain_parameters
from ..parts.backend import Backend
from ..parts.peculiar import is_private
from ..parts.prologues import only_reads_its_closure
from ..parts.recipe import Recipe, Recorded, Window
from ..parts.replicas import Replicas
from ..parts.streams import Streams, decode_streams, encode_streams

KEYS = ("calls", "windows", "health", "random", "backend", "rank", "window")
WINDOW_KEYS = ("settings", "micro_batches", "loss", "items", "last_loss", "grads", "buffers", "recorded")


class Progress(NamedTuple):
    calls: int
    windows: int
    health: Health
    streams: Streams | None
    window: Window | None
    accumulate: int
    is_resized: bool  # whether the user has set `accumulate` since building the step


def encode(progress: Progress, recipe: Recipe, backend: Backend, replicas: Replicas | None) -> dict[str, Any]:
    health, window = progress.health, progress.window
    return {
        "calls": progress.calls,
        "windows": progress.windows,
        "health": {"streak": health.streak, "alarm": health.alarm, "scale": health.scale and list(health.scale)},
        "random": progress.streams and encode_streams(progress.streams),
        "backend": backend.name,
        "rank": replicas and replicas.rank,
        "world_size": replicas and replicas.size,
        "window": window and _encode_window(window, recipe, progress.accumulate),
        **({"accumulate": progress.accumulate} if progress.is_resized else {}),
    }


def decode(
    state: Mapping[str, Any], recipe: Recipe, backend: Backend, replicas: Replicas | None, health: Health
) -> Progress:
    """Raises unless the state fits. `health` supplies a loss scale if the state has none."""
    if "ipu" in state:
        raise misfit(
            "it is from the IPU, whose optimizer moments no other backend can use. To take only the weights, "
            'call `model.load_state_dict(state["model"])`'
        )
    require_keys(state, KEYS, "The state")
    require_keys(state["health"], Health._fields, "The state's health")
    saved = copied_to(backend.device, state["health"])
    scale = LossScale(*saved["scale"]) if health.scale and saved["scale"] else health.scale
    rank, size = (None, None) if replicas is None else (replicas.rank, replicas.size)
    same_rank, same_device = state["rank"] == rank, state["backend"] == backend.name
    window, accumulate = None, state.get("accumulate", recipe.policy.accumulate)
    if state["window"] is not None:
        if not same_rank:
            raise misfit(f"its open window belongs to rank {state['rank']}")
        if state.get("world_size", size) != size:
            raise misfit(f"its open window is one of {state['world_size']} ranks' parts; save after a `flush()`")
        window = _decode_window(state["window"], state["windows"], recipe, accumulate, backend.device, same_device)
    streams = decode_streams(state["random"], same_device) if same_rank else None
    health = Health(saved["streak"], saved["alarm"], scale)
    return Progress(state["calls"], state["windows"], health, streams, window, accumulate, "accumulate" in state)


def copied_to(device: torch.device | str, tree: Any) -> Any:
    """A tensor that is in it twice is copied once."""
    copies: dict[int, Tensor] = {}

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if torch.nn.parameter.is_lazy(leaf):
                raise StepError("The model has lazy modules with no weights yet. Run a forward pass before saving.")
            if id(leaf) not in copies:
                copies[id(leaf)] = leaf.detach().to(device, copy=True)
            return copies[id(leaf)]
        # A schedule written with numpy leaves its scalars about, which a safe load refuses.
        return leaf.item() if type(leaf).__module__ == "numpy" and leaf.ndim == 0 else copy.deepcopy(leaf)

    return map_leaves(copied, tree)


def _encode_window(window: Window, recipe: Recipe, accumulate: int) -> dict[str, Any]:
    if window.histories or any(map(is_private, recipe.optimizers)):
        raise StepError("The optimizer needs more of the open window than a state can hold. `flush()` first.")
    model, plain_name = recipe.forward.model, plain_names(recipe.forward.model)
    names = {param: name for name, param in plain_parameters(model).items()}
    places = {(id(slots), key): name for name, (slots, key) in buffers.places(model).items()}
    recorded = [[*batch, items, encode_streams(streams), modes] for batch, items, streams, modes in window.recorded]
    if not is_plain(recorded):
        raise StepError(
            "The open window holds its micro-batches for a replay, and they contain objects that "
            "`torch.load(weights_only=True)` would refuse. Save after `flush()`, or pass tensors, lists and dicts."
        )
    return {
        "settings": _settings(recipe, accumulate),
        **({} if accumulate == recipe.policy.accumulate else {"divisor": recipe.policy.accumulate}),
        "micro_batches": window.micro_batches,
        "loss": window.mean.loss,
        "items": window.mean.items,
        "last_loss": window.last_loss,
        "grads": {names[param]: grad for param, grad in window.mean.grads.items()},
        "buffers": {plain_name(places[id(saved.slots), saved.name]): saved.values for saved in window.buffers_before},
        "recorded": recorded,
        **({} if window.basis is BY_ROWS else {"basis": window.basis and list(window.basis)}),
    }


def _decode_window(
    saved: Any, number: int, recipe: Recipe, accumulate: int, device: torch.device, same_device: bool
) -> Window:
    require_keys(saved, WINDOW_KEYS, "The state's window")
    # Release 0.1.0 kept batches for every rule and closure.
    if not recipe.replays and (recipe.grad_rule or any(map(only_reads_its_closure, recipe.optimizers))):
        saved = {**saved, "recorded": [], "settings": {**saved["settings"], "replays": False}}
    settings = _settings(recipe, accumulate)
    if saved["settings"] != settings:
        raise misfit(f"its open window was built with {saved['settings']}, and this step has {settings}")
    if saved["recorded"] and not same_device:
        raise misfit("its open window must be replayed with the random numbers of another kind of device")
    model, plain_name = recipe.forward.model, plain_names(recipe.forward.model)
    params = plain_parameters(model)
    places = {plain_name(name): place for name, place in buffers.places(model).items()}
    require_keys({**params, **places}, [*saved["grads"], *saved["buffers"]], "This step's model")
    values = copied_to(device, {key: saved[key] for key in ("loss", "items", "last_loss", "grads", "buffers")})
    if settings["fp16"]:  # the gradients carry the loss scale over the `accumulate` that their step was built with
        ratio = saved.get("divisor", accumulate) / recipe.policy.accumulate
        values["grads"] = {name: grad * ratio for name, grad in values["grads"].items()}
    before = [(*places[name], tensor) for name, tensor in values["buffers"].items()]
    return Window(
        number,
        Mean(values["loss"], {params[name]: grad for name, grad in values["grads"].items()}, values["items"]),
        saved["micro_batches"],
        values["last_loss"],
        [buffers.SavedBuffer(slots, key, None if old is None else slots[key], old) for slots, key, old in before],
        tuple(_decode_recorded(item, model, device) for item in saved["recorded"]),
        (saved["basis"] and Basis(*copied_to(device, saved["basis"]))) if "basis" in saved else BY_ROWS,
    )


def _decode_recorded(saved: list[Any], model: nn.Module, device: torch.device) -> Recorded:
    args, kwargs, items, streams, modes = saved
    modules = len(list(model.modules()))
    if len(modes) != modules:  # a wrapper such as torch.compile's has come or gone
        if len(set(modes)) > 1:
            raise misfit("its open window has modules in both train and eval mode, and this model is wrapped otherwise")
        modes = modes[:1] * modules
    args, kwargs, items = copied_to(device, [args, kwargs, items])
    return Recorded(Batch(args, kwargs), items, decode_streams(streams, same_device=True), modes)


def _settings(recipe: Recipe, accumulate: int) -> dict[str, Any]:
    """What an open window's contents depend on."""
    return {
        "accumulate": accumulate,
        "fp16": recipe.forward.precision == "fp16",
        "skip_nonfinite": recipe.policy.skip_nonfinite,
        "replays": recipe.replays,
    }
