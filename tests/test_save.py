import copy
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch

import stepfn

from . import checkpoints
from .harness import CAN_COMPILE, Setup, adamw, assert_close, batch, state_of, with_batch_norm

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork")
FORMAT_1 = Path(__file__).parent / "checkpoints" / "format-1.pt"


def version(number):
    return {"values": torch.full((200_000,), float(number))}


def in_child(work):
    child = os.fork()
    if child == 0:
        try:
            work()
        finally:
            os._exit(0)
    return child


@posix
def test_a_writer_killed_at_any_moment_leaves_a_whole_file(tmp_path):
    path, moments, versions = tmp_path / "state.pt", random.Random(0), [version(0), version(1)]
    stepfn.save(versions[0], path)
    for _ in range(50):
        child = in_child(lambda: [stepfn.save(versions[index % 2], path) for index in range(1, 1000)])
        time.sleep(moments.uniform(0.002, 0.03))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert torch.load(path)["values"].unique().tolist() in ([0], [1])


@posix
def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path):
    import resource

    path, new = tmp_path / "state.pt", version(1)
    stepfn.save(version(0), path)

    def save_with_no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        stepfn.save(new, path)

    os.waitpid(in_child(save_with_no_room), 0)
    assert list(tmp_path.iterdir()) == [path]
    assert torch.load(path)["values"].unique().tolist() == [0]


@posix
def test_saving_keeps_a_link_and_the_files_permissions(tmp_path):
    path, link = tmp_path / "state.pt", tmp_path / "latest.pt"
    path.touch(0o600)
    link.symlink_to(path)
    stepfn.save(version(1), str(link))
    assert (link.is_symlink(), path.stat().st_mode & 0o777, torch.load(path)["values"][0]) == (True, 0o600, 1)


def step_of_the_kept_checkpoint():
    model = with_batch_norm()
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return Setup("cpu", False).train_step(model, optimizer, 2, scheduler=scheduler, grad_rule=stepfn.sam()), model


def test_a_format_1_checkpoint_resumes():
    """It was saved inside a window, with the batches that followed and the weights that they led to."""
    kept = torch.load(FORMAT_1, weights_only=CAN_COMPILE)
    step, model = step_of_the_kept_checkpoint()
    step.load_state_dict(kept["state"])
    assert step.pending == 1
    for args in kept["batches"]:
        step(*args)
    assert_close(state_of(model), kept["expected"])


@pytest.mark.parametrize("case", checkpoints.CASES)
def test_what_the_first_release_saved_resumes(case):
    if case == "fp16" and not CAN_COMPILE:
        pytest.skip("torch 2.0 has no fp16 on the CPU")
    kept = torch.load(checkpoints.FOLDER / "format-1" / f"{case}.pt", weights_only=CAN_COMPILE)
    step, model = checkpoints.build(case, compile="auto")
    step.load_state_dict(kept["state"])
    for args in kept["batches"]:
        step(*args)
    assert_close(state_of(model), kept["expected"], 1e-3 if case == "fp16" else 1e-5)
    assert stepfn.EarlyStopping.from_state_dict(kept["stopper"]).best == kept["stopper"]["best"]


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Like many in the wild, it holds a function and other schedulers."""

    def __init__(self, optimizer):
        self.ramp, self.then = lambda update: (update + 1) / 3, [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)]
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 3:
            return [rate * self.ramp(self.last_epoch) for rate in self.base_lrs]
        self.then[0].step()
        return self.then[0].get_last_lr()


@pytest.mark.filterwarnings("ignore:Detected call of|Seems like")
@pytest.mark.parametrize("as_first_released", [False, True])
def test_a_scheduler_that_holds_others_resumes(tmp_path, as_first_released):
    def build():
        model = with_batch_norm()
        scheduler = WarmUp(adamw(model))
        return Setup("cpu", False).train_step(model, scheduler.optimizer, scheduler=scheduler), scheduler

    def rates(step, scheduler, calls):
        return [(step(*batch()), scheduler.optimizer.param_groups[0]["lr"])[1] for _ in range(calls)]

    first, second = build(), build()
    rates(*first, 4)
    stepfn.save(first[0].state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=CAN_COMPILE)
    if as_first_released:
        state["schedulers"][0]["state"] = copy.deepcopy(first[1].state_dict())
    second[0].load_state_dict(state)
    assert rates(*second, 6) == rates(*first, 6)
