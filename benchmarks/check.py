"""What checking the programs costs: time in a run of 1,000 calls, and memory beside the eager step's."""

import argparse
import copy
import logging
import math
import statistics
import sys
import time
from unittest import mock

import torch

from stepfn.compiler import captured, updates

from .measure import WARM_UP_STEPS, lasting_bytes, prepare, profile, timed, warm_up
from .recipes import RECIPES
from .tables import table
from .workloads import WORKLOADS

CALLS = 1000
RECHECKS = 2  # of each program in that many calls
SECOND, THIRD = 20, 40  # the calls to which they are brought forward: one is timed, and one profiled


def sooner(calls):
    return SECOND if calls < SECOND else THIRD if calls < THIRD else math.inf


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
    with (
        timing(captured.Captured, "_check", seconds),
        timing(updates.Updates, "_passes", seconds),
        mock.patch.object(captured, "next_check", sooner),
        mock.patch.object(updates, "next_check", sooner),
    ):
        ours = warm_up("stepfn", RECIPES["stepfn"], workload, model, batches, cold=True)
        first = sum(seconds)
        call = statistics.median(timed(ours, index, window) for index in range(0, THIRD - 4 - WARM_UP_STEPS, window))
        later = sum(seconds) - first
        profile(ours, 8, lasting)
    without = ours.warm_up_seconds - first + (CALLS - WARM_UP_STEPS) * call
    cells = {
        "Workload": name,
        "One check, in calls": f"{later / call:.0f}",
        "Added to 1,000 calls": f"{(first + RECHECKS * later) / without:.1%}",
        "Eager peak MB": f"{eager.peak_bytes / 1e6:.3g}",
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
