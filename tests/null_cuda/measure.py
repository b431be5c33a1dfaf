"""What a recipe asks of the null driver, in a process of its own with empty caches."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import stepfn
from benchmarks import models

from . import ROOT, counting

# Between the checks of calls 64 and 512, which wait by design, and long enough for the skip alarm.
WARM_UP, SETTLING, CALLS = 6, 64, 100
# Each gives a model and a batch.
WORKLOADS = {
    "mlp": lambda: (models.mlp(784, 2048, 10), torch.randn(4096, 784), torch.randint(10, (4096,))),
    "resnet": lambda: (models.resnet18(), torch.randn(64, 3, 224, 224), torch.randint(10, (64,))),
    "transformer": lambda: (models.GPT(1000, 256, 512, 8, 12), *torch.randint(1000, (2, 16, 256))),
}


def loss_fn(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def with_stepfn(model, compile):
    optimizer = torch.optim.AdamW(model.parameters())
    return stepfn.make_train_step(model, optimizer, loss_fn=loss_fn, precision="bf16", clip_norm=1.0, compile=compile)


def with_recipe(model):
    params = list(model.parameters())
    optimizer, compiled = torch.optim.AdamW(params, fused=True), torch.compile(loss_fn)

    def step(x, y):
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(model, x, y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def costs_of(make_step, model, batches):
    start = sum(os.times()[:4])  # with finished children: ptxas and gcc
    step = make_step(model)
    for call in range(WARM_UP + SETTLING):
        step(*batches[call % 2])
        if call == WARM_UP - 1:
            seconds = sum(os.times()[:4]) - start
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with counting() as counts:
        for call in range(CALLS):
            step(*batches[call % 2])
    each = {name: count / CALLS for name, count in vars(counts).items()}
    memory = {"MB": torch.cuda.max_memory_allocated() / 1e6, "reserved MB": torch.cuda.memory_reserved() / 1e6}
    return {**each, **memory, "compile s": round(seconds), "compiled": repr(step).endswith(": compiled")}


def measure(workload, recipe):
    """`recipe` is "recipe", or "stepfn", which is measured without CUDA graphs and then with them."""
    with tempfile.TemporaryDirectory() as cache:
        cold = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-m", __spec__.name, workload, recipe]
        output = subprocess.run(
            command, env={**os.environ, **cold}, cwd=ROOT, stdout=subprocess.PIPE, check=True
        ).stdout
        kernels = len(list(Path(cache).rglob("*.cubin")))
    return {name: {**costs, "kernels built": kernels} for name, costs in json.loads(output.splitlines()[-1]).items()}


def main(workload, recipe):
    model, *batch = (part.cuda() for part in WORKLOADS[workload]())
    batches = [batch, [tensor.clone() for tensor in batch]]
    if recipe == "recipe":
        return {"recipe": costs_of(with_recipe, model, batches)}
    modes = {"stepfn": "auto", "graphs": "graphs"}
    return {
        name: costs_of(lambda model, mode=mode: with_stepfn(model, mode), model, batches)
        for name, mode in modes.items()
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
