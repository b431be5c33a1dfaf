"""Measuring every recipe on one workload."""

import contextlib
import copy
import dataclasses
import itertools
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch._inductor.utils import fresh_cache

WARM_UP_STEPS = 8
SECONDS_PER_TURN = 0.15
# Enough distinct batches that no model memorises them: a loss near 0 brings slow denormal numbers.
BATCHES = 256


@dataclasses.dataclass
class Entry:
    name: str
    train: Callable
    batches: list
    losses: list[float]
    warm_up_seconds: float
    seconds_per_step: list[float] = dataclasses.field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self):
        return statistics.median(self.seconds_per_step)

    @property
    def spread(self):
        low, _, high = statistics.quantiles(self.seconds_per_step, n=4)
        return (high - low) / self.median

    @property
    def compile_seconds(self):
        return max(0.0, self.warm_up_seconds - WARM_UP_STEPS * self.median)


def measure(workload, recipes, rounds, device, cold):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = workload.model()
    batches = [tuple(tensor.to(device) for tensor in workload.batch()) for _ in range(BATCHES)]
    entries = [
        warm_up(name, recipe, copy.deepcopy(model).to(device), batches, cold) for name, recipe in recipes.items()
    ]
    check_losses(entries)
    steps = max(3, round(SECONDS_PER_TURN / min(timed(entry, 0, 5) for entry in entries)))
    order = random.Random(0)
    for index in range(rounds):
        for entry in order.sample(entries, len(entries)):
            timed(entry, 0, 1)  # refill the caches after another recipe's turn
            entry.seconds_per_step.append(timed(entry, index * steps, steps))
    for entry in entries if device != "xla" else ():  # the profiler does not see XLA's memory
        entry.peak_bytes = peak_bytes(entry)
    return entries


def warm_up(name, recipe, model, batches, cold):
    tuned = not name.startswith(("stepfn", "plain loop"))
    if tuned and batches[0][0].ndim == 4 and not batches[0][0].is_xla:
        model = model.to(memory_format=torch.channels_last)
        batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
    train = recipe(model)
    with fresh_cache() if cold else contextlib.nullcontext():
        start = time.perf_counter()
        losses = [train([batch]).item() for batch in batches[:WARM_UP_STEPS]]
        return Entry(name, train, batches, losses, time.perf_counter() - start)


def check_losses(entries):
    reference = entries[-1]
    for entry in entries:
        message = f"{entry.name} and {reference.name} disagree: {entry.losses} and {reference.losses}"
        torch.testing.assert_close(entry.losses, reference.losses, rtol=1e-3, atol=0, msg=message)


def timed(entry, first, steps):
    batches = [entry.batches[index % BATCHES] for index in range(first, first + steps)]
    start = time.perf_counter()
    entry.train(batches).item()  # waits for the device
    return (time.perf_counter() - start) / steps


def peak_bytes(entry):
    """The most tensor memory that a step holds, beyond what lasts between steps."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        entry.train(entry.batches[:2])
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)
