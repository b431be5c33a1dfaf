"""Times stepfn beside its peers in interleaved rounds, checks that their losses agree, and prints a table."""

import argparse
import logging
import statistics

import torch
from tabulate import tabulate

from .measure import measure
from .recipes import OURS, RECIPES
from .workloads import WORKLOADS

HEADERS = ("Recipe", "Median µs", "Spread", "Time / stepfn", "Compile s", "Peak MB")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=RECIPES, default=list(RECIPES))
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
        f"{entry.peak_bytes / 1e6:.2f}",
    )


def main():
    arguments = parse_arguments()
    logging.getLogger("stepfn").setLevel(logging.ERROR)
    # The peers share one loss function, and so one cache of compiled versions.
    torch._dynamo.config.recompile_limit = 64
    torch.compile(torch.sin)(torch.ones(8, device=arguments.device))  # so that no recipe pays for starting the compiler
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads")
    names = list(dict.fromkeys(["stepfn", *arguments.peers, "plain loop"]))
    gains = []
    for workload in arguments.workloads:
        entries = measure(WORKLOADS[workload], names, arguments.rounds, arguments.device, cold=not arguments.warm)
        ours, peer = entries[0], min((entry for entry in entries if entry.name not in OURS), key=lambda e: e.median)
        gains.append(peer.median / ours.median)
        print(f"\n{workload}: stepfn runs at {gains[-1]:.2f}x the speed of the fastest peer ({peer.name})\n")
        print(tabulate([row(entry, ours) for entry in entries], HEADERS, "github", disable_numparse=True), flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}x")


if __name__ == "__main__":
    main()
