"""The recipes of `recipes`, and the same work done through other libraries."""

from functools import partial

import accelerate
import ignite.engine
import lightning_fabric
import torch

from . import recipes
from .recipes import CLIP_NORM, adamw, by_hand, hand_step, loss_of, trainable


def with_fabric(model, workload, compiled=False):
    fabric = lightning_fabric.Fabric(accelerator=next(model.parameters()).device.type, devices=1)
    model, optimizer = fabric.setup(
        torch.compile(model, dynamic=False) if compiled else model, adamw(model, fused=True)
    )

    def update():
        fabric.clip_gradients(model, optimizer, max_norm=CLIP_NORM, error_if_nonfinite=False)
        optimizer.step()

    return hand_step(model, workload, optimizer, loss_of(model, workload, False), update, fabric.backward)


def with_accelerate(model, workload, compiled=False):
    accelerator = accelerate.Accelerator(cpu=next(model.parameters()).is_cpu)
    model, optimizer = accelerator.prepare(model, adamw(model, fused=True))
    params = trainable(model)

    def update():
        accelerator.clip_grad_norm_(params, CLIP_NORM)
        optimizer.step()

    return hand_step(model, workload, optimizer, loss_of(model, workload, compiled), update, accelerator.backward)


class WithIgnite:
    """Its engine owns the loop. Its ready-made trainer cannot clip, and reads the loss back on every step."""

    def __init__(self, model, workload, compiled=False):
        self._step = by_hand(model, workload, compile_loss=compiled, fused=True)

    def run(self, batches):
        return ignite.engine.Engine(lambda engine, batch: self._step(*batch)).run(batches).output


RECIPES = {
    **recipes.RECIPES,
    "Fabric, fused": with_fabric,
    "Fabric, fused, compiled": partial(with_fabric, compiled=True),
    "Accelerate, fused": with_accelerate,
    "Accelerate, fused, compiled": partial(with_accelerate, compiled=True),
    "Ignite, fused": WithIgnite,
    "Ignite, fused, compiled": partial(WithIgnite, compiled=True),
}
