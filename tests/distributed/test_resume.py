import copy
import os
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import stepfn
from stepfn import StepError

from .. import checkpoints
from ..harness import adamw, assert_close, assert_identical, batch, cross_entropy, mlp, seed, with_dropout
from .ranks import both_modes, both_wrappers, joined, mine, on_both, whole_state, wrap


def build(model, accumulate=3, **options):
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    options = {"accumulate": accumulate, "loss_fn": cross_entropy, "scheduler": scheduler, **options}
    return stepfn.make_train_step(model, optimizer, **options), model, optimizer


def save(kind, step, path):
    if kind == "ddp":
        stepfn.save(step.state_dict(), f"{path}-{dist.get_rank()}.pt")
    else:
        stepfn.save_sharded({"step": step}, path)


def load(kind, step, path):
    if kind == "ddp":
        step.load_state_dict(torch.load(f"{path}-{dist.get_rank()}.pt", weights_only=True))
    else:
        stepfn.load_sharded({"step": step}, path)


@both_wrappers
@both_modes
@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"grad_rule": stepfn.sam()}], ids=["fp16", "sam"])
def test_each_rank_resumes_exactly_from_any_place_in_a_window(kind, compile, options, tmp_path):
    step, model, optimizer = build(wrap(kind, with_dropout()), compile=compile, **options)
    seed(1 + dist.get_rank())
    data, places = [batch(mine((4, 7))) for _ in range(9)], (1, 3, 5)
    for place, args in enumerate(data):
        if place in places:
            save(kind, step, tmp_path / str(place))
        step(*args)
    expected = whole_state(model, optimizer), torch.rand(1)
    for place in places:
        seed(place)
        step, model, optimizer = build(wrap(kind, with_dropout()), compile=compile, **options)
        load(kind, step, tmp_path / str(place))
        for args in data[place:]:
            step(*args)
        assert_identical((whole_state(model, optimizer), torch.rand(1)), expected)


def test_a_state_moves_between_ddp_and_bare_models_but_not_an_open_window():
    pairs = [(batch(3), batch(6)) for _ in range(4)]
    wrapped, model, optimizer = build(wrap("ddp", mlp()), 1)
    bare, bare_model, bare_optimizer = build(mlp(), 1)
    wrapped(*mine(pairs[0]))
    stream = torch.get_rng_state()
    state = wrapped.state_dict()
    seed(5)
    bare.load_state_dict(state)
    assert not torch.equal(torch.get_rng_state(), stream)
    bare(*joined(*pairs[1])), wrapped(*mine(pairs[1]))
    assert_close(whole_state(bare_model, bare_optimizer), whole_state(model, optimizer))
    bare(*joined(*pairs[2]))
    wrapped.load_state_dict(bare.state_dict())
    assert_identical(whole_state(model, optimizer), whole_state(bare_model, bare_optimizer))

    step, _, _ = build(model)
    step(*mine(pairs[3]))
    with pytest.raises(StepError, match="open window"):
        build(mlp())[0].load_state_dict(step.state_dict())
    with pytest.raises(StepError, match="4 ranks"):
        step.load_state_dict({**step.state_dict(), "world_size": 4})


@pytest.mark.parametrize("open_window", [False, True])
def test_a_sharded_state_loads_at_another_world_size_between_windows(open_window, tmp_path):
    start, pairs, rank = mlp(), [(batch(3), batch(6)) for _ in range(8)], dist.get_rank()
    step, model, optimizer = build(wrap("fsdp", copy.deepcopy(start)), 2)
    for pair in pairs[: 4 + open_window]:
        step(*mine(pair))
    dcp.save({"step": step}, checkpoint_id=tmp_path / "two")
    for pair in pairs[4 + open_window :]:
        step(*mine(pair))
    expected = whole_state(model, optimizer)

    dist.destroy_process_group()
    if rank == 0:
        dist.init_process_group("gloo", init_method=(tmp_path / "one").as_uri(), rank=0, world_size=1)
        step, model, optimizer = build(wrap("fsdp", mlp()), 2)
        if open_window:
            with pytest.raises(StepError, match="open window"):
                dcp.load({"step": step}, checkpoint_id=tmp_path / "two")
        else:
            dcp.load({"step": step}, checkpoint_id=tmp_path / "two")
            for pair in pairs[4:6]:
                step(*joined(*pair))
            dcp.save({"step": step}, checkpoint_id=tmp_path / "back")
        dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=(tmp_path / "again").as_uri(), rank=rank, world_size=2)
    if not open_window:
        step, model, optimizer = build(wrap("fsdp", mlp()), 1)
        dcp.load({"step": step}, checkpoint_id=tmp_path / "back")
        step(*joined(*map(mine, pairs[6:])))
        assert_close(whole_state(model, optimizer), expected)


def test_a_file_of_shards_loads_only_on_its_own_rank(tmp_path):
    step, model, optimizer = build(wrap("fsdp", mlp()), 1)
    step(*batch())
    stepfn.save(step.state_dict(), tmp_path / f"{dist.get_rank()}.pt")
    expected = whole_state(model, optimizer)
    step(*batch())
    own, other = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in mine(((0, 1), (1, 0))))
    with pytest.raises(StepError, match="shards of rank"):
        step.load_state_dict(other)
    with pytest.raises(StepError, match="it is sharded"):
        build(mlp())[0].load_state_dict(own)
    with pytest.raises(StepError, match="not sharded"):
        step.load_state_dict(build(mlp())[0].state_dict())
    step.load_state_dict(own)
    assert_identical(whole_state(model, optimizer), expected)


