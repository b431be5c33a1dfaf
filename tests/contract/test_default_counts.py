"""With no `count_fn`, uneven micro-batches give the joined batch's loss and gradient, or are refused."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn

from ..harness import assert_close, assert_identical, assert_wholly_compiled, masked, mlp, sgd, state_of


def padded(loss):
    """Four rows of labels, of which the first two are nearly all padding."""
    x, y = torch.randn(4, 6, 5), torch.randint(3, (4, 6))
    y[:2, 1:] = -100
    return (lambda model, x, y: loss(model(x), y, model)), [(x[:2], y[:2]), (x[2:], y[2:])], (x, y)


def uneven(loss, pack=lambda x: x, unpack=lambda x: x, dim=0):
    x = torch.randn(8, 8, 5)
    x.narrow(dim, 6, 2).mul_(5)
    parts = [(pack(part.contiguous()),) for part in x.split(6, dim)]
    return (lambda model, packed: loss(model(unpack(packed).to(model[0].weight.device)))), parts, (pack(x),)


def flat_entropy(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def masked_mean(logits, y, _):
    mask = (y >= 0).float()
    return (logits.square().sum(-1) * mask).sum() / mask.sum().clamp(min=1)


def with_a_penalty(logits, y, model):
    return 0.01 * torch.stack([param.square().mean() for param in model.parameters()]).mean() + flat_entropy(logits, y)


def in_slots(out):
    losses = out.new_zeros(2)
    losses[0], losses[1] = out.square().mean(), out.abs().mean()
    return losses.mean()


class Graphs:
    def __init__(self, x):
        self.store = Store(x)

    def to(self, device):
        return Graphs(self.store.x.to(device))


class Store:
    def __init__(self, x):
        self.x = x


CASES = {
    "padded labels": lambda: padded(lambda logits, y, _: flat_entropy(logits, y)),
    "classes second": lambda: padded(lambda logits, y, _: F.cross_entropy(logits.transpose(1, 2), y)),
    "another ignored label": lambda: padded(lambda logits, y, _: flat_entropy(logits, y.clamp(min=0), ignore_index=0)),
    "class weights": lambda: padded(lambda logits, y, _: flat_entropy(logits, y, weight=logits.new_tensor([1, 2, 9]))),
    "label smoothing": lambda: padded(lambda logits, y, _: flat_entropy(logits, y, label_smoothing=0.1)),
    "masked mean": lambda: padded(masked_mean),
    "penalty": lambda: padded(with_a_penalty),
    "time-major": lambda: uneven(lambda out: out.square().mean(), dim=1),
    "criterion": lambda: uneven(lambda out: F.mse_loss(out, torch.zeros_like(out)) / 2, dim=1),
    "mean of means": lambda: uneven(lambda out: out.square().mean(0).mean()),
    "sum over a length": lambda: uneven(lambda out: out.square().sum() / out.shape[1], dim=1),
    "two terms": lambda: uneven(lambda out: out.square().mean() + 0.1 * out.abs().sum(-1).mean(), dim=1),
    "a list of losses": lambda: uneven(lambda out: sum(row.square().mean() for row in out) / len(out)),
    "half a sum over rows": lambda: uneven(lambda out: (out.square().sum() + out.sum() / 2) / 0.7 / 2 / len(out)),
    "a slice of means": lambda: uneven(lambda out: out.square().mean(0)[:2].nan_to_num().mean()),
    "means put in a tensor": lambda: uneven(in_slots),
    "a mean over a share": lambda: padded(lambda out, y, _: (out[..., 0] * (y >= 0)).mean() / (y >= 0).float().mean()),
    "a product over a count": lambda: padded(
        lambda out, y, _: out[..., 0].flatten() @ (y >= 0).float().flatten() / (y >= 0).sum()
    ),
    "an anchor": lambda: padded(
        lambda out, y, model: flat_entropy(out, y) + F.mse_loss(model[2].bias, out.new_ones(3))
    ),
    "numpy": lambda: uneven(lambda out: out.square().mean(), torch.Tensor.numpy, torch.from_numpy),
    "an object": lambda: uneven(lambda out: out.square().mean(), Graphs, lambda graphs: graphs.store.x),
}


@pytest.mark.parametrize("name", CASES)
def test_a_window_equals_the_joined_batch(setup, name):
    (loss_fn, parts, joined), model = CASES[name](), mlp()
    reference = copy.deepcopy(model)
    optimizer, step = sgd(reference), setup.train_step(model, sgd(model), 2, loss_fn=loss_fn)
    for _ in range(4):
        outputs = [step(*args) for args in parts]
        optimizer.zero_grad()
        (loss := loss_fn(reference, *joined)).backward()
        optimizer.step()
        assert_close(outputs[-1].window_loss, loss)
    assert_close(state_of(model), state_of(reference))
    assert name == "numpy" or "Not compiled" not in step.explain()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
def test_mean_loss_equals_the_joined_batch(name, mode):
    (loss_fn, parts, joined), model = CASES[name](), mlp()
    step = stepfn.make_eval_step(model, loss_fn=loss_fn, compile=False)
    with mode():
        assert_close(stepfn.mean_loss(step(*args) for args in parts), loss_fn(model, *joined))


def test_a_compiled_eval_step_weighs_labels_and_still_reports_rows(compiled):
    (loss_fn, parts, joined), model = CASES["padded labels"](), mlp()
    expected = loss_fn(model, *joined)
    step = compiled.eval_step(model, loss_fn=loss_fn)
    outputs = [step(*args) for args in parts * 3]
    assert_close(stepfn.mean_loss(outputs[2:]), expected)
    assert [output.count for output in outputs] == [2] * 6


def test_a_batch_with_no_labels_adds_nothing(setup):
    model, args = mlp(), masked(5)
    twin = copy.deepcopy(model)
    step, alone = setup.train_step(model, sgd(model), 2), setup.train_step(twin, sgd(twin))
    for window in [(masked(0), args), (args, masked(0))] * 3:
        assert not [step(*part) for part in window][-1].skipped
        alone(*args)
    assert_close(state_of(model), state_of(twin))
    if setup.compile:
        assert_wholly_compiled(step)


UNKNOWABLE = {
    "words and sentences": lambda: padded(lambda logits, y, _: flat_entropy(logits, y) + logits[:, 0].square().mean()),
    "a sum over padded labels": lambda: padded(lambda logits, y, _: flat_entropy(logits, y, reduction="sum")),
    "a time-major sum": lambda: uneven(lambda out: out.square().sum(), dim=1),
}


@pytest.mark.parametrize("name", UNKNOWABLE)
def test_a_weight_that_cannot_be_known_is_refused_only_where_it_matters(setup, name):
    if "padded" in name and not setup.on_cpu:
        pytest.skip("counting the labels of a sum would wait for the device")
    (loss_fn, (first, second), _), model = UNKNOWABLE[name](), mlp()
    step = setup.train_step(model, torch.optim.SGD(model.parameters(), 1e-4), 2, loss_fn=loss_fn)
    for _ in range(5):
        step(*first)
    before = state_of(model)
    with pytest.raises(stepfn.StepError, match="count_fn"):
        step(*second)
    assert step.pending == 1
    assert_identical(state_of(model), before)
    evaluate = setup.eval_step(model, loss_fn=loss_fn)
    with pytest.raises(stepfn.StepError, match="count_fn"):
        stepfn.mean_loss([evaluate(*first), evaluate(*second)])


@pytest.mark.parametrize("order", [1, -1])
def test_a_mean_over_classes_leaves_the_weight_to_the_other_term(order):
    def both(out):
        return sum([out.sigmoid().sum((0, 1)).reciprocal().mean(), out.square().mean()][::order])

    (loss_fn, parts, _), model = uneven(both), mlp()
    outputs = [stepfn.make_eval_step(model, loss_fn=loss_fn)(*args) for args in parts]
    assert_close(stepfn.mean_loss(outputs), outputs[0].loss * 0.75 + outputs[1].loss * 0.25)


@pytest.mark.parametrize("pack", [torch.Tensor.numpy, lambda x: types.SimpleNamespace(inner=Store(x))])
def test_a_sum_is_weighed_by_rows_wherever_they_are(pack):
    def unpack(packed):
        return packed.inner.x if hasattr(packed, "inner") else torch.from_numpy(packed)

    loss_fn, parts, _ = uneven(lambda out: out.square().sum(), pack, unpack)
    step = stepfn.make_eval_step(nn.Sequential(nn.Linear(5, 2)), loss_fn=loss_fn)
    outputs = [step(*args) for args in parts]
    assert_close(stepfn.mean_loss(outputs), outputs[0].loss * 0.75 + outputs[1].loss * 0.25)


def test_a_window_of_format_1_goes_on_in_rows():
    (loss_fn, parts, joined), model = uneven(lambda out: out.square().mean()), mlp()
    step = stepfn.make_train_step(model, sgd(model), accumulate=2, loss_fn=loss_fn, count_fn=len)
    step(*parts[0])
    state = {**step.state_dict(), "format": 1}
    del state["window"]["basis"]
    step = stepfn.make_train_step(model, sgd(model), accumulate=2, loss_fn=loss_fn)
    step.load_state_dict(state)
    step.load_state_dict(step.state_dict())
    expected = loss_fn(model, *joined)
    assert_close(step(*parts[1]).window_loss, expected)
