"""The CPU's forms of matrix products, sums over rows, one query's attention and the gradient's norm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..harness import Twins, assert_close, assert_wholly_compiled, batch, batches, deep_mlp, poisoned


def wide_mlp(*widths):
    layers = (layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh()))
    return nn.Sequential(*layers, nn.Linear(widths[-1], 3))


@pytest.mark.parametrize(
    ("rows", "widths"),
    [
        pytest.param(28, (5, 52, 37), marks=pytest.mark.kernels, id="inline, by blocks of rows"),
        pytest.param(30, (5, 51, 37), id="too uneven for blocks"),
        pytest.param(130, (5, 131, 1030, 133), id="wide"),
    ],
)
def test_products_of_each_size(cpu, monkeypatch, rows, widths):
    monkeypatch.setattr("stepfn.compiler.cpu.products.is_amd", lambda: True)
    twins = Twins(cpu, lambda: wide_mlp(*widths))
    twins.train(batches(5, rows))
    assert_wholly_compiled(twins.step)


@pytest.mark.parametrize("lengths", [pytest.param([70] * 4, marks=pytest.mark.kernels), [70, 70, 71, 73, 72, 75, 9]])
def test_bias_and_norm_gradients_of_many_rows(cpu, lengths):
    def model():
        return nn.Sequential(nn.Linear(5, 130), nn.LayerNorm(130), nn.Tanh(), nn.Linear(130, 3))

    twins = Twins(cpu, model, loss_fn=lambda model, x: model(x).square().mean())
    twins.train([(torch.randn(16, length, 5),) for length in lengths])
    assert_wholly_compiled(twins.step)


def hiding_one_whole_row():
    mask = torch.rand(8, 1, 1, 7) < 0.6
    mask[3] = False
    return mask


ONE_QUERY = {
    "masked": (hiding_one_whole_row, {"scale": 0.3}),
    "masked by a number": (lambda: ~hiding_one_whole_row() * -1e9, {}),
    "plain": (lambda: None, {}),
    "biased": (lambda: torch.randn(1, 7), {}),
    "causal": (lambda: None, {"is_causal": True}),
    "grouped": (lambda: None, {"enable_gqa": True}),
}


@pytest.mark.parametrize("name", [pytest.param("masked", marks=pytest.mark.kernels), *list(ONE_QUERY)[1:]])
def test_attention_of_one_query(cpu, name):
    make_mask, options = ONE_QUERY[name]

    def loss_fn(model, x, mask):
        query, *others = model(x).unflatten(2, (3, 4, 6)).permute(2, 0, 3, 1, 4)
        key, value = (item[:, : 2 if name == "grouped" else 4] for item in others)
        mixed = F.scaled_dot_product_attention(query[:, :, 2:3], key, value, mask, **options)
        return mixed.transpose(1, 2).reshape(8, 24).cumsum(1).sin().mean()

    twins = Twins(cpu, lambda: nn.Linear(5, 72), loss_fn=loss_fn)
    twins.train([(torch.randn(8, 7, 5), make_mask()) for _ in range(5)])
    assert_wholly_compiled(twins.step)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:stepfn skipped")
def test_the_norm_of_gradients_in_any_layout(cpu, two_threads):
    def model():
        convolution = nn.Conv2d(5, 6, 2, padding=1).to(memory_format=torch.channels_last)
        layers = [nn.Unflatten(1, (5, 1, 1)), convolution, nn.Flatten(), nn.Linear(24, 5), *deep_mlp()]
        layers[3].weight = nn.Parameter(layers[3].weight.detach().t().contiguous().t())
        return nn.Sequential(*layers)

    twins = Twins(cpu, model, clip_norm=0.01)
    twins.train(batches(4))
    x, y = batch()
    grads = torch.autograd.grad(F.cross_entropy(twins.hand.model(x), y), list(twins.hand.model.parameters()))
    assert_close(twins.train([(x, y)])[0].grad_norm, torch.cat([grad.flatten() for grad in grads]).norm())
    torch.set_num_threads(5)
    twins.train(batches(2))
    assert twins.step(*poisoned()).skipped
    twins.check()
