"""Times stepfn beside its peers in interleaved rounds, checks that their losses agree, and prints a table."""

import argparse
import importlib
import logging
import statistics

import torch
from tabulate import tabulate

from .measure import measure
from .workloads import WORKLOADS

SUITES = {"all": "framework_recipes", "torch": "recipes", "sam": "sam_recipes", "xla": "xla_recipes"}
HEADERS = ("Recipe", "Median µs", "Spread", "Time / stepfn", "Compile s", "Peak MB")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--suite", choices=SUITES, default="all", help="which recipes to compare")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--warm", action="store_true", help="keep the compile cache, instead of compiling from nothing")
    return parser.parse_args()


def row(entry, ours):
    return (
        entry.name,
        f"{entry.median * 1e6:,.0f}",
        f"{entry.spread:.0%}",
        f"{entry.median / ours.median:.2f}",
        f"{entry.compile_seconds:.1f}",
        f"{entry.peak_bytes / 1e6:.2f}" if entry.peak_bytes else "-",
    )


def main():
    arguments = parse_arguments()
    logging.getLogger("stepfn").setLevel(logging.ERROR)
    # The peers share one loss function, and so one cache of compiled versions.
    torch._dynamo.config.recompile_limit = 64
    recipes = importlib.import_module(f"{__package__}.{SUITES[arguments.suite]}").RECIPES
    if arguments.suite == "xla":
        arguments.device = "xla"
    else:
        torch.compile(torch.sin)(torch.ones(8, device=arguments.device))  # so that no recipe pays for starting Inductor
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads")
    gains = []
    for workload in arguments.workloads:
        entries = measure(WORKLOADS[workload], recipes, arguments.rounds, arguments.device, cold=not arguments.warm)
        ours, peer = entries[0], min((entry for entry in entries if "stepfn" not in entry.name), key=lambda e: e.median)
        gains.append(peer.median / ours.median)
        print(f"\n{workload}: stepfn runs at {gains[-1]:.2f}x the speed of the fastest peer ({peer.name})\n")
        print(tabulate([row(entry, ours) for entry in entries], HEADERS, "github", disable_numparse=True), flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}x")


if __name__ == "__main__":
    main()
