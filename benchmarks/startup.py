"""Times the first calls of a new process, from an empty cache and then from the one that this leaves."""

import argparse
import importlib
import logging
import os
import subprocess
import sys
import tempfile

from .measure import prepare, warm_up
from .recipes import RECIPES
from .tables import table
from .workloads import WORKLOADS

COMPARED = {"stepfn": "stepfn", "Compiled peer": "torch.compile, fused optimizer"}


def foreign_workloads():
    return importlib.import_module(f"{__package__}.foreign").WORKLOADS  # importing their packages takes a while


def first_calls(name, recipe):
    logging.getLogger("stepfn").setLevel(logging.ERROR)
    workload = WORKLOADS.get(name) or foreign_workloads()[name]
    return warm_up(recipe, RECIPES[recipe], workload, *prepare(workload, "cpu"), cold=False).warm_up_seconds


def in_a_new_process(name, recipe, folder):
    # torch keeps its precompiled headers in the temporary folder, whatever the cache's own setting says.
    environment = {**os.environ, "TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
    command = [sys.executable, "-m", __spec__.name, "--workloads", name, "--here", recipe]
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def row(name):
    cells = {"Workload": name}
    for label, recipe in COMPARED.items():
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                cells[f"{label}, {cache} s"] = f"{in_a_new_process(name, recipe, folder):.1f}"
    print(*cells.values(), file=sys.stderr, flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), help="the foreign suite's too")
    parser.add_argument("--here", choices=RECIPES, help="time this recipe on the first workload, in this process")
    arguments = parser.parse_args()
    print(
        first_calls(arguments.workloads[0], arguments.here) if arguments.here else table(map(row, arguments.workloads))
    )


if __name__ == "__main__":
    main()
