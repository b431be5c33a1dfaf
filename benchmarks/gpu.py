"""With a CUDA GPU: runs the contract suite's CUDA cases and the benchmark, and prints a table for the docs.

It needs torch, optree, pytest with xdist and timeout, hypothesis and tabulate; transformers and peft add two workloads.
"""

import argparse
import importlib.util
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from . import gpu_recipes, measure
from .tables import table
from .workloads import LARGE, WORKLOADS

SMALL = (
    "policy",
    "small-mlp",
    "larger-mlp-sam",
    "residual-mlp",
    "small-gpt",
    "small-gpt-eval",
    "small-cnn",
    "resnet-18",
)
NEEDS = {"bert": "transformers", "lora": "peft"}
CHOICES = {**LARGE, **{name: WORKLOADS[name] for name in (*NEEDS, *SMALL)}}
SETTLING_CALLS = 130  # for a graph of each length, and past the check of call 64
WORKERS = max(len(os.sched_getaffinity(0)) - 2, 1)


def run_tests():
    selection = [
        "tests/contract",
        "-k",
        "cuda",
        "--cases=all",
        "-n",
        str(WORKERS),
        "-q",
        "--tb=short",
        "--show-capture=no",
    ]
    return subprocess.run([sys.executable, "-m", "pytest", *selection], cwd=Path(__file__).parents[1]).returncode


def times_of(name, rounds, all_ready, turn):
    """All workloads compile at once, each in its own process, and then take turns to be timed."""
    logging.getLogger("stepfn").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    workload = CHOICES[name]._replace(tolerance=max(CHOICES[name].tolerance, 0.02))  # cuDNN rounds to TF32
    try:
        _, entries = measure.warmed_up(workload, gpu_recipes.applicable(workload), "cuda", cold=False)
        for entry in entries:
            measure.timed(entry, 0, SETTLING_CALLS // workload.accumulate * workload.accumulate)
    finally:
        all_ready.wait()
    with turn:
        measure.take_turns(entries, workload.accumulate, rounds)
    return {entry.name: entry.median for entry in entries}


def run_benchmark(names, rounds):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, found = multiprocessing.get_context("spawn"), {}
    for wave in (names[start : start + WORKERS] for start in range(0, len(names), WORKERS)):
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            shared = manager.Barrier(len(wave)), manager.Lock()
            for name, future in [(name, pool.submit(times_of, name, rounds, *shared)) for name in wave]:
                if future.exception() is None:
                    found[name] = future.result()
                    print(
                        name, {recipe: f"{seconds * 1e3:.3g} ms" for recipe, seconds in found[name].items()}, flush=True
                    )
                else:
                    traceback.print_exception(future.exception())
    return found


def row(name, times):
    peers = {recipe: seconds for recipe, seconds in times.items() if "stepfn" not in recipe}
    by_hand = peers.pop(gpu_recipes.BY_HAND, None)
    fastest = min(peers, key=peers.get)
    return {
        "Workload": name,
        "stepfn ms": f"{times['stepfn'] * 1e3:.3g}",
        "Without graphs ms": f"{times['stepfn, no graphs'] * 1e3:.3g}",
        "Fastest recipe": fastest,
        "Recipe ms": f"{peers[fastest] * 1e3:.3g}",
        "Speed-up": f"{peers[fastest] / times['stepfn']:.2f}",
        "Graph by hand ms": f"{by_hand * 1e3:.3g}" if by_hand else "-",
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--workloads", nargs="+", choices=CHOICES, default=list(CHOICES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    failed = arguments.only != "benchmark" and run_tests()
    if arguments.only != "tests":
        names = [name for name in arguments.workloads if importlib.util.find_spec(NEEDS.get(name, "torch"))]
        for name in set(arguments.workloads) - set(names):
            print(f"{name} is left out, since {NEEDS[name]} is not installed")
        rows = [row(*item) for item in run_benchmark(names, arguments.rounds).items()]
        print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{table(rows)}")
        print(f"\nGeometric mean: {statistics.geometric_mean(float(cells['Speed-up']) for cells in rows):.2f}x")
        failed = failed or len(rows) < len(names)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
