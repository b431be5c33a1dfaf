"""The recipes of `recipes`, and the same work done through other libraries."""

from functools import partial

import accelerate
import ignite.engine
import lightning_fabric
import torch

from . import recipes
from .recipes import CLIP_NORM, adamw, hand_step, looped
from .workloads import loss_fn


def with_fabric(model, compiled=False):
    fabric = lightning_fabric.Fabric(accelerator=next(model.parameters()).device.type, devices=1)
    model, optimizer = fabric.setup(
        torch.compile(model, dynamic=False) if compiled else model, adamw(model, fused=True)
    )

    def step(x, y):
        loss = loss_fn(model, x, y)
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=CLIP_NORM, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return looped(step)


def with_accelerate(model, compiled=False):
    accelerator = accelerate.Accelerator(cpu=next(model.parameters()).is_cpu)
    model, optimizer = accelerator.prepare(model, adamw(model, fused=True))
    params = list(model.parameters())
    compute_loss = torch.compile(loss_fn, dynamic=False) if compiled else loss_fn

    def step(x, y):
        loss = compute_loss(model, x, y)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(params, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return looped(step)


def with_ignite(model, compiled=False):
    # Its ready-made trainer cannot clip, and reads the loss back on every step.
    step = hand_step(model, adamw(model, fused=True), compile_loss=compiled)

    def train(batches):
        return ignite.engine.Engine(lambda engine, batch: step(*batch)).run(batches).output.detach()

    return train


RECIPES = {
    **recipes.RECIPES,
    "Fabric, fused": with_fabric,
    "Fabric, fused, compiled": partial(with_fabric, compiled=True),
    "Accelerate, fused": with_accelerate,
    "Accelerate, fused, compiled": partial(with_accelerate, compiled=True),
    "Ignite, fused": with_ignite,
    "Ignite, fused, compiled": partial(with_ignite, compiled=True),
}
