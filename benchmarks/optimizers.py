"""Counts the optimizers of timm, pytorch_optimizer and torch whose update compiles, and holds each to its eager run.

An optimizer counts if it is still compiled at the end, made most of its updates so, and ends at the eager weights.
Some amplify rounding, so a drift is allowed that eager shows too when its weights are off in their last digit.
"""

import argparse
import collections
import fnmatch
import logging
import random
import sys
import warnings
from functools import partial
from unittest import mock

import pytorch_optimizer
import timm.optim
import torch
import torch.nn.functional as F
from torch import nn

import stepfn
from stepfn.compiler.inductor import Inductor
from stepfn.compiler.updates import Updates

UPDATES = 30
TOLERANCE = 2e-3  # of the way that the weights have come
RATES = (1e-3, 1.0, 1e3)  # those that find their own step size hardly move with the first


def builders():
    libraries = {
        "timm": (timm.optim.create_optimizer_v2, timm.optim.list_optimizers()),
        "pytorch_optimizer": (pytorch_optimizer.create_optimizer, pytorch_optimizer.get_supported_optimizers()),
        "torch": (from_torch, ("ASGD", "Adafactor", "Rprop")),
    }
    return {
        f"{library}:{name}": partial(made_by, build, name)
        for library, (build, names) in libraries.items()
        for name in names
    }


def made_by(build, name, model, lr):
    return build(model, name, lr=lr, weight_decay=0.01)


def from_torch(model, name, lr, **_):
    return getattr(torch.optim, name)(model.parameters(), lr)


@torch.compiler.disable
def loss_fn(model, x, y):
    """It calls no module, so that only the update is compiled."""
    for layer in model:
        x = F.linear(x, layer.weight, layer.bias).tanh()
    return F.cross_entropy(3 * x, y)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train(build, compile, disturbed=False):
    """How far the weights have moved under a decaying rate, and the step."""
    torch.manual_seed(0)
    random.seed(0)
    model = nn.ModuleList([nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 3, bias=False)])
    batches = [(torch.randn(8, 5), torch.randint(3, (8,))) for _ in range(UPDATES)]
    optimizer, start = build(model), weights_of(model)
    step = stepfn.make_train_step(model, optimizer, loss_fn=loss_fn, compile=compile, clip_norm=0.5)
    for number, batch in enumerate(batches):
        step(*batch)
        for group in optimizer.param_groups:
            group["lr"] = group.get("lr") and group["lr"] * 0.95
        for param in model.parameters() if disturbed else ():
            param.data.mul_(1 + (-1) ** number * torch.finfo().eps)
    return weights_of(model) - start, step


def moving(build):
    """The optimizer at a rate that moves the weights, and how far it does so eagerly."""
    for rate in RATES:
        moved, _ = train(partial(build, lr=rate), False)
        if 1e-4 < moved.norm() < torch.inf:
            return partial(build, lr=rate), moved
    raise ValueError("eagerly, the weights stand still or do not stay finite")


def verdict_on(build):
    try:
        build, expected = moving(build)
    except Exception as error:
        return "cannot run", str(error).partition("\n")[0]
    outcomes, update = [], Updates.update
    with mock.patch.object(Updates, "update", lambda *args: outcomes.append(update(*args)) or outcomes[-1]):
        moved, step = train(build, "auto")
    lines = step.explain().splitlines()
    refusals = [line for line in lines if line.startswith("Not") and "the update" in line]
    compiles, compiled = sum("Compiled the update" in line for line in lines), sum(map(bool, outcomes))

    def drift(other):
        return float((other - expected).norm() / expected.norm())

    detail = f"compiled {compiles}x, for {compiled} of {UPDATES} updates; drift {drift(moved):.0e}"
    if not drift(moved) <= TOLERANCE:
        own = drift(train(build, False, disturbed=True)[0])
        detail += f", and eager's own {own:.0e}"
        if not drift(moved) <= 3 * own:
            return "wrong", detail
    if refusals or 2 * compiled <= UPDATES:
        return "eager", refusals[-1] if refusals else detail
    return "compiles", detail


def interpreted(compiler, module, *examples):
    return lambda: torch.no_grad()(lambda values: module.forward(*values))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm:*' or torch:ASGD")
    parser.add_argument("--kernels", action="store_true", help="generate code, where traced graphs are interpreted")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("stepfn").setLevel(logging.ERROR)
    counts = collections.defaultdict(collections.Counter)
    with mock.patch.object(Inductor, "compile", Inductor.compile if options.kernels else interpreted):
        for name, build in builders().items():
            if any(map(partial(fnmatch.fnmatch, name), options.patterns)):
                verdict, detail = verdict_on(build)
                counts[name.partition(":")[0]][verdict] += 1
                print(f"{name:36}{verdict:12}{detail}", flush=True)
    for library, count in counts.items():
        print(
            f"{library}: {count['compiles']} of {count.total() - count['cannot run']} compile, {count['wrong']} wrong"
        )
    sys.exit(any(count["wrong"] for count in counts.values()))


if __name__ == "__main__":
    main()
