"""A copy of the model that follows it as an exponential moving average."""

from __future__ import annotations

import numbers
from typing import Any, Callable, NamedTuple, Union

import torch
from torch import Tensor, nn

from ..body.average import Move
from ..core import buffers, bulk, internals
from ..core.devices import upload
from ..core.errors import StepError, bad_argument
from ..core.shards import local_part
from ..distributed import plain_names, replicas_of

Decay = Union[float, Callable[[int], float]]
# An accelerator knows which windows it has skipped, and the host asks it only this often.
WINDOWS_AHEAD = 256
FEWEST_ROUNDINGS = 8  # that the rate must span
COPY = "Make it with `copy.deepcopy(model)`."


class Ema(NamedTuple):
    target: nn.Module
    decay: Decay


def ema(target: nn.Module, decay: Decay) -> Ema:
    """For `make_train_step(..., average=)`: after each applied update `target` moves toward the model.

    Args:
        target: Your own copy of the model. Its parameters move by `1 - decay`, and its buffers are copied.
        decay: From 0 to 1, or a pure function that gives it from the number of earlier updates.
    """
    if not isinstance(target, nn.Module):
        raise bad_argument("target", target, "pass a copy of the model, such as `copy.deepcopy(model)`")
    _rate(decay(0) if callable(decay) else decay)
    return Ema(target, decay)


def _rate(decay: Any) -> float:
    number = decay.item() if getattr(decay, "ndim", None) == 0 else decay
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) <= 1:
        raise bad_argument("decay", decay, "use a number from 0 to 1, or a function that returns one")
    return 1 - float(number)


class _Pair(NamedTuple):
    """Where the target and the model hold a tensor. Either may be given another object."""

    own_slots: Any
    own_key: str
    slots: Any
    key: str

    def tensors(self) -> tuple[Any, Any]:
        return self.own_slots[self.own_key], self.slots[self.key]


class Average:
    def __init__(self, average: Ema, model: nn.Module, device: torch.device) -> None:
        self.target, self._decay = average
        self._model, self._ranks = model, replicas_of(self.target)
        self._modules: list[nn.Module] = []
        self._pair_up()
        self.resume_at(0, device)

    def resume_at(self, updates: int, device: torch.device) -> None:
        self.updates = torch.tensor(updates, device=device)
        self._rates, self._first, self._left = torch.empty(0), self.updates, 0

    def rest(self) -> None:
        if self._ranks is not None:
            self._ranks.rest()

    def is_a_copy(self) -> bool:
        """Whether the target is equal to the model, and so holds no average yet."""
        return all(map(torch.equal, *_sides([pair.tensors() for pair in self._params])))

    def next_move(self, params: list[Tensor]) -> Move:
        """Asked for before the update, so that a `decay` that raises, or a changed model, leaves all as it was."""
        self.rest()
        self._pair_up()
        pairs = () if self._is_flattened else map(_Pair.tensors, self._params)
        targets = {id(theirs): own for own, theirs in pairs if _suits_an_update(own, theirs)}
        return Move(self._next_rate(), list(map(targets.get, map(id, params))))

    def _next_rate(self) -> float | Tensor:
        if not callable(self._decay):
            return _rate(self._decay)
        if self.updates.is_cpu:
            return _rate(self._decay(int(self.updates)))
        if not self._left:
            first = int(self.updates)
            rates = torch.tensor([_rate(self._decay(first + ahead)) for ahead in range(WINDOWS_AHEAD)], device="cpu")
            self._rates, self._first, self._left = upload(rates, self.updates.device), self.updates + 0, WINDOWS_AHEAD
        self._left -= 1
        return self._rates.index_select(0, (self.updates - self._first).view(1)).view(())

    def follow(self, move: Move, skipped: Tensor, averaged: bool) -> None:
        """Do what the update has left. If it `averaged`, that is all but the targets of `move`."""
        on_host = internals.is_free_to_read(skipped)
        if on_host and skipped:
            return
        self.rest()
        done = set(map(id, move.targets)) if averaged else ()
        left = [pair for pair in map(_Pair.tensors, self._params) if id(pair[0]) not in done]
        if left:
            with torch.no_grad():
                _lerp_unless(skipped, *_sides(left), move.rate)
        if self._buffers:
            with torch.no_grad():
                bulk.copy_all_unless_(skipped, *_sides(self._buffers_to_copy()))
        self.updates.add_(1 if on_host else ~skipped)

    def _buffers_to_copy(self) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for pair in self._buffers:
            own, theirs = pair.tensors()
            if own is None or theirs is None or own.shape != theirs.shape:  # a cache that has grown, say
                pair.own_slots[pair.own_key] = None if theirs is None else theirs.clone()
            elif buffers.is_writable(own):
                pairs.append((own, theirs))
        return pairs

    def _pair_up(self) -> None:
        modules = internals.submodules(self._model) + internals.submodules(self.target)
        if modules != self._modules:
            (self._params, self._buffers), self._modules = _pairs(self.target, self._model), modules
            self._is_flattened = _share_memory(list(self.target.parameters()))


