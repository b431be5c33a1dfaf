"""Early stopping as an immutable value whose state stays on the device."""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
import sys
from typing import Any, Mapping

import optree
import torch
import torch.distributed as dist
from torch import Tensor

from .backends import xla
from .body.mean import at_least_float32
from .core.errors import StepError, bad_argument, check_choice, check_number, check_positive_int
from .core.trees import leaves_of, map_leaves
from .distributed.collectives import gathered_sum

SETTINGS = ("patience", "mode", "min_delta", "across_ranks")
STATE = ("best", "bad_checks", "improved", "should_stop", "kept")


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class EarlyStopping:
    """Stops on the `patience`-th check in a row that fails to beat `best` by more than `min_delta`.

    With `across_ranks`, each check is of the metric's mean over all processes, so that they stop together.

    Attributes:
        best: The best metric so far; infinite until a finite one is seen.
        bad_checks: Checks since the last improvement.
        improved: Whether the latest check was one.
        should_stop: Whether `bad_checks` has reached `patience`.
    """

    patience: int
    mode: str
    min_delta: float
    across_ranks: bool
    best: Tensor
    bad_checks: Tensor
    improved: Tensor
    should_stop: Tensor

    def __init__(self, patience: int, mode: str = "min", min_delta: float = 0.0, across_ranks: bool = False) -> None:
        check_choice("across_ranks", across_ranks, (False, True))
        check_choice("mode", mode, ("min", "max"))
        vars(self).update(
            patience=check_positive_int("patience", patience),
            mode=mode,
            min_delta=check_number("min_delta", min_delta, zero_allowed=True),
            across_ranks=across_ranks,
            best=torch.tensor(math.inf if mode == "min" else -math.inf, dtype=torch.float32, device="cpu"),
            bad_checks=torch.tensor(0, device="cpu"),
            improved=torch.tensor(False, device="cpu"),
            should_stop=torch.tensor(False, device="cpu"),
            kept=None,
        )

    @property
    def kept(self) -> Any:
        """A copy of `keep` from the best check."""
        kept = vars(self)["kept"]
        # On XLA a model that loads these would share their memory, and a later update would write over it.
        on_xla = [leaf for leaf in leaves_of(kept) if isinstance(leaf, Tensor) and leaf.device.type == "xla"]
        fresh = {id(leaf): torch.where(torch.ones_like(leaf, dtype=torch.bool), leaf, leaf) for leaf in on_xla}
        return copy.deepcopy(kept, fresh) if fresh else kept

    def after(self, metric: float | Tensor, keep: Any = None) -> EarlyStopping:
        """The state after one more check. A non-finite metric never improves.

        Args:
            metric: A number, or a tensor of one element, whose device the state moves to.
            keep: A tree to copy into `kept` if this check is the best, such as `model.state_dict()`.
        """
        value = self._as_tensor(metric)
        value = _mean_over_ranks(value) if self.across_ranks else value
        if value.device == self.best.device:  # rounding `best` could turn a later tie into a gain
            value = value.to(torch.promote_types(value.dtype, self.best.dtype))
        best = self.best.to(value.device, value.dtype)
        gain = best - value if self.mode == "min" else value - best
        improved = value.isfinite() & (gain > self.min_delta)
        bad_checks = (self.bad_checks.to(value.device) + 1) * ~improved
        kept = vars(self)["kept"]
        return self._with(
            best=torch.where(improved, value, best),
            bad_checks=bad_checks,
            improved=improved,
            should_stop=bad_checks >= self.patience,
            kept=kept if keep is None else _select(improved, keep, kept),
        )

    def state_dict(self) -> dict[str, Any]:
        """Settings and state, as plain data for `torch.save`."""
        return dict(vars(self))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], device: str | torch.device | None = None) -> EarlyStopping:
        """The inverse of `state_dict`. Without a `device`, the state moves with the next metric."""
        state = {"across_ranks": False, **state}
        missing = [key for key in SETTINGS + STATE if key not in state]
        if missing:
            raise StepError(f"The state lacks {missing}. Pass what `EarlyStopping.state_dict()` returned.")
        values = {key: state[key] for key in STATE}
        if device is not None:
            values = map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, values)
        return cls(*(state[key] for key in SETTINGS))._with(**values)

    def _with(self, **changes: Any) -> EarlyStopping:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def _as_tensor(self, metric: Any) -> Tensor:
        if isinstance(metric, Tensor) and metric.numel() == 1:
            return at_least_float32(metric.detach().reshape(()))
        if hasattr(metric, "__array_interface__") and metric.size == 1:
            metric = metric.item()
        if not isinstance(metric, numbers.Real):
            raise bad_argument("metric", metric, "pass one number or a 0-d tensor, such as `mean_loss(...)`")
        dtype = torch.float64 if self.best.device.type == "cpu" else self.best.dtype
        return torch.tensor(float(metric), dtype=dtype).to(self.best.device)


def _mean_over_ranks(value: Tensor) -> Tensor:
    """The mean of a scalar over all processes, of which there may be just one."""
    if dist.is_available() and dist.is_initialized():
        served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]  # "cpu:gloo,cuda:nccl"
        sent = value if value.device.type in served else value.to(served[0])
        return (gathered_sum(sent) / dist.get_world_size()).to(value.device)
    if "torch_xla" in sys.modules:
        backend = xla()
        replicas = backend.replicas()
        if replicas is not None:
            total = value.to(backend.device, torch.float32, copy=True)
            replicas.sum_([total])
            return total / replicas.size
    return value


def _select(improved: Tensor, keep: Any, kept: Any) -> Any:
    """A copy of `keep` if `improved` or if nothing is kept yet, else `kept`."""
    if kept is None:
        return _copy(keep)
    pairs = list(zip(leaves_of(keep), leaves_of(kept)))
    on_device = improved.device.type != "cpu" and optree.tree_structure(keep) == optree.tree_structure(kept)
    if not (on_device and all(_selectable(new, old, improved.device) for new, old in pairs)):
        return _copy(keep) if improved else kept
    chosen = {
        id(new): torch.where(improved, new.detach(), old.to(new.device))
        for new, old in pairs
        if isinstance(new, Tensor)
    }
    return copy.deepcopy(keep, chosen)


def _copy(tree: Any) -> Any:
    # A deep copy keeps tied weights tied, and a state dict's version marks. It cannot detach, so that comes first.
    with_history = [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]
    return copy.deepcopy(tree, {id(leaf): leaf.detach().clone() for leaf in with_history})


def _selectable(new: Any, old: Any, device: torch.device) -> bool:
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return new.device == device and (new.shape, new.dtype) == (old.shape, old.dtype)
    return isinstance(new, (str, numbers.Number)) and type(new) is type(old) and bool(new == old)


def _flatten(stopper: EarlyStopping) -> tuple[list[Any], tuple[Any, ...], tuple[str, ...]]:
    return [vars(stopper)[key] for key in STATE], tuple(getattr(stopper, key) for key in SETTINGS), STATE


def _unflatten(settings: Any, state: Any) -> EarlyStopping:
    return EarlyStopping(*settings)._with(**dict(zip(STATE, state)))


# optree has no public name for the namespace that a plain `tree_map` looks in.
optree.register_pytree_node(
    EarlyStopping,  # type: ignore[arg-type]
    _flatten,  # type: ignore[arg-type]
    _unflatten,  # type: ignore[arg-type]
    namespace=vars(optree.registry)["__GLOBAL_NAMESPACE"],
)
