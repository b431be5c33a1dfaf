"""Checkpoints that releases wrote, each with the batches that followed and the weights that those led to.

Run `python -m tests.checkpoints` from a release's checkout, with this folder copied into it, to write that release's.
Use torch 2.9, which cannot read a later torch's sharded folder.
"""

from pathlib import Path

import torch

import stepfn

from ..harness import adamw, count_labels, cross_entropy, masked, seed, sgd, with_batch_norm

FOLDER = Path(__file__).parent
SAVED_AT = 5

CASES = {
    "closed": (adamw, {"clip_norm": 0.5}),
    "open": (sgd, {"accumulate": 3}),
    "counted": (adamw, {"accumulate": 2, "count_fn": count_labels}),
    "sam": (sgd, {"accumulate": 2, "grad_rule": stepfn.sam()}),
    "fp16": (sgd, {"accumulate": 2, "precision": "fp16"}),
}


def noisy(model, x, y):
    return cross_entropy(model, x + torch.rand(x.shape), y)


def build(case, wrap=lambda model: model, compile=False):
    model = wrap(with_batch_norm())
    make_optimizer, options = CASES[case]
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    step = stepfn.make_train_step(model, optimizer, loss_fn=noisy, scheduler=scheduler, compile=compile, **options)
    return step, model


def data(case, rank=0):
    seed(rank)
    return [masked(3 + index % 4, 8) if case == "counted" else masked(8, 4 + index % 4) for index in range(12)]
