"""Ways to train on an XLA device, as torch_xla's guide teaches them."""

from functools import partial

import torch
import torch_xla
from torch.nn.utils import clip_grad_norm_

from .recipes import CLIP_NORM, adamw, with_stepfn


def lazy_loop(model, workload, compiled=None):
    optimizer, params = adamw(model, capturable=compiled == "step"), list(model.parameters())
    compute_loss = torch.compile(workload.loss_fn, backend="openxla") if compiled == "loss" else workload.loss_fn

    def update(*batch):
        optimizer.zero_grad()
        loss = compute_loss(model, *batch)
        loss.backward()
        clip_grad_norm_(params, CLIP_NORM)
        optimizer.step()
        return loss

    update = torch.compile(update, backend="openxla") if compiled == "step" else update

    def step(*batch):
        loss = update(*batch)
        torch_xla.sync()
        return loss

    return step


RECIPES = {
    "stepfn": with_stepfn,
    "stepfn, compile=False": partial(with_stepfn, compile=False),
    "plain loop": lazy_loop,
    "torch.compile(loss, openxla)": partial(lazy_loop, compiled="loss"),
    "torch.compile(step, openxla)": partial(lazy_loop, compiled="step"),
}