def check_average(average: Any, model: nn.Module) -> None:
    if not isinstance(average, Ema):
        raise bad_argument("average", average, "pass `stepfn.ema(copy.deepcopy(model), decay)`")
    decay, pairs = average.decay, [pair.tensors() for pair in _pairs(average.target, model)[0]]
    for dtype in {own.dtype for own, theirs in pairs if theirs.requires_grad and own.element_size() < 4}:
        if callable(decay) or 0 < _rate(decay) < FEWEST_ROUNDINGS * torch.finfo(dtype).eps:
            raise StepError(
                f"The average's target is in {dtype}, where its small moves would be rounded away. Make it with "
                "`copy.deepcopy(model).float()`."
            )


def _pairs(target: nn.Module, model: nn.Module) -> tuple[list[_Pair], list[_Pair]]:
    """Those that are averaged, and those that are copied: the buffers, and parameters of whole numbers."""
    (own_params, own_buffers), (params, held) = _places(target), _places(model)
    for own, theirs in ((own_params, params), (own_buffers, held)):
        for name in sorted(own.keys() ^ theirs.keys()):
            raise StepError(f"Only one of the model and the average's target has {name!r}. {COPY}")
    averaged: list[_Pair] = []
    copied = [_Pair(*own_buffers[name], *held[name]) for name in held]
    for name in params:
        pair = _Pair(*own_params[name], *params[name])
        mine, source = pair.tensors()
        _check_pair(name, mine, source)
        (averaged if source.is_floating_point() or source.is_complex() else copied).append(pair)
    return averaged, copied


def _places(model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    plain = plain_names(model)
    owners = {name: name.rpartition(".") for name, _ in model.named_parameters()}
    params = {
        plain(name): (internals.own_parameters(model.get_submodule(path)), key)
        for name, (path, _, key) in owners.items()
    }
    return params, {plain(name): place for name, place in buffers.places(model).items()}


def _check_pair(name: str, own: Any, theirs: Any) -> None:
    if nn.parameter.is_lazy(own) or nn.parameter.is_lazy(theirs):
        raise StepError(f"{name!r} has no values to average yet. Run one forward pass, and then copy the model.")
    if own is theirs and theirs.requires_grad:
        raise StepError(f"The average's target shares the trained parameter {name!r} with the model. {COPY}")
    if own.shape != theirs.shape:
        raise StepError(
            f"{name!r} has the shape {tuple(own.shape)} in the average's target, not {tuple(theirs.shape)}. {COPY}"
        )
    if getattr(own, "placements", None) != getattr(theirs, "placements", None):
        raise StepError(
            f"{name!r} is sharded otherwise in the average's target. Give it the model's `fully_shard` calls."
        )


def _suits_an_update(own: Tensor, theirs: Tensor) -> bool:
    is_wide = own.dtype is theirs.dtype and own.dtype in (torch.float32, torch.float64)
    return is_wide and theirs.requires_grad and own is not theirs


def _share_memory(tensors: list[Tensor]) -> bool:
    """As after `vector_to_parameters`. A compiler takes the tensors that it writes to be separate."""
    plain = [tensor for tensor in tensors if tensor.is_cpu and type(tensor) is nn.Parameter]
    return len({tensor.untyped_storage().data_ptr() for tensor in plain}) < len(plain)


def _sides(pairs: list[tuple[Tensor, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    """As plain tensors of the target's dtype, without those that the two share."""
    pairs = [(local_part(own), local_part(theirs)) for own, theirs in pairs if own is not theirs]
    sources = [theirs if theirs.dtype is own.dtype else theirs.to(own.dtype) for own, theirs in pairs]
    return [own for own, _ in pairs], sources


def _lerp_unless(skipped: Tensor, starts: list[Tensor], ends: list[Tensor], rate: float | Tensor) -> None:
    if internals.is_free_to_read(skipped):  # and so known to be false
        internals.lerp_all_(starts, ends, float(rate))
        return
    weight = ~skipped * rate
    if all(map(bulk.can_fuse, starts, ends)):
        bulk.lerp_all_unless_(skipped, starts, ends, weight.float())
    else:
        for start, end in zip(starts, ends):
            start.lerp_(end, weight.to(start.dtype))
