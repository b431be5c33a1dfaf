import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import stepfn

from ..distributed.ranks import whole_state, wrap
from . import CASES, FOLDER, SAVED_AT, build, data


def write(name, case, kind=None, rank=0):
    batches, (step, model) = data(case, rank), build(case, *([partial(wrap, kind)] if kind else []))
    stopper = stepfn.EarlyStopping(3)
    for args in batches[:SAVED_AT]:
        stopper = stopper.after(step(*args).loss)
    state = step.state_dict()
    folder = Path(f"format-{state['format']}")
    folder.mkdir(exist_ok=True)
    kept = {"batches": batches[SAVED_AT:], "stopper": stopper.state_dict(), "state": None if kind == "fsdp" else state}
    if kind == "fsdp":
        dcp.save({"step": step}, checkpoint_id=folder / "sharded")
    for args in kept["batches"]:
        step(*args)
    stepfn.save({**kept, "expected": whole_state(model)}, folder / f"{name}.pt")


def as_a_rank(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for kind in ("ddp", "fsdp"):
        write(f"{kind}-{rank}", "counted", kind, rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    os.chdir(FOLDER)  # a distributed checkpoint records the path that it was given
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(as_a_rank, (Path(folder, "store").as_uri(),), 2, start_method="fork")
    for case in CASES:
        write(case, case)
