"""Recognising the models that torch.distributed has wrapped. Its private names are used only in this package."""

from __future__ import annotations

from typing import Callable

from torch import Tensor, nn
from torch.optim import Optimizer

from ..core import internals
from ..core.errors import StepError
from ..parts.replicas import Replicas

DDP = "DistributedDataParallel"
FSDP = "FSDPModule"
UNSUPPORTED = {"FullyShardedDataParallel": "FSDP1", "DDP": "`replicate`", "ReplicateModule": "`replicate`"}


def replicas_of(model: nn.Module) -> Replicas | None:
    """The ranks that train `model` together. An unwrapped model has none, even in a process group."""
    kinds = {module: _kinds(module) for module in model.modules()}
    found = {kind for names in kinds.values() for kind in names}
    for kind in found & UNSUPPORTED.keys():
        raise StepError(f"model= uses {UNSUPPORTED[kind]}. Wrap it in DistributedDataParallel, or use `fully_shard`.")
    if {DDP, FSDP} <= found:
        raise StepError("model= has both DistributedDataParallel and `fully_shard` parts. Use one of them throughout.")
    if DDP in found:
        from .ddp import Copies

        return Copies([module for module, names in kinds.items() if DDP in names])
    if FSDP in found:
        from .fsdp import Shards

        return Shards([module for module, names in kinds.items() if FSDP in names])
    return None


def plain_names(model: nn.Module) -> Callable[[str], str]:
    """What takes the parts that `torch.compile` and DDP add out of a name in `model`."""
    modules = model.named_modules(remove_duplicate=False)
    added = {(*path.split("."), "module") if path else ("module",) for path, item in modules if DDP in _kinds(item)}

    def plain(name: str) -> str:
        parts = tuple(name.split("."))
        kept = (part for end, part in enumerate(parts, start=1) if parts[:end] not in added)
        return ".".join(part for part in kept if part != internals.COMPILED_CHILD)

    return plain


def plain_parameters(model: nn.Module) -> dict[str, Tensor]:
    plain_name = plain_names(model)
    return {plain_name(name): param for name, param in model.named_parameters()}


def share_of(optimizer: Optimizer) -> str | None:
    """Which rank's share of the moments a `ZeroRedundancyOptimizer` holds. `None` for any other optimizer."""
    if "ZeroRedundancyOptimizer" not in _kinds(optimizer):
        return None
    return "rank {rank} of {world_size}".format_map(vars(optimizer))


def _kinds(module: object) -> set[str]:
    # By name, since importing these classes takes a second, and not every torch has them.
    bases = type(module).__mro__
    return {kind.__name__ for kind in bases if kind.__module__.startswith(("torch.distributed", "torch.nn.parallel"))}
