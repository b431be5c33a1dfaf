import copy
import weakref

import pytest
import torch
from torch import nn

from stepfn import StepError, mean_loss

from ..harness import (
    assert_close,
    assert_identical,
    batch,
    batches,
    compiles,
    count_labels,
    cross_entropy,
    masked,
    mlp,
    sgd,
    state_of,
    with_dropout,
)


@pytest.mark.kernels
def test_runs_in_eval_mode_on_the_current_weights(any_setup):
    def loss_fn(model, x, y):
        return cross_entropy(model, x, y), model(x)

    model = with_dropout()
    evaluate = any_setup.eval_step(model, loss_fn=loss_fn)
    step = any_setup._replace(compile=False).train_step(model, sgd(model))
    outputs, expected = [], []
    for args in batches(5):
        step(*args)
        before = state_of(model)
        outputs.append(evaluate(*args))
        assert_identical(state_of(model), before)
        with torch.no_grad():
            expected.append((*loss_fn(copy.deepcopy(model).cpu().eval(), *args), 8))
    assert_close([tuple(output) for output in outputs], expected)
    assert not outputs[-1].loss.requires_grad
    assert len(compiles(evaluate)) == (1 if any_setup.compile else 0)


def test_each_modules_mode_is_restored_also_after_an_error(setup):
    model = nn.Sequential(with_dropout(), nn.Dropout())
    model[0].eval()
    model[0][2].train()
    modes = [module.training for module in model.modules()]
    evaluate = setup.eval_step(model)
    for args in batches(4):
        evaluate(*args)
        assert [module.training for module in model.modules()] == modes
    with pytest.raises(RuntimeError):
        evaluate(torch.randn(8, 4), batch()[1])
    assert [module.training for module in model.modules()] == modes


def test_a_modules_own_train_method_is_used_both_ways(setup):
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(5, 3))
    evaluate = setup.eval_step(model, loss_fn=lambda m, x, y: (cross_entropy(m, x, y), m[0].merged))
    assert all(evaluate(*args).aux for args in batches(4))
    assert not model[0].merged


@pytest.mark.parametrize("sizes", [(4, 4, 2), (7, 3), (1,) * 10])
def test_the_mean_does_not_depend_on_the_batch_size(setup, sizes):
    model, (x, y) = mlp(), batch(10)
    expected = cross_entropy(model, x, y).detach()
    evaluate = setup.eval_step(model)
    for _ in range(3):
        assert_close(mean_loss(map(evaluate, x.split(sizes), y.split(sizes))), expected)


def test_masked_batches_count_for_what_they_hold(setup):
    model, data = mlp(), [masked(valid) for valid in (0, 3, 8, 0)]
    expected = cross_entropy(model, *map(torch.cat, zip(*data))).detach()
    evaluate = setup.eval_step(model, count_fn=count_labels)
    assert_close(mean_loss(evaluate(*args) for args in data), expected)
    assert mean_loss([evaluate(*masked(0))]).isnan()


def test_mean_loss_does_not_hold_on_to_outputs(setup):
    evaluate = setup.eval_step(mlp(), loss_fn=lambda m, x, y: (cross_entropy(m, x, y), m(x)))
    earlier = []

    def outputs():
        for args in batches(6):
            output = evaluate(*args)
            assert all(reference() is None for reference in earlier[3:-1])
            earlier.append(weakref.ref(output.aux))
            yield output

    mean_loss(outputs())


def test_an_unknown_count_matters_only_to_the_mean(setup):
    evaluate = setup.eval_step(mlp(), loss_fn=lambda m, x, weights: (m(x) @ weights).sum())
    output = evaluate(torch.randn(8, 5), torch.ones(3))
    assert output.count is None
    with pytest.raises(StepError, match="count_fn"):
        mean_loss([output])


@pytest.mark.parametrize(("outputs", "message"), [([], "no outputs"), ([torch.ones(())], "not a Tensor")])
def test_mean_loss_refuses_other_input(outputs, message):
    with pytest.raises(StepError, match=message):
        mean_loss(outputs)
