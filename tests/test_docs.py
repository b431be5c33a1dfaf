"""The code in the docs runs, and does what the text says."""

import copy
import re
from pathlib import Path

import optree
import pytest
import torch

import stepfn

from .harness import CAPTURES_OPTREE, assert_close, batch, batches, cross_entropy, mlp, sgd

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def names_a_reader_has():
    model = mlp()
    modules = {"torch": torch, "optree": optree, "stepfn": stepfn, "make_train_step": stepfn.make_train_step}
    loaders = {"train_loader": batches(6), "val_loader": batches(2)}
    return {**modules, **loaders, "model": model, "optimizer": sgd(model), "loss_fn": cross_entropy}


def test_the_readmes_loop_stops_with_the_best_weights():
    names = names_a_reader_has()
    exec(examples("README.md")[0], names)
    assert names["stopper"].should_stop
    assert_close(stepfn.mean_loss(names["evaluate"](*args) for args in names["val_loader"]), names["stopper"].best)


@pytest.fixture
def rules_page():
    names = names_a_reader_has()
    for example in examples("docs/rules.md"):
        exec(example, names)
        if "step" in names:
            before = names["model"][0].weight.clone()
            names.pop("step")(*batch())
            assert not torch.equal(names["model"][0].weight, before)
    return names


def test_centralised_updates_keep_each_rows_mean(setup, rules_page):
    model = mlp()
    before = model[0].weight.detach().clone()
    step = setup.train_step(model, sgd(model), grad_rule=rules_page["centralise"])
    for args in batches(5):
        step(*args)
    assert_close(model[0].weight.detach().mean(1), before.mean(1))
    assert not torch.allclose(model[0].weight.cpu(), before)
    assert "Not compiled" not in step.explain()


def test_extragradient_takes_the_gradient_a_step_ahead(setup, rules_page):
    model = mlp()
    step = setup.train_step(model, torch.optim.SGD(model.parameters(), 1.0), grad_rule=rules_page["extragradient"])
    for args in batches(5):
        before, ahead = (copy.deepcopy(model).cpu() for _ in range(2))
        cross_entropy(ahead, *args).backward()
        torch.optim.SGD(ahead.parameters(), 0.1).step()
        (grad,) = torch.autograd.grad(cross_entropy(ahead, *args), ahead[0].weight)
        step(*args)
        assert_close(model[0].weight, before[0].weight - grad)
    assert not CAPTURES_OPTREE or "Not compiled" not in step.explain()
