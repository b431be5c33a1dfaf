"""A module's part of a state: its state dict under plain names, with fingerprints in place of what is left out."""

from __future__ import annotations

import hashlib
from typing import Any, Collection, Mapping

import torch
from torch import Tensor, nn

from ..core import internals
from ..core.errors import StepError, misfit, require_keys
from ..core.shards import is_sharded
from ..distributed import plain_names


def weights_of(model: nn.Module) -> dict[str, Any]:
    """It shares the model's tensors. Tied weights are one object, and so are copied and stored once."""
    state, plain_name = model.state_dict(), plain_names(model)
    first: dict[Tensor, Any] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if _has_a_shape(state.get(name)) and state[name].shape == param.shape:  # a hook may have made something else
            state[name] = first.setdefault(param, state[name])
    return {plain_name(key): value for key, value in state.items()}


def frozen_names(model: nn.Module, trained: Collection[Tensor]) -> set[str]:
    plain_name, params = plain_names(model), model.named_parameters(remove_duplicate=False)
    return {plain_name(name) for name, param in params if not (param.requires_grad or param in trained)}


def take_out(weights: dict[str, Any], names: Collection[str]) -> dict[str, str]:
    """Returns their fingerprints."""
    return {
        name: _fingerprint(weights.pop(name)) for name in list(weights) if name in names and _has_bytes(weights[name])
    }


def check_weights(ours: Mapping[str, Any], theirs: Any, frozen: Mapping[str, str], what: str) -> None:
    require_keys(theirs, [key for key in ours if key not in frozen], f"The state's {what}")
    unknown = [key for key in (*theirs, *frozen) if key not in ours]
    if unknown:
        raise misfit(f"its {what} has the unknown keys {unknown}")
    for key, value in ours.items():
        if key in frozen:
            if not _has_bytes(value) or _fingerprint(value) != frozen[key]:
                raise StepError(
                    f"The state leaves out the frozen {key!r}, and this {what} has other values there, or another "
                    "dtype. Load the weights that it was trained on first."
                )
        elif _has_a_shape(value) and getattr(theirs[key], "shape", None) != value.shape:
            raise misfit(f"its {key!r} does not have the shape {tuple(value.shape)}")


def load_weights(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """What `saved` lacks stays as it is."""
    weights, plain_name = model.state_dict(), plain_names(model)  # for its keys and its version marks
    for key, value in weights.items():
        weights[key] = saved.get(plain_name(key), value)
    model.load_state_dict(weights)


def _has_a_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _has_bytes(value: Any) -> bool:
    return is_sharded(value) or (type(value) is Tensor and value.layout == torch.strided and not value.is_quantized)


def _fingerprint(tensor: Any) -> str:
    """The same for any device, layout or sharding."""
    dense = (tensor.full_tensor() if is_sharded(tensor) else tensor).detach().cpu().contiguous()
    digest = hashlib.sha256(f"{dense.dtype} {tuple(dense.shape)}".encode())
    digest.update(internals.bytes_of(dense))
    return digest.hexdigest()[:32]
