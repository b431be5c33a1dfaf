"""Wrapping a model, and sharing data out among the two ranks."""

import optree
import pytest
import torch
import torch.distributed as dist
from torch import nn

from ..harness import state_of

both_wrappers = pytest.mark.parametrize("kind", ["ddp", "fsdp"])
both_modes = pytest.mark.parametrize("compile", [False, "auto"])


def wrap(kind, model, group=None, **options):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, process_group=group, **options)
    from torch.distributed.fsdp import fully_shard

    mesh = options.pop("mesh", None) or dist.DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
    for module in (next(model.children()), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def whole(tree):
    return optree.tree_map(lambda leaf: leaf.full_tensor() if hasattr(leaf, "full_tensor") else leaf, tree)


def whole_state(model, optimizer=None):
    return whole(state_of(getattr(model, "module", model), optimizer))


def mine(pair):
    return pair[dist.get_rank()]


def joined(*parts):
    return tuple(map(torch.cat, zip(*parts)))


def on_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values
