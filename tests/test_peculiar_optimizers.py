"""Optimizers and batches that need more than the usual, against the loop that their own docs give."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import stepfn
from stepfn import StepError, make_train_step

from .harness import Twins, assert_close, batch, batches, cross_entropy, mlp, poisoned, seed, sgd, state_of
from .test_ecosystem import DEFAULTS, library, pytestmark, tiny_llama  # noqa: F401


def private(model):
    opacus = library("opacus")
    settings = {"noise_multiplier": 0.5, "max_grad_norm": 0.3, "expected_batch_size": 8}
    return opacus.GradSampleModule(model), opacus.optimizers.DPOptimizer(sgd(model), **settings)


def by_hand(model, optimizer, windows, divides=True, **backward):
    seed(1)
    for window in windows:
        for args in window:
            (cross_entropy(model, *args) / (len(window) if divides else 1)).backward(**backward)
        optimizer.step()
        optimizer.zero_grad()
    seed(1)


@pytest.mark.filterwarnings("ignore:stepfn skipped", "ignore:Full backward hook")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_opacus(accumulate):
    model, windows = mlp(), [batches(accumulate) for _ in range(5)]
    twin, bad = copy.deepcopy(model), poisoned()
    windows[1][0] = batch(0)  # as Poisson sampling can give
    by_hand(*private(twin), windows, divides=False)
    step = make_train_step(*private(model), accumulate=accumulate, loss_fn=cross_entropy)
    for window in (*windows[:3], [bad] * accumulate, *windows[3:]):
        for x, y in window:
            with pytest.raises(IndexError):
                step(bad[0], bad[1] + 9)
            step(x, y)
    assert_close(state_of(model), state_of(twin))
    with pytest.raises(StepError, match="cannot go with clip_norm"):
        make_train_step(*private(mlp()), clip_norm=1.0)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", ["timm.optim.Adahessian", "pytorch_optimizer.AdaHessian", "pytorch_optimizer.SophiaH"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_optimizers_that_differentiate_the_gradient(name, accumulate):
    package, _, name = name.rpartition(".")
    kind, model, windows = getattr(library(package), name), mlp().double(), [batches(accumulate) for _ in range(4)]
    twin, windows = copy.deepcopy(model), [[(x.double(), y) for x, y in window] for window in windows]
    by_hand(twin, kind(twin.parameters(), 0.01), windows, create_graph=True)
    step = make_train_step(model, kind(model.parameters(), 0.01), accumulate=accumulate, loss_fn=cross_entropy)
    outputs = [step(*args) for window in windows for args in window]
    assert_close(state_of(model), state_of(twin), 1e-9)
    assert not outputs[-1].grad_norm.requires_grad
    assert "differentiates the gradients again" in step.explain()


class SignDescent:
    def __init__(self, model):
        self.param_groups, self.steps = [{"params": list(model.parameters())}], 0

    def step(self):
        self.steps += 1
        for param in self.param_groups[0]["params"]:
            param.data -= param.grad.sign() / 100 / self.steps

    def state_dict(self):
        return {"state": {}, "steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_an_optimizer_that_is_no_subclass():
    twins, other = (Twins(DEFAULTS, optimizer=SignDescent, steps_down=True) for _ in range(2))
    twins.train(batches(5))
    assert "Compiled forward and backward" in twins.step.explain()
    other.step.load_state_dict(twins.step.state_dict())
    assert other.optimizer.steps == 5


def test_a_timm_scheduler_that_counts_epochs_is_refused():
    optimizer = sgd(model := mlp())
    with pytest.raises(StepError, match="t_in_epochs=False"):
        make_train_step(model, optimizer, scheduler=library("timm.scheduler").CosineLRScheduler(optimizer, 10))


@pytest.mark.parametrize("compile", [False, True])
def test_a_tokenizers_output_passed_by_position(compile):
    model, tokens = tiny_llama(), torch.ones(2, 4, dtype=torch.int64)
    encoding = library("transformers").BatchEncoding({"input_ids": tokens, "labels": tokens})
    options = {"compile": compile}
    for step in (make_train_step(model, sgd(model), **options), stepfn.make_predict_step(model, **options)):
        with pytest.raises(StepError, match=r"given a BatchEncoding .* `step\(\*\*batch\)`"):
            step(encoding)


def test_a_models_own_error_about_a_dict_passes_through():
    class Reader(nn.Linear):
        def forward(self, batch):
            return batch["x"].missing

    with pytest.raises(AttributeError, match="missing"):
        stepfn.make_eval_step(Reader(1, 1))({"x": batch()[0]})


@pytest.mark.parametrize("metric", [np.float32(0.5), np.array(0.5), np.array([0.5], np.float16)], ids=repr)
def test_early_stopping_takes_numpys_numbers(metric):
    assert stepfn.EarlyStopping(1).after(metric).best == 0.5
