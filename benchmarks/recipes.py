"""Ways to train. Each takes a model and returns a function that trains on a list of batches and gives the last loss.

Peers get every tuning that applies to them, and are spared the finite check. stepfn gets its defaults.
"""

from functools import partial

import torch
from torch.nn.utils import clip_grad_norm_

import stepfn

from .workloads import loss_fn

LEARNING_RATE = 1e-3
CLIP_NORM = 1.0


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), options.pop("lr", LEARNING_RATE), **options)


def looped(step):
    def train(batches):
        for x, y in batches:
            loss = step(x, y)
        return loss.detach()

    return train


def with_stepfn(model, **options):
    step = stepfn.make_train_step(model, adamw(model), loss_fn=loss_fn, clip_norm=CLIP_NORM, **options)
    return looped(lambda x, y: step(x, y).loss)


def hand_step(model, optimizer, compile_loss=False, compile_update=False, foreach=True, skip=False):
    params = list(model.parameters())
    compute_loss = torch.compile(loss_fn, dynamic=False) if compile_loss else loss_fn

    def update():
        norm = clip_grad_norm_(params, CLIP_NORM, foreach=foreach)
        if not skip or norm.isfinite():
            optimizer.step()

    update = torch.compile(update, dynamic=False) if compile_update else update

    def step(x, y):
        loss = compute_loss(model, x, y)
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss

    return step


def plain_loop(model, skip=False):
    return looped(hand_step(model, adamw(model), foreach=None, skip=skip))


def fused_loop(model, compiled=False):
    return looped(hand_step(model, adamw(model, fused=True), compile_loss=compiled))


def compiled_optimizer(model):
    optimizer = adamw(model, lr=torch.tensor(LEARNING_RATE))
    return looped(hand_step(model, optimizer, compile_loss=True, compile_update=True))


RECIPES = {
    "stepfn": with_stepfn,
    "stepfn, compile=False": partial(with_stepfn, compile=False),
    "plain loop": plain_loop,
    "plain loop, finite check": partial(plain_loop, skip=True),
    "fused optimizer": fused_loop,
    "torch.compile, fused optimizer": partial(fused_loop, compiled=True),
    "torch.compile, compiled optimizer": compiled_optimizer,
}
