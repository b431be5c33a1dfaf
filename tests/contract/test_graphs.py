"""CUDA graphs: a replay gives what the ordinary path does, whatever changes between calls."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

import stepfn

from ..harness import (
    Twins,
    adamw,
    assert_close,
    assert_identical,
    batch,
    batches,
    count_labels,
    cross_entropy,
    masked,
    mlp,
    on_host,
    poisoned,
    seed,
    sgd,
    state_of,
    with_batch_norm,
    with_dropout,
)
from .test_capture import said
from .test_plan import plan

pytestmark = pytest.mark.filterwarnings("ignore:stepfn skipped")


@pytest.fixture
def replays(graphs, monkeypatch):
    """Grows by one with each graph that is launched."""
    from stepfn.compiler.cuda.recordings import _Recording

    launched, replay = [], _Recording.replay
    monkeypatch.setattr(_Recording, "replay", lambda *args: launched.append(1) or replay(*args))
    return launched


def train_replaying(train, replays, data, each=1):
    replays.clear()
    result = train(data)
    assert len(replays) == each * len(data)
    return result


def squared_error(model, x, y):
    return F.mse_loss(model(x), x[:, :3])


def ragged(count):
    return [masked(valid) for valid in ([8, 3, 0, 5, 0, 0, 7] * count)[:count]]


def with_pooling():
    images = nn.Linear(5, 72), nn.Unflatten(1, (2, 6, 6))
    return nn.Sequential(*images, nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(18, 3))


def two_groups(model):
    first, *others = model.parameters()
    return optim.Adam([{"params": [first], "lr": 0.03, "amsgrad": True}, {"params": others}], weight_decay=0.1)


decaying = partial(lr_scheduler.ExponentialLR, gamma=0.97)
WHOLE_CALLS = {
    "sgd": {},
    "adamw": {"optimizer": adamw, "scheduler": decaying, "clip_norm": 0.1},
    "groups": {"optimizer": two_groups, "scheduler": decaying},
    "rmsprop": {"optimizer": lambda model: optim.RMSprop(model.parameters(), 1e-3), "scheduler": decaying},
    "batch norm": {"model": with_batch_norm},
    "pooling": {"model": with_pooling},
    "accumulating": {"model": with_batch_norm, "accumulate": 3, "clip_norm": 0.1},
    "a mean's size": {"loss_fn": squared_error, "accumulate": 3},
    "counts on the host": {"count_fn": lambda x, y: len(x), "accumulate": 3},
    "fp16": {"precision": "fp16", "accumulate": 2, "tolerance": 5e-3},
}


@pytest.mark.parametrize("name", WHOLE_CALLS)
def test_each_call_is_one_replay_with_the_hand_loops_numbers(graphs, replays, name):
    twins = Twins(graphs, **WHOLE_CALLS[name])
    twins.train(batches(24))
    train_replaying(twins.train, replays, batches(7))
    assert f"loss=replay, update={'graph' if name == 'rmsprop' else 'fused'}, joined=True" in plan(twins.step)
    twins.flush()
    train_replaying(twins.train, replays, batches(6))


def test_empty_and_uneven_micro_batches(graphs, replays):
    twins = Twins(graphs, accumulate=3, count_fn=count_labels)
    twins.train(ragged(24))
    train_replaying(twins.train, replays, ragged(21))


def run(setup, start, data, model=with_dropout, **options):
    model = model()
    model.load_state_dict(start)
    optimizer = adamw(model)
    step = setup.train_step(model, optimizer, clip_norm=0.5, **options)
    seed(1)
    outputs = [step(*args)[::2] for args in data]
    return on_host(outputs), state_of(model, optimizer)


SAME_BITS = {
    "dropout": {},
    "accumulating": {"accumulate": 3},
    "counts": {"accumulate": 2, "count_fn": count_labels},
    "counts on the host": {"accumulate": 3, "count_fn": lambda x, y: len(x) / 3},
    "fp16": {"precision": "fp16"},
    "sam": {"grad_rule": stepfn.sam(), "model": with_batch_norm},
    "sam with dropout": {"grad_rule": stepfn.sam(adaptive=True)},
    "sam, accumulating": {"grad_rule": stepfn.sam(), "accumulate": 2},
    "a hook": {"hooks": stepfn.Hooks(on_before_optimizer_step=lambda event: event.model[3].bias.grad.mul_(2))},
}


@pytest.mark.parametrize("name", SAME_BITS)
def test_replays_give_the_ordinary_paths_bits_through_skips_odd_shapes_and_a_check(graphs, replays, monkeypatch, name):
    options = SAME_BITS[name]
    data = [*batches(20), poisoned(), *batches(5), batch(5), *ragged(7), *batches(37)]
    start = options.get("model", with_dropout)().state_dict()
    replayed = run(graphs, start, data, **options)
    assert len(replays) > 45
    monkeypatch.setattr("stepfn.compiler.cuda.recordings.Recordings.replay", lambda *_: None)
    assert_identical(replayed, run(graphs, start, data, **options))


def test_dropout_draws_anew_and_kept_outputs_never_change(graphs, replays):
    def loss_fn(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits, y), {"logits": logits, "best": logits.argmax(1), "rows": len(x)}

    model, args = with_dropout(), batch()
    step = graphs.train_step(model, optim.SGD(model.parameters(), 0.0), loss_fn=loss_fn)
    kept = [(output, on_host(output)) for output in (step(*args) for _ in range(14))]
    assert len(replays) > 8
    assert_identical(*zip(*kept))
    assert len({output.loss.item() for output, _ in kept}) == len(kept)


def test_a_skipped_replay_changes_nothing(graphs, replays):
    twins = Twins(graphs, with_batch_norm, adamw)
    twins.train(batches(8))
    state = state_of(twins.model, twins.optimizer)
    assert train_replaying(lambda data: twins.step(*data[0]), replays, [poisoned()]).skipped
    assert_identical(state_of(twins.model, twins.optimizer), state)
    assert not twins.train(batches(1))[0].skipped


def halve_the_weights(model, optimizer):
    model.load_state_dict({name: value / 2 for name, value in model.state_dict().items()})


def move_a_weight(model, optimizer):
    model[0].weight.data = model[0].weight.data * 2


def load_the_optimizer(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["exp_avg"].mul_(3)
    optimizer.load_state_dict(state)


EDITS = {
    "lr": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.05),
    "betas": lambda model, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "eps": lambda model, optimizer: optimizer.param_groups[0].update(eps=0.1),
    "weights": halve_the_weights,
    "data": move_a_weight,
    "optimizer": load_the_optimizer,
    "frozen": lambda model, optimizer: model[0].requires_grad_(False),
    "mode": lambda model, optimizer: model.eval(),
}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_counts_at_once_and_replays_go_on(graphs, replays, name, accumulate):
    twins = Twins(graphs, with_batch_norm, adamw, accumulate=accumulate)
    twins.train(batches(16))
    twins.edit(EDITS[name])
    twins.train(batches(16))
    train_replaying(twins.train, replays, batches(2))


def test_a_resumed_run_is_identical(graphs, replays):
    def make():
        model = with_dropout()
        return model, graphs.train_step(model, adamw(model), 3)

    (model, step), (other_model, other), data = make(), make(), batches(20)
    [step(*args) for args in batches(25)]
    state = step.state_dict()
    train_replaying(lambda data: [step(*args) for args in data], replays, data)
    expected = state_of(model)
    for resumed, its_model in ((other, other_model), (step, model)):
        resumed.load_state_dict(state)
        [resumed(*args) for args in data]
        assert_identical(state_of(its_model), expected)


def test_changing_betas_leave_the_update_out_of_the_graph(graphs, replays):
    twins = Twins(graphs, optimizer=adamw, scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=30))
    twins.train(batches(16))
    train_replaying(twins.train, replays, batches(4))
    assert "loss=replay, update=fused, joined=False" in plan(twins.step)


def test_a_changing_float_and_several_sizes_are_replayed(graphs, replays):
    twins = Twins(graphs, loss_fn=lambda model, x, y, weight: cross_entropy(model, x, y) * (1 - weight / 2))
    data = [(*batch(5 + call % 3), call / 70) for call in range(46)]
    twins.train(data[:40])
    train_replaying(twins.train, replays, data[40:])


def test_a_batch_that_is_reused_and_then_sliced(graphs, replays):
    twins = Twins(graphs)
    same = tuple(tensor.to(graphs.backend) for tensor in batch())
    for x, y in [same] * 8 + batches(6) + [(torch.randn(8, 7)[:, 1:6], same[1]) for _ in range(10)]:
        assert_close(twins.step(x, y).loss, twins.hand(x.cpu(), y.cpu()))
    twins.check()
    assert len(replays) > 8


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_an_eval_step_follows_the_training(graphs, replays, context):
    twins = Twins(graphs, with_batch_norm)
    evaluate = graphs.eval_step(twins.model)
    for args in batches(12):
        twins.train([args])
        replays.clear()
        with context():
            loss = evaluate(*args).loss
        assert_close(loss, cross_entropy(copy.deepcopy(twins.hand.model).eval(), *args))
    assert len(replays) == 1


def test_a_replay_that_goes_stale_is_caught_before_it_is_used(graphs, caplog, monkeypatch):
    from stepfn.compiler.cuda.recordings import _Recording

    record = _Recording.__init__

    def forgetting_the_batch(recording, capture, job, values, moving):
        record(recording, capture, job, values, moving)
        recording.kept, recording._slots = recording._slots, []

    monkeypatch.setattr(_Recording, "__init__", forgetting_the_batch)
    twins = Twins(graphs, steps_down=True)
    twins.train(batches(10))
    assert "found that a replay's" in caplog.text
    assert "loss=graph, update=fused, joined=False" in plan(twins.step)


def test_a_capture_that_fails_leaves_the_device_usable(graphs, caplog, monkeypatch):
    from stepfn.compiler.cuda.calls import Calls

    call = Calls._call
    monkeypatch.setattr(Calls, "_call", lambda *args: call(*args).outputs[0].item())
    twins = Twins(graphs, steps_down=True)
    twins.train(batches(8))
    assert "its CUDA graphs" in said(caplog)[0]
    assert torch.rand(3, device=graphs.backend).shape == (3,)
    monkeypatch.setattr(Calls, "_call", call)
    later = Twins(graphs, nn.Sequential(mlp(), nn.Dropout(0.0)).cpu, sgd)
    later.train(batches(8))
    assert "loss=replay" in plan(later.step)


@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_a_wrong_fused_update_gives_way_to_generated_code(graphs, caplog, monkeypatch, optimizer):
    from stepfn.compiler.cuda import fused

    for name in ("_sgd", "_adam"):
        right = getattr(fused, name)
        monkeypatch.setattr(fused, name, lambda *args, lr, right=right, **rest: right(*args, lr=lr * 1.02, **rest))
    twins = Twins(graphs, optimizer=optimizer, steps_down=True)
    twins.train(batches(8))
    assert "the update of 0.weight differs" in caplog.text
    assert "loss=replay, update=graph" in plan(twins.step)
