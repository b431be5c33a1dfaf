"""FSDP2: every rank has a shard, and FSDP reduces each micro-batch's gradient during backward.

It averages the ranks equally, so each rank's loss is weighted by its share of the count first.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule

from ..body.mean import Mean, at_least_float32, share, weighted
from ..core.counts import Count
from ..core.devices import upload
from ..core.errors import StepError
from ..core.gradients import backward_into, leaves_behind, shielded, take_gradients
from ..parts.replicas import Place, Replicas
from .collectives import in_step, out_of_step

SUMMED = 4  # the most scalars in one sum


class Shards(Replicas):
    why_split = "FSDP runs forward and backward through its own hooks"
    loss_obstacle = "FSDP gathers the weights in Python hooks, between which each block is compiled"
    sharded = True

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        meshes = {_data_groups(group.mesh_info) for module in modules for group in _param_groups(module)}
        if len(meshes) != 1:
            raise StepError("model= is sharded over several meshes, or has no parameter. Give `fully_shard` one mesh.")
        (self._groups,) = meshes
        self.size, self.rank = math.prod(group.size() for group in self._groups), dist.get_rank()
        self.rest()

    def check_owned(self, names: Mapping[Tensor, str]) -> None:
        for param in names.keys() - {entry.sharded_param for entry in _entries(self._modules)}:
            raise StepError(
                f"The parameter {names[param]!r} is not sharded, so its gradient would not be reduced. "
                "Call `fully_shard` on the whole model too, and then build the optimizer."
            )

    def rest(self) -> None:
        for module in self._modules:
            module.reshard()  # a forward pass with no backward leaves the root gathered, and so about to be stale

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.rest()
        try:
            yield
        except BaseException:
            self._abandon_pass()
            raise
        self.rest()

    def sum_(self, tensors: list[Tensor]) -> None:
        sums = self._sum(tensors, [], training=False)
        self._check_kind(sums[-1].item(), training=False)
        for tensor, total in zip(tensors, sums):
            tensor.copy_(total)

    def average_(self, params: list[Tensor]) -> None:
        """Backward has done it."""

    def average(self, mean: Mean, params: list[Tensor], place: Place) -> Mean:
        return mean

    def differentiate(self, loss: Tensor, items: Count, params: list[Tensor], scale: Tensor | None) -> Mean:
        value = at_least_float32(loss.detach())
        mine = weighted(value.double(), items)
        sums = self._sum([mine, torch.zeros_like(mine) + items], self.votes(), training=True)
        total_loss, total = sums[0], sums[1].float()
        if sums.is_cpu or self.route != self.agreed_route:  # reading would wait for an accelerator
            _, counted, votes, squares, kind = sums.tolist()
            self._check_kind(kind, training=True)
            self.count_votes(votes, squares, all_count=sums.is_cpu)
            total = counted if sums.is_cpu else total
        weight = share(items * self.size, total)

        def unless_empty(grad: Tensor) -> Tensor:
            """A rank with nothing to add still takes part, and its gradient may be NaN even at a weight of 0."""
            return grad.masked_fill(items <= 0, 0) if isinstance(items, Tensor) else torch.zeros_like(grad)

        may_be_empty = isinstance(items, Tensor) or not items
        gathered = [getattr(entry, "_unsharded_param", None) for entry in _entries(self._modules) if may_be_empty]
        hooks = [param.register_hook(unless_empty) for param in gathered if param is not None and param.requires_grad]
        try:
            self.backward(loss * (weight if scale is None else weight * scale), params)
        finally:
            grads = take_gradients(params)
            for hook in hooks:
                hook.remove()
        return Mean(share(total_loss, total).to(value.dtype), grads, total)

    def backward(self, loss: Tensor, params: list[Tensor], **keywords: Any) -> None:
        if keywords.get("inputs") is not None:
            raise StepError("inputs= cannot go with FSDP, whose backward makes every gradient. Leave it out.")
        owned = set(params)
        if not owned.isdisjoint(leaves_behind(loss)):
            raise StepError(
                "The loss uses a sharded parameter outside its module's forward, where FSDP does not reduce its "
                "gradient. Compute that term in `forward`, or in a method given to `register_fsdp_forward_method`."
            )
        # The loss may run through any sharded module in the process, such as a discriminator.
        entries = _entries([module for module in _module_state_mapping if isinstance(module, FSDPModule)])
        with shielded([entry.sharded_param for entry in entries if entry.sharded_param not in owned]):
            backward_into(loss, [*params, *(_gathered(entry) for entry in entries)], whole_graph=True, **keywords)
        if any(_has_unreduced_gradient(entry) for entry in entries if entry.sharded_param in owned):
            raise StepError(
                "FSDP left a gradient unreduced. Remove `set_requires_gradient_sync(False)` and "
                "`set_requires_all_reduce(False)`, and compute the loss from what the model returns."
            )

    def _sum(self, scalars: list[Tensor], notes: list[float], training: bool) -> Tensor:
        """The sums of the scalars and of the notes, and last the number of ranks that are training."""
        # With gloo, an all-reduce cannot be mistaken for a peer's all-gather of weights.
        padding = [0] * (SUMMED - len(scalars) - len(notes))  # so that it does not abort on meeting another kind either
        numbers = torch.tensor([*notes, *padding, training], dtype=torch.float64, device="cpu")
        values = torch.cat([torch.stack(scalars).double(), upload(numbers, scalars[0].device)])
        with in_step():
            for group in self._groups:
                dist.all_reduce(values, group=group)
        return values

    def _check_kind(self, ranks_training: float, training: bool) -> None:
        if ranks_training != training * self.size:
            raise out_of_step("some are training while others are in mean_loss")

    def _abandon_pass(self) -> None:
        """Undo what FSDP remembers of a forward or backward pass that raised."""
        for module in self._modules:
            state = module._get_fsdp_state()
            if state._is_root and hasattr(module, "reset_iter_state"):
                module.reset_iter_state()
            elif state._is_root:  # torch 2.9
                state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
                state._comm_ctx.post_forward_order.clear()
            for holder in (state, *_param_groups(module)):
                holder._training_state = type(holder._training_state).IDLE
        for entry in _entries(self._modules):
            take_gradients([entry._unsharded_param] if hasattr(entry, "_unsharded_param") else [])
            if entry.unsharded_accumulated_grad is not None:  # from torch 2.16 it only shows the gradient above
                entry.unsharded_accumulated_grad = None
        self.rest()


def _param_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _entries(modules: list[Any]) -> list[Any]:
    """FSDP's record of each parameter."""
    return list(
        dict.fromkeys(entry for item in modules for group in _param_groups(item) for entry in group.fsdp_params)
    )


def _gathered(entry: Any) -> Any:
    return getattr(entry, "_unsharded_param", entry.sharded_param)


def _has_unreduced_gradient(entry: Any) -> bool:
    whole = _gathered(entry)
    return entry.unsharded_accumulated_grad is not None or (whole is not entry.sharded_param and whole.grad is not None)


def _data_groups(info: Any) -> tuple[Any, ...]:
    """The process groups across which the data differs: one, or two with a mesh that also replicates."""
    dimensions = (info.shard_mesh_dim, info.replicate_mesh_dim)
    return tuple(info.mesh.get_group(dimension) for dimension in dimensions if dimension is not None)
