"""Launches, waits and copies of single features."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import pack_padded_sequence
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode

import stepfn

from ..harness import adamw, batch, count_labels, cross_entropy, mlp, sgd, with_batch_norm, with_dropout
from . import counting


def mean_output(model, x, *_):
    return model(x).mean()


def make_step(model, loss_fn=cross_entropy, optimizer=sgd, scheduler=None, **options):
    optimizer = optimizer(model.cuda())
    return stepfn.make_train_step(
        model, optimizer, loss_fn=loss_fn, scheduler=scheduler and scheduler(optimizer), **options
    )


def on_device():
    return [tensor.cuda() for tensor in batch()]


def counts_of(step, make_batch=on_device, warm_up=16, calls=12):
    """For each call in steady state."""
    for _ in range(warm_up):
        step(*make_batch())
    found = []
    for _ in range(calls):
        args = make_batch()
        with counting() as counts:
            step(*args)
        found.append(counts)
    return found


def most(name, found):
    return max(getattr(counts, name) for counts in found)


def test_the_driver_counts():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with counting() as plain:
        (torch.ones(4).cuda() + x).cpu()
    assert (plain.launches, plain.waits, plain.uploads, plain.downloads) == (1, 2, 1, 1)
    with torch.cuda.graph(graph), counting() as captured:
        x.add_(1)
    with counting() as replayed:
        graph.replay()
    assert (captured.launches, replayed.graph_launches) == (0, 1)


def two_noises(model, x):
    return (model(x + torch.randn_like(x)) * model(x + torch.randn_like(x))).mean()


def two_attentions(model, x):
    q = model(x)
    first, second = (F.scaled_dot_product_attention(q, q, q, dropout_p=0.5) for _ in range(2))
    return (first * second).mean()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("loss_fn", "precision"), [(two_noises, "fp32"), (two_attentions, "fp32"), (two_attentions, "bf16")]
)
def test_equal_draws_stay_separate(loss_fn, precision):
    """Each of torch's random kernels advances the generator's offset, which is kept on the host."""
    x = torch.randn(2, 2, 16, 32, device="cuda")
    generator = torch.cuda.default_generators[x.device.index]
    drawn = []
    for compile in (False, "graphs"):
        step = make_step(nn.Linear(32, 32), loss_fn, precision=precision, compile=compile)
        for _ in range(8):
            before = generator.get_offset()
            step(x)
            drawn.append(generator.get_offset() - before)
    assert "loss=replay" in step.explain()
    assert drawn == [max(drawn[0], 1)] * 16


def test_lengths_for_packing_are_taken_from_the_host():
    def loss_fn(model, x, lengths, in_order):
        return model(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=in_order).data).mean()

    step = make_step(nn.Linear(8, 1), loss_fn)
    assert most("waits", counts_of(step, lambda: (torch.randn(3, 5, 8), torch.tensor([5, 3, 2]), True), 4, 2)) == 0
    assert "_pack_padded_sequence" not in vars(torch._VF)


class HostCopies(TorchDispatchMode):
    """Notes each operation that makes a host tensor from the memory of `source`."""

    def __init__(self, source):
        super().__init__()
        self.address, self.seen = source.data_ptr(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        reads = any(isinstance(arg, torch.Tensor) and arg.data_ptr() == self.address for arg in args)
        if reads and isinstance(result, torch.Tensor) and result.is_cpu and result.data_ptr() != self.address:
            self.seen.append(str(op))
        return result


def test_a_pinned_batch_is_not_copied_on_the_host_and_has_been_read_when_the_call_returns(monkeypatch):
    x, step, awaited = torch.randn(64, 5).pin_memory(), make_step(mlp(), mean_output, compile=False), []
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: False)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: awaited.append(event))
    with counting() as counts, HostCopies(x) as copies:
        step(x)
    assert (counts.uploads > 0, copies.seen, len(awaited)) == (True, [], 1)


def filled(model, x, y, value):
    return F.mse_loss(model(x), torch.full_like(x[:, :3], 1 - value) + x.new_empty(3).fill_(value))


@pytest.mark.kernels
@pytest.mark.parametrize("loss_fn", [filled, lambda *args: (filled(*args), args[-1] * 2)], ids=["read", "returned"])
def test_a_changing_fill_value_does_not_wait(loss_fn):
    step, values = make_step(mlp(), loss_fn), iter(range(99))
    assert most("waits", counts_of(step, lambda: (*on_device(), 0.1 + next(values) / 7))) == 0
    assert repr(step).endswith(": compiled"), step.explain()


def test_the_skip_guard_does_not_launch_for_each_buffer():
    def launches(layers):
        model = nn.Sequential(nn.Linear(5, 3), *(nn.BatchNorm1d(3) for _ in range(layers)))
        step = make_step(model, lambda model, *_: model[0].weight.sum(), adamw)
        return most("launches", counts_of(step, warm_up=4, calls=1))

    assert launches(20) == launches(2)


@pytest.mark.kernels
def test_the_alarm_never_waits():
    assert most("waits", counts_of(make_step(mlp()), warm_up=70, calls=60)) == 0


def test_an_eager_update_after_compiled_ones_waits_once():
    model = mlp()
    optimizer = adamw(model.cuda())
    step = stepfn.make_train_step(model, optimizer, loss_fn=cross_entropy)
    counts_of(step, warm_up=4, calls=0)
    optimizer.register_step_post_hook(lambda *_: None)
    assert most("waits", counts_of(step, warm_up=1, calls=2)) == 1


ONE_REPLAY = {
    "plain": {},
    "a schedule": {"optimizer": adamw, "scheduler": partial(lr_scheduler.ExponentialLR, gamma=0.9), "clip_norm": 1.0},
    "dropout and buffers": {"model": with_dropout, "precision": "fp16"},
    "accumulating": {"accumulate": 3, "model": with_batch_norm},
    "counted": {"accumulate": 3, "count_fn": lambda x, y: len(x)},
    "sam": {"grad_rule": stepfn.sam(), "model": with_batch_norm},
    "rmsprop": {"optimizer": lambda model: optim.RMSprop(model.parameters())},
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", ONE_REPLAY)
def test_a_call_is_one_graph_and_five_launches_at_most(name):
    options = dict(ONE_REPLAY[name])
    found = counts_of(make_step(options.pop("model", mlp)(), compile="graphs", **options))
    assert {(counts.graph_launches, counts.waits) for counts in found} == {(1, 0)}
    assert most("launches", found) <= 5


@pytest.mark.kernels
def test_accumulating_token_counts_takes_no_launch_for_each_parameter():
    def launches(model):
        def loss_fn(model, x, y):
            return sum(param.sum() for param in model.parameters()) * x.sum()

        options = {"accumulate": 2, "count_fn": count_labels}
        joined = counts_of(make_step(model, loss_fn, **options), warm_up=6, calls=2)
        return joined[1].launches - joined[0].launches

    assert launches(nn.Sequential(*(nn.Linear(5, 5) for _ in range(6)))) == launches(nn.Linear(5, 5))


def test_graphs_that_would_crowd_the_device_are_dropped(monkeypatch):
    monkeypatch.setattr("stepfn.compiler.cuda.driver.MOST_OF_FREE_MEMORY", 1e-9)
    step = make_step(mlp(), compile="graphs")
    assert most("graph_launches", counts_of(step)) == 0
    assert "which other work may need" in step.explain()


@pytest.fixture
def two_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dist.init_process_group("fake", FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("served", "expected"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_early_stopping_sends_its_metric_from_a_device_that_the_group_serves(two_ranks, monkeypatch, served, expected):
    sent = []
    monkeypatch.setattr(dist, "get_backend_config", lambda: served)
    monkeypatch.setattr(dist, "all_gather", lambda parts, value, group: sent.append(value.device.type))
    assert stepfn.EarlyStopping(1, across_ranks=True).after(1.0).best.is_cpu
    assert sent == [expected]


@pytest.mark.kernels
@pytest.mark.parametrize("count_fn", [None, lambda x, y: len(x)], ids=["device count", "host count"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_ranks_do_not_wait(two_ranks, monkeypatch, wrapper, count_fn):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: [2.0] * len(tensor.cpu()))  # 1 from each rank
    model, mesh = mlp().cuda(), dist.init_device_mesh("cuda", (2,))
    model = (
        fully_shard(model, mesh=mesh)
        if wrapper == "fsdp"
        else nn.parallel.DistributedDataParallel(model, init_sync=False)
    )
    step = make_step(model, optimizer=adamw, accumulate=2, count_fn=count_fn)
    assert most("waits", counts_of(step, calls=4)) == 0
    assert "update=fused" in step.explain()
