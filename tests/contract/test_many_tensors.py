"""Models large enough that the CPU compiles one update for vectors of any length."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from ..harness import (
    Twins,
    adamw,
    assert_identical,
    assert_wholly_compiled,
    batch,
    batches,
    compiles,
    cross_entropy,
    deep_mlp,
    poisoned,
    sgd,
    state_of,
)
from .test_update import OPTIMIZERS

pytestmark = pytest.mark.filterwarnings("ignore:stepfn skipped")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_takes_one_kernel(cpu, name):
    schedule = partial(lr_scheduler.LambdaLR, lr_lambda=lambda update: max(0, 1 - abs(update - 8) / 5))
    twins = Twins(cpu, deep_mlp, lambda model: OPTIMIZERS[name](model.parameters()), scheduler=schedule, clip_norm=0.1)
    twins.train(batches(15))
    assert [line.split(" in ")[0] for line in compiles(twins.step)] == [
        "Compiled the update",
        "Compiled forward and backward",
    ]


class Assorted(nn.Module):
    """Parameters of every awkward form."""

    def __init__(self):
        super().__init__()
        self.body = deep_mlp()
        self.scalar, self.single = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(1))
        self.transposed = nn.Parameter(torch.randn(6, 7).t())
        self.channels_last = nn.Parameter(torch.randn(7, 3, 2, 2).contiguous(memory_format=torch.channels_last))
        self.strided = nn.Parameter(torch.randn(14)[::2])
        self.wide = nn.Parameter(torch.randn(7, dtype=torch.float64))
        self.large = nn.Parameter(torch.randn(7, 5001) / 100)
        self.empty, self.unused = nn.Parameter(torch.zeros(0)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        bias = self.channels_last.square().mean((1, 2, 3)) + self.strided + self.wide.float() + self.large.sin().sum(1)
        return self.body(x) @ self.transposed.t() * self.scalar + bias * (1 + self.single + self.empty.sum())


def in_groups(model):
    own = list(model.parameters(recurse=False))
    groups = [{"params": own[:4], "lr": 0.03, "weight_decay": 0}, {"params": own[4:], "betas": (0.5, 0.9)}]
    return [optim.AdamW(groups, eps=1e-4), sgd(model.body)]


@pytest.mark.usefixtures("two_threads")
def test_groups_layouts_and_dtypes(cpu):
    def schedulers(optimizers):
        return [lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]

    twins = Twins(cpu, Assorted, in_groups, scheduler=schedulers, accumulate=2, clip_norm=0.5)
    twins.train(batches(10))
    assert "Compiled the update" in twins.step.explain()


class Rotations(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = deep_mlp()
        self.turns = nn.ParameterList(torch.randn(6, size, dtype=torch.complex64) for size in (6, 3))

    def forward(self, x):
        return (self.body(x).cfloat() @ self.turns[0] @ self.turns[1]).abs()


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_complex_matrices(cpu):
    twins = Twins(cpu, Rotations, adamw, clip_norm=0.5)
    twins.train(batches(6))
    assert_wholly_compiled(twins.step)


def test_a_kernel_that_reads_its_length_from_a_shape_gets_vectors(cpu, monkeypatch):
    def compile(compiler, module, examples, values):
        varying = [torch.is_tensor(item) and isinstance(item.numel(), torch.SymInt) for item in examples]

        def run(values):
            return module.forward(
                *(value.view(-1)[: len(value)] if cut else value for value, cut in zip(values, varying))
            )

        return lambda: torch.no_grad()(run)

    monkeypatch.setattr("stepfn.compiler.inductor.Inductor.compile", compile)
    twins = Twins(cpu, deep_mlp, adamw)
    twins.train(batches(6))
    assert_wholly_compiled(twins.step)


def test_a_few_large_tensors_are_updated_in_the_same_way(cpu):
    twins = Twins(cpu, lambda: nn.Linear(5, 2**18), clip_norm=0.1)
    twins.train(batches(5))
    assert "Compiled the update" in twins.step.explain()
    assert twins.step(*poisoned()).skipped
    twins.check()


def test_a_bad_window_changes_nothing(cpu):
    twins = Twins(cpu, deep_mlp, adamw)
    twins.train(batches(4))
    before = state_of(twins.model, twins.optimizer)
    assert twins.step(*poisoned()).skipped
    assert_identical(state_of(twins.model, twins.optimizer), before)
    twins.train(batches(2))


def test_edits_between_calls_take_effect(cpu):
    twins = Twins(cpu, deep_mlp, adamw)
    twins.edit(lambda model, _: model[0].requires_grad_(False))
    edits = [
        lambda model, _: model[0].requires_grad_(True),
        lambda _, optimizer: optimizer.param_groups[0].update(lr=0.05, eps=1e-3),
        lambda model, _: setattr(model[0].weight, "data", model[0].weight.data.t().contiguous().t() * 2),
        lambda _, optimizer: optimizer.state.clear(),
    ]
    twins.train(batches(4))
    for edit in edits:
        twins.edit(edit)
        twins.train(batches(3))


def test_autograd_notices_the_update(cpu):
    twins = Twins(cpu, deep_mlp)
    twins.train(batches(4))
    stale = cross_entropy(twins.model, *batch())
    twins.step(*batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
