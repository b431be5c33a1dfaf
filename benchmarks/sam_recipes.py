"""Ways to train with SAM, on top of the same AdamW and clipping."""

from functools import partial

import pytorch_optimizer
import torch
from torch.nn.utils import clip_grad_norm_

import stepfn

from .recipes import CLIP_NORM, LEARNING_RATE, looped, with_stepfn
from .workloads import loss_fn

RHO = 0.05


def wrapper_loop(model, compiled=False, **options):
    params = list(model.parameters())
    optimizer = pytorch_optimizer.SAM(params, partial(torch.optim.AdamW, **options), rho=RHO, lr=LEARNING_RATE)
    compute_loss = torch.compile(loss_fn, dynamic=False) if compiled else loss_fn

    def step(x, y):
        loss = compute_loss(model, x, y)
        loss.backward()
        optimizer.first_step(zero_grad=True)
        compute_loss(model, x, y).backward()
        clip_grad_norm_(params, CLIP_NORM, foreach=True)
        optimizer.second_step(zero_grad=True)
        return loss

    return looped(step)


RECIPES = {
    "stepfn": partial(with_stepfn, grad_rule=stepfn.sam(RHO)),
    "stepfn, compile=False": partial(with_stepfn, grad_rule=stepfn.sam(RHO), compile=False),
    "pytorch_optimizer, fused": partial(wrapper_loop, fused=True),
    "pytorch_optimizer, fused, compiled": partial(wrapper_loop, compiled=True, fused=True),
    "plain loop": wrapper_loop,
}
