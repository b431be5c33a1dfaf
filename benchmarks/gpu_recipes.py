"""Ways to train on a GPU. Each peer has a fused optimizer, and the last two have CUDA graphs."""

from functools import partial

import torch
from torch.nn.utils import clip_grad_norm_

from .recipes import CLIP_NORM, adamw, by_hand, hand_step, loss_of, trainable, with_stepfn

BY_HAND = "CUDA graph by hand"


def captured_by_hand(model, workload):
    """The whole step as one replay, as torch's manual teaches it: for one shape, and with no accumulation or skip."""
    params = trainable(model)
    optimizer = adamw(model, fused=True, capturable=True)

    def update():
        clip_grad_norm_(params, CLIP_NORM, foreach=True)
        optimizer.step()

    body = hand_step(model, workload, optimizer, loss_of(model, workload, compiled=True), update)
    graph, side, calls, inputs, outputs = torch.cuda.CUDAGraph(), torch.cuda.Stream(), [], [], []

    def step(*batch):
        if len(calls) < 3:
            calls.append(torch.cuda.synchronize())
            with torch.cuda.stream(side):
                loss = body(*batch).detach()
            side.synchronize()
            return loss
        if not inputs:
            inputs.extend(tensor.clone() for tensor in batch)
            with torch.cuda.graph(graph, stream=side):
                outputs.append(body(*inputs).detach())
        for slot, tensor in zip(inputs, batch):
            slot.copy_(tensor)
        graph.replay()
        return outputs[0]

    return step


RECIPES = {
    "stepfn": partial(with_stepfn, compile="graphs"),
    "stepfn, no graphs": with_stepfn,
    "plain loop": by_hand,
    "fused optimizer": partial(by_hand, fused=True),
    "torch.compile, fused optimizer": partial(by_hand, compile_loss=True, fused=True),
    "torch.compile, reduce-overhead": partial(by_hand, compile_loss="reduce-overhead", fused=True),
    BY_HAND: captured_by_hand,
}


def applicable(workload):
    """Inductor's graphs overwrite a gradient that is being accumulated."""
    left_out = {BY_HAND} if workload.varies or workload.sam or workload.accumulate > 1 else set()
    left_out |= {"torch.compile, reduce-overhead"} if workload.accumulate > 1 else set()
    return {name: recipe for name, recipe in RECIPES.items() if name not in left_out}
