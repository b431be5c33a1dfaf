"""Optimizers other than torch's usual ones: their own `step` is compiled, with its Python counters and branches."""

import copy
import math
import random
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from ..harness import (
    Twins,
    assert_close,
    assert_identical,
    batches,
    compiles,
    cross_entropy,
    deep_mlp,
    mlp,
    poisoned,
    state_of,
)
from .test_capture import Signed, said
from .test_check import found
from .test_plan import plan

pytestmark = pytest.mark.filterwarnings("ignore:stepfn skipped")
decaying = partial(lr_scheduler.ExponentialLR, gamma=0.9)


class Layerwise(optim.Optimizer):
    """Counters of three kinds, a warm-up, a rebound moment, a norm over all gradients and one for each weight."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "betas": (0.9, 0.99), "total": 0})
        self.updates = 0

    @torch.no_grad()
    def step(self, closure=None):
        loss = None if closure is None else closure()
        self.updates += 1
        for group in self.param_groups:
            size = sum(param.grad.square().sum() for param in group["params"]).sqrt()
            group["total"] += group["lr"]
            rate = group["lr"] * (self.updates / 6 if self.updates < 6 else min(1.0, 2 / group["total"]))
            for param in group["params"]:
                state, (first, second) = self.state[param], group["betas"]
                state["step"] = state.get("step", 0) + 1
                state["mean"] = first * state.get("mean", 0) + (1 - first) * param.grad / size
                move = state["mean"] * math.sqrt(1 - second ** state["step"]) + 0.01 * param
                param.add_(move * (param.norm() / move.norm()).clamp(max=10), alpha=-float(rate))
        return loss


class Periodic(optim.Optimizer):
    """Around another optimizer, whose weights it pulls back every third step."""

    def __init__(self, params):
        self.inner = optim.Adam(params, 0.01)
        super().__init__(self.inner.param_groups, {"k": 0})

    def step(self, closure=None):
        self.inner.step(closure)
        for group in self.param_groups:
            group["k"] += 1
            for param in group["params"]:
                slow = self.state[param].setdefault("slow", param.detach().clone())
                if group["k"] % 3 == 0:
                    param.data.copy_(slow.lerp_(param.data, 0.5))


class Halting(optim.Optimizer):
    """It branches on a moment that it has just written, and on a read that it keeps."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "largest": 0.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            total = torch.zeros(1)
            for param in group["params"]:
                mean = self.state[param].setdefault("mean", torch.zeros_like(param))
                total += mean.add_(param.grad.abs()).sum()
                param.data = param.data - group["lr"] * param.grad
            group["largest"] = max(group["largest"], total.item())
            if total > 6 and group["largest"] > 1:
                for param in group["params"]:
                    self.state[param]["mean"].zero_()


def from_library(name, **options):
    return lambda params: getattr(pytest.importorskip("pytorch_optimizer"), name)(params, lr=0.01, **options)


OPTIMIZERS = {
    "layerwise": Layerwise,
    "periodic": Periodic,
    "subclass": partial(Signed, lr=0.01),
    "halting": Halting,
    "asgd": partial(optim.ASGD, t0=4),
    "rprop": optim.Rprop,
    "adafactor": lambda params: optim.Adafactor(params),
    **{name: from_library(name) for name in ("AdaBelief", "Adan", "Lamb", "Lion", "RAdam", "MADGRAD", "ADOPT")},
    "AdaFactor": from_library("AdaFactor", momentum_dtype=torch.float32),
}


def cases(*with_kernels):
    return [pytest.param(name, marks=[pytest.mark.kernels] * (name in with_kernels)) for name in OPTIMIZERS]


@pytest.mark.parametrize("name", cases("layerwise", "halting"))
def test_it_matches_its_own_step_under_a_schedule_and_through_a_skip(cpu, name):
    twins = Twins(cpu, mlp, lambda model: OPTIMIZERS[name](model.parameters()), scheduler=decaying, clip_norm=0.3)
    twins.train(batches(10))
    before, traces = state_of(twins.model, twins.optimizer), len(compiles(twins.step))
    assert twins.step(*poisoned()).skipped
    assert_identical(state_of(twins.model, twins.optimizer), before)
    twins.hand.scheduler.step()
    twins.train(batches(7))
    assert len({side.optimizer.param_groups[0].get("total") for side in (twins, twins.hand)}) == 1
    assert "update=pieces" in plan(twins.step)
    assert len(compiles(twins.step)) == traces


@pytest.mark.parametrize("optimizer", [OPTIMIZERS["AdaBelief"], OPTIMIZERS["subclass"]])
def test_equal_pieces_share_a_kernel_whatever_the_depth(cpu, monkeypatch, optimizer):
    from stepfn.compiler.foreign import runner

    started, start = [], runner.start_kernel
    monkeypatch.setattr(runner, "start_kernel", lambda *args: started.append(1) or start(*args))
    Twins(cpu, deep_mlp, lambda model: optimizer(model.parameters())).train(batches(5))
    assert len(started) == 1


def test_edits_and_a_loaded_state_count(cpu):
    twins = Twins(cpu, mlp, lambda model: Layerwise(model.parameters()))
    twins.train(batches(8))
    for change in (
        lambda model, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.8)),
        lambda model, optimizer: optimizer.state[model[0].bias].update(step=40),
        lambda model, optimizer: setattr(optimizer, "updates", 2),
        lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    ):
        twins.edit(change)
        twins.train(batches(2))
    assert twins.optimizer.updates == twins.hand.optimizer.updates