def test_a_distributed_checkpoint_cannot_lose_an_unsharded_steps_moments(tmp_path):
    step, _, _ = build(wrap("ddp", mlp()), 1)
    step(*batch())
    dcp.save({"step": step}, checkpoint_id=tmp_path)
    with pytest.raises(StepError, match="moments are missing"):
        dcp.load({"step": build(wrap("ddp", mlp()), 1)[0]}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("apart", [1, 61, 32**2, 10**9])
def test_ranks_that_load_different_saves_are_refused(apart):
    step, model, _ = build(wrap("ddp", mlp()), 1)
    step(*batch())
    step.load_state_dict({**step.state_dict(), "windows": 1 + mine((0, apart))})
    before = whole_state(model)
    with pytest.raises(StepError, match="same save"):
        step(*batch())
    assert_identical(whole_state(model), before)


def test_a_zero_redundancy_optimizer_resumes_on_its_own_rank():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def fresh():
        model = wrap("ddp", mlp())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return stepfn.make_train_step(model, optimizer, loss_fn=cross_entropy, scheduler=scheduler), model

    (step, model), (resumed, twin), data = fresh(), fresh(), [batch(mine((4, 7))) for _ in range(6)]
    for args in data[:3]:
        step(*args)
    state = step.state_dict()
    with pytest.raises(StepError, match="rank 1 of 2"):
        resumed.load_state_dict(on_both(state)[1 - dist.get_rank()])
    resumed.load_state_dict(state)
    for args in data[3:]:
        step(*args), resumed(*args)
    assert_identical(whole_state(twin), whole_state(model))


def test_frozen_parameters_take_no_room_for_moments_and_lose_none(tmp_path):
    def frozen():
        model = mlp()
        model[0].requires_grad_(False)
        return build(wrap("fsdp", model), 1)[0]

    assert {name[0] for section in ("grads", "moments") for name in frozen().state_dict()[section]} == {"2"}
    step = build(wrap("fsdp", mlp()), 1)[0]
    step(*batch())
    save("fsdp", step, tmp_path)
    with pytest.raises(StepError, match="unfreeze"):
        load("fsdp", frozen(), tmp_path)


def test_a_sharded_save_leaves_a_whole_checkpoint_at_every_moment(tmp_path):
    step, model, optimizer = build(wrap("fsdp", mlp()), 1)
    folder, states = tmp_path / "run", []
    for epoch in range(2):
        step(*batch())
        states.append(whole_state(model, optimizer))
        if epoch == 0:
            dcp.save({"step": step, "epoch": epoch}, checkpoint_id=folder)
    moments, fsync = [], os.fsync

    def as_if_killed(descriptor):
        if dist.get_rank() == 0:
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        fsync(descriptor)

    with mock.patch("os.fsync", as_if_killed):
        stepfn.save_sharded({"step": step, "epoch": 1}, folder)
    epochs = []
    for moment in (*on_both(moments)[0], folder):
        step, model, optimizer = build(wrap("fsdp", mlp()), 1)
        stepfn.load_sharded(state := {"step": step, "epoch": None}, moment)
        assert_identical(whole_state(model, optimizer), states[state["epoch"]])
        epochs.append(state["epoch"])
    assert (epochs[0], epochs[-1], len(list(folder.iterdir()))) == (0, 1, 2)
    dcp.load({"step": step}, checkpoint_id=folder)


def test_a_sharded_save_that_fails_on_one_rank_keeps_the_old_one(tmp_path):
    step, model, optimizer = build(wrap("fsdp", mlp()), 1)
    save("fsdp", step, tmp_path / "run")
    expected, files = whole_state(model, optimizer), sorted((tmp_path / "run").iterdir())
    step(*batch())
    full = mock.patch("os.fsync", side_effect=mine((None, OSError("No space left on device"))))
    with full, pytest.raises(StepError, match="rank 1: No space"):
        save("fsdp", step, tmp_path / "run")
    load("fsdp", step, tmp_path / "run")
    assert_identical(whole_state(model, optimizer), expected)
    assert sorted((tmp_path / "run").iterdir()) == files


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", ["index", "value"])
def test_loading_a_sharded_checkpoint_runs_no_code(tmp_path, where):
    step, folder, sign = build(wrap("fsdp", mlp()), 1)[0], tmp_path / "run", tmp_path / "ran"
    with pytest.raises(StepError, match="'note' could not be loaded safely"):
        stepfn.save_sharded({"step": step, "note": MakesAFolder(sign)}, folder)
    dcp.save({"step": step, "note": MakesAFolder(sign)}, checkpoint_id=folder)
    if where == "index" and dist.get_rank() == 0:
        (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(sign)))
    dist.barrier()
    with pytest.raises(StepError, match=r"mkdir|Weights only"):
        stepfn.load_sharded({"step": step, "note": None}, folder)
    assert not sign.exists()


@both_wrappers
def test_what_the_first_release_saved_resumes(kind):
    folder = checkpoints.FOLDER / "format-1"
    kept = torch.load(folder / f"{kind}-{dist.get_rank()}.pt", weights_only=True)
    step, model = checkpoints.build("counted", lambda model: wrap(kind, model))
    if kind == "ddp":
        step.load_state_dict(kept["state"])
    else:
        load(kind, step, folder / "sharded")
    for args in kept["batches"]:
        step(*args)
    assert_close(whole_state(model), kept["expected"])
