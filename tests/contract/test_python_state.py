"""Whatever the loss reads or writes in Python, and any edit between calls, acts as in the hand-written loop."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..harness import (
    Twins,
    adamw,
    assert_close,
    assert_wholly_compiled,
    batch,
    batches,
    compiles,
    cross_entropy,
    mlp,
    with_batch_norm,
    with_dropout,
)

USES_OF_A_FLOAT = {
    "product": lambda logits, c: c * logits.square().mean(),
    "arithmetic": lambda logits, c: (logits / (1 + c) - c**2).square().mean() * (1 - c / 3),
    "alpha": lambda logits, c: torch.add(logits, other=logits.tanh(), alpha=c).square().mean(),
    "clamp": lambda logits, c: logits.clamp(-c, 0.3).sum() + (logits > c).float().mean(),
    "power": lambda logits, c: (logits.abs() + 1).pow(c).mean(),
    "fill": lambda logits, c: F.mse_loss(logits, torch.full_like(logits, c)),
    "where": lambda logits, c: torch.where(logits > 0, logits, c).mean() + logits.masked_fill(logits < 0, c).mean(),
    "slope": lambda logits, c: F.leaky_relu(logits, c).mean(),
}


@pytest.mark.parametrize("use", [pytest.param("arithmetic", marks=pytest.mark.kernels, id="kernels"), *USES_OF_A_FLOAT])
def test_an_annealed_coefficient_takes_effect_without_recompiling(setup, use):
    coefficient, term = {"value": 0.0}, USES_OF_A_FLOAT[use]
    twins = Twins(setup, loss_fn=lambda m, x, y: cross_entropy(m, x, y) + term(m(x), coefficient["value"]))
    for index, args in enumerate(batches(16)):
        coefficient["value"] = 0.91 - index / 20
        twins.train([args])
    if setup.compile:
        assert_wholly_compiled(twins.step)
        assert len(compiles(twins.step)) <= 2


class Annealing(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls, self.temperature, self.last = mlp(), 0, 2.0, None

    def forward(self, x):
        self.calls += 1
        self.temperature *= 0.97
        logits = self.net(x) / self.temperature * (1 + self.calls / 10)
        self.last = logits.detach()
        return -logits if self.calls % 4 == 0 else logits


def test_state_that_the_loss_writes(setup):
    twins = Twins(setup, Annealing)
    twins.train(batches(20))
    assert twins.model.calls == 20
    assert type(twins.model.temperature) is float
    assert twins.model.temperature == pytest.approx(twins.hand.model.temperature, rel=1e-12)
    assert_close(twins.model.last, twins.hand.model.last)
    if setup.compile:
        assert_wholly_compiled(twins.step)
        assert len(compiles(twins.step)) <= 4


def test_a_loss_that_logs_to_a_list(setup):
    def loss_fn(model, x, y):
        loss = cross_entropy(model, x, y)
        model.history.append(loss.item())
        return loss

    twins = Twins(setup, loss_fn=loss_fn, steps_down=True)
    twins.edit(lambda model, _: setattr(model, "history", []))
    twins.train(batches(16))
    assert len([line for line in compiles(twins.step) if "the module" not in line]) <= 4
    assert twins.model.history == pytest.approx(twins.hand.model.history, abs=1e-5)


def load_other_state(model, optimizer):
    model.load_state_dict(with_batch_norm().state_dict())
    state = copy.deepcopy(optimizer.state_dict())
    state["param_groups"][0]["lr"] = 0.03
    for entry in state["state"].values():
        entry["exp_avg"].neg_()
    optimizer.load_state_dict(state)


def add_group(model, optimizer):
    model.append(nn.Linear(3, 3).to(model[0].weight.device))
    optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.1})


def replace_data(model, optimizer):
    model[3].weight.data = model[3].weight.data.t().contiguous().t() * 2


EDITS = {
    "eval": lambda model, _: model.eval(),
    "eval one module": lambda model, _: model[1].eval(),
    "freeze": lambda model, _: model[0].requires_grad_(False),
    "forward hook": lambda model, _: model[2].register_forward_hook(lambda module, args, output: output * 2),
    "pre-hook": lambda model, _: model.register_forward_pre_hook(lambda module, args: (args[0] + 1,)),
    "backward hook": lambda model, _: model[2].register_full_backward_hook(lambda m, grads, _: (grads[0] * -2,)),
    "tensor hook": lambda model, _: model[0].weight.register_hook(lambda grad: -grad),
    "swap a layer": lambda model, _: model.__setitem__(2, nn.Sigmoid()),
    "swap in untrained weights": lambda model, _: model.__setitem__(3, copy.deepcopy(model[3])),
    "patch forward": lambda model, _: setattr(model[2], "forward", torch.sin),
    "attribute": lambda model, _: setattr(model[1], "momentum", 0.5),
    "load state": load_other_state,
    "reset state": lambda _, optimizer: optimizer.state.clear(),
    "new data": replace_data,
    "lr": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.05, betas=(0.5, 0.9)),
    "no decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0),
    "eps": lambda _, optimizer: optimizer.param_groups[0].update(eps=0.1),
    "new group": add_group,
    "step hook": lambda model, optimizer: optimizer.register_step_post_hook(lambda *_: model[0].weight.data.mul_(0.9)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_at_the_next_call(setup, edit):
    twins = Twins(setup, with_batch_norm, adamw, steps_down=edit in ("backward hook", "tensor hook", "step hook"))
    twins.train(batches(4))
    twins.edit(EDITS[edit])
    twins.train(batches(3))


def test_unfreezing(setup):
    twins = Twins(setup, optimizer=adamw)
    for frozen in (True, False, True):
        twins.edit(lambda model, _, frozen=frozen: model[0].requires_grad_(not frozen))
        twins.train(batches(4))


def test_a_hook_on_all_modules(setup):
    twins = Twins(setup)
    twins.train(batches(4))
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 1.5):
        twins.train(batches(2))
    twins.train(batches(2))


def test_a_changed_dropout_rate(setup):
    if not setup.on_cpu:
        pytest.skip("only the CPU promises the same random draws")
    twins = Twins(setup, with_dropout)
    for rate in (0.1, 0.4, 0.0):
        twins.edit(lambda model, _, rate=rate: setattr(model[2], "p", rate))
        twins.train(batches(3))
    if setup.compile:
        assert_wholly_compiled(twins.step)


def test_a_tensor_learning_rate_edited_in_place(setup):
    twins = Twins(setup, optimizer=lambda model: torch.optim.SGD(model.parameters(), torch.tensor(0.1)))
    for args in batches(6):
        twins.edit(lambda _, optimizer: optimizer.param_groups[0]["lr"].mul_(0.7))
        twins.train([args])


@pytest.mark.parametrize("module", [random, np.random], ids=["random", "numpy"])
def test_other_random_streams(setup, module):
    twins = Twins(setup, loss_fn=lambda model, x, y: cross_entropy(model, x * module.random(), y), steps_down=True)
    data = batches(6)
    ends = []
    for train in (twins.hand, twins.step):
        module.seed(1)
        for args in data:
            train(*args)
        ends.append(module.random())
    twins.check()
    assert ends[0] == ends[1]


@pytest.mark.kernels
def test_every_kind_of_draw_comes_in_the_same_order(setup):
    if not setup.on_cpu:
        pytest.skip("only the CPU promises the same random draws")

    def loss_fn(model, x, y):
        late = torch.randn_like(x.t()).t()
        torch.rand(3)
        order = torch.randperm(len(x))
        logits = model(x[order] + torch.empty(5).uniform_(-1, 1))
        picked = torch.multinomial(logits.softmax(-1), 1).squeeze(1)
        loss = F.cross_entropy(F.dropout(logits), picked) + (model(late) * torch.randint(5, (3,))).mean()
        torch.rand(2)
        return loss

    twins = Twins(setup, loss_fn=loss_fn)
    twins.train(batches(5))
    if setup.compile:
        assert_wholly_compiled(twins.step)


def test_an_argument_with_history_passes_its_gradient_on(setup):
    twins = Twins(setup, loss_fn=lambda model, hidden, y: cross_entropy(model[1:], hidden, y), steps_down=True)
    for x, y in batches(5):
        twins.hand(twins.hand.model[0](x), y)
        twins.step(twins.model[0](x.to(twins.model[0].weight.device)), y)
    twins.check()


def test_a_view_of_a_weight_that_the_loss_reads(setup):
    def loss_fn(model, x, y):
        return cross_entropy(model, x, y), model.alias.sum()

    twins = Twins(setup, loss_fn=loss_fn, steps_down=True)
    twins.edit(lambda model, _: setattr(model, "alias", model[0].weight.detach()))
    for _ in range(5):
        expected = twins.model.alias.sum()
        assert_close(twins.train([batch()])[0].aux, expected)


def test_steps_that_share_a_loss_stay_apart(compiled):
    everyone = [Twins(compiled, lambda width=width: nn.Linear(5, width)) for width in range(3, 13)]
    for twins in everyone * 2:
        twins.train(batches(2))
    for twins in everyone:
        assert_wholly_compiled(twins.step)