def stepping(change):
    class Odd(optim.SGD):
        def step(self, closure=None):
            for param in self.param_groups[0]["params"]:
                change(param.grad)
            super().step()

    return lambda model: Odd(model.parameters(), 0.1)


def keeping_the_old_data(grad):
    old, grad.data = grad.data, grad * 2
    grad.add_(old)


def adding_noise(grad):
    torch.rand(3)
    grad.unsqueeze_(0).add_(torch.randn_like(grad) * grad.std()).squeeze_(0)


def scaling_in_16_bits(grad):
    factor = torch.full((1,), 1.5, dtype=torch.bfloat16)
    torch._foreach_mul_([factor], 1.0035)  # which rounds otherwise than `mul_`
    grad.mul_(factor)


@pytest.mark.parametrize("change", [adding_noise, scaling_in_16_bits])
def test_it_draws_and_rounds_as_eager_does(cpu, change):
    twins = Twins(cpu, mlp, stepping(change))
    twins.train(batches(5))
    assert "update=pieces" in plan(twins.step)


def test_branches_that_never_settle_end_in_the_eager_step(cpu, caplog, monkeypatch):
    monkeypatch.setattr("stepfn.compiler.foreign.program.MOST_TURNS", 1)
    Twins(cpu, mlp, stepping(lambda grad: grad.mul_(2 if grad.flatten()[0] < 0 else 1)), steps_down=True).train(
        batches(9)
    )
    assert ["keep going other ways" in message for message in said(caplog)] == [True]


class Rolling(optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = 0.1 + 0 * random.random()
        super().step()


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (stepping(lambda grad: grad.mul_(2 if torch.rand(()) < 0.5 else 1)), "branches on a random number"),
        (stepping(lambda grad: grad.sub_(grad[grad > 0].sum())), "needs the result of aten.index"),
        (stepping(keeping_the_old_data), "memory that it goes on using"),
        (lambda model: Rolling(model.parameters(), 0.1), "Python's or numpy's random"),
    ],
)
def test_what_is_not_tensor_arithmetic_runs_eagerly_with_the_reason(cpu, caplog, optimizer, reason):
    Twins(cpu, mlp, optimizer, steps_down=True).train(batches(6))
    assert [reason in message for message in said(caplog)] == [True]


def test_a_wrong_trace_is_caught(cpu, caplog):
    optimizer = stepping(lambda grad: grad.mul_(1.0 if type(grad) is torch.Tensor else 1.02))
    Twins(cpu, mlp, optimizer, steps_down=True).train(batches(6))
    (warning,) = found(caplog)
    assert "the update of 0.weight differs from the eager one by 2%" in warning


class Polyak(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad * loss / 10)


def test_a_closure_that_is_only_read_gives_the_loss_and_keeps_no_batch(setup):
    model = mlp()
    reference = copy.deepcopy(model)
    step, theirs = setup.train_step(model, Polyak(model.parameters()), 2), Polyak(reference.parameters())
    for x, y in batches(4):
        step(x[:4], y[:4])
        saved = step.state_dict()
        assert saved["window"]["recorded"] == []
        saved["window"]["settings"]["replays"] = True  # as release 0.1.0 had it
        step.load_state_dict(saved)
        step(x[4:], y[4:])
        loss = cross_entropy(reference, x, y)
        loss.backward()
        theirs.step(loss.detach)
        theirs.zero_grad()
    assert_close(state_of(model), state_of(reference))


def test_muon_compiles_once_for_each_shape(cpu):
    def model():
        return nn.Sequential(nn.Linear(5, 6, bias=False), *(nn.Linear(6, 6, bias=False) for _ in range(17)))

    twins = Twins(cpu, model, lambda model: optim.Muon(model.parameters(), 1e-3), tolerance=1e-3)
    twins.train(batches(4))
    assert "update=pieces" in plan(twins.step)


SETTINGS = {"scale": 1.0}


class Reading(optim.SGD):
    scale = 1.0

    def __init__(self, params, source):
        super().__init__(params, 0.1)
        self.source, self.halved, self.given = source, set(), lambda: SETTINGS["scale"]

    def step(self):
        for place, param in enumerate(self.param_groups[0]["params"]):
            outside = self.given() if self.source == "function" else SETTINGS["scale"] * self.scale
            param.grad.mul_(outside * getattr(param, "scale", 1.0) * (0.5 if place in self.halved else 1.0))
        super().step()


@pytest.mark.parametrize("source", ["function", "global", "class", "parameter", "set"])
def test_what_it_reads_elsewhere_takes_effect(cpu, monkeypatch, source):
    twins = Twins(cpu, mlp, lambda model: Reading(model.parameters(), source), steps_down=source == "function")
    twins.train(batches(5))
    changes = {
        "class": lambda *_: monkeypatch.setattr(Reading, "scale", 0.5),
        "parameter": lambda model, _: setattr(model[0].weight, "scale", 0.5),
        "set": lambda _, optimizer: optimizer.halved.add(0),
    }
    twins.edit(changes.get(source, lambda *_: monkeypatch.setitem(SETTINGS, "scale", 0.5)))
    twins.train(batches(3))
