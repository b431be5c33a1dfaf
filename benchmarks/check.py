"""What checking the programs costs: time in a run of 1,000 calls, and memory beside the eager step's."""

import argparse
import copy
import logging
import statistics
import sys
import time
from unittest import mock

import torch

from stepfn.compiler import captured, updates
from stepfn.compiler.check import FIRST_RECHECK

from .measure import WARM_UP_STEPS, lasting_bytes, prepare, profile, timed, warm_up
from .recipes import RECIPES
from .tables import table
from .workloads import WORKLOADS

CALLS = 1000
CHECKS = 3  # of each program in that many calls


def timing(owner, name, seconds):
    function = getattr(owner, name)

    def timed_function(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - start)
        return result

    return mock.patch.object(owner, name, timed_function)


def row(name):
    workload, seconds = WORKLOADS[name], []
    model, batches = prepare(workload, "cpu")
    lasting, window = lasting_bytes(model, workload), workload.accumulate
    eager = warm_up("stepfn", RECIPES["stepfn, compile=False"], workload, copy.deepcopy(model), batches, cold=False)
    profile(eager, window, lasting)
    with timing(captured.Captured, "_check", seconds), timing(updates.Updates, "_passes", seconds):
        ours = warm_up("stepfn", RECIPES["stepfn"], workload, model, batches, cold=True)
        checking = sum(seconds) * CHECKS
        call = statistics.median(timed(ours, 0, window) for _ in range(5))
    # Up to the window in which the second check falls.
    timed(ours, 0, (FIRST_RECHECK - 1 - WARM_UP_STEPS - 5 * window) // window * window)
    profile(ours, 2 * window, lasting)
    without = ours.warm_up_seconds - checking / CHECKS + (CALLS - WARM_UP_STEPS) * call
    cells = {
        "Workload": name,
        "One check, in calls": f"{checking / CHECKS / call:.0f}",
        "Added to 1,000 calls": f"{checking / without:.1%}",
        "Peak memory / eager step's": f"{ours.peak_bytes / eager.peak_bytes:.2f}",
    }
    print(*cells.values(), file=sys.stderr, flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    logging.getLogger("stepfn").setLevel(logging.ERROR)
    torch.compile(torch.sin)(torch.ones(8))  # starting Inductor would flatter the first row
    print(table(map(row, parser.parse_args().workloads)))


if __name__ == "__main__":
    main()
