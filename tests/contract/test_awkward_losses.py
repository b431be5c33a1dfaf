"""Operations, layouts and dtypes on which generated code, or a rewrite, can part from torch's own kernels."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..harness import Twins, assert_close, assert_identical, assert_wholly_compiled, batches, cross_entropy, mlp

AFTER_A_CONVOLUTION = [
    partial(F.pad, pad=(1, 2, 2, 1), mode="replicate"),
    partial(F.pad, pad=(1, 2, 2, 1), mode="reflect"),
    partial(F.avg_pool2d, kernel_size=32, ceil_mode=True),
    partial(F.avg_pool2d, kernel_size=4, stride=3, padding=1, ceil_mode=True),
    partial(F.max_pool3d, kernel_size=2),
    partial(F.avg_pool3d, kernel_size=3, ceil_mode=True),
    partial(F.adaptive_max_pool3d, output_size=3),
    lambda images: images[..., ::2, ::2] * F.max_pool2d((images > 0).to(torch.uint8), 2),
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_padding_and_pooling_between_convolutions(cpu, layout):
    def model():
        heads = (nn.Conv2d(4, 2, 1) for _ in range(2))
        return nn.ModuleList([nn.Conv2d(3, 4, 3, padding=1), *heads]).to(memory_format=layout)

    def loss_fn(model, x):
        first = model[0](x)
        # Without a batch dimension, channels-last images are refused by torch's own 3-d pooling.
        results = [
            apply(first if index not in (4, 5, 6) else first.contiguous())
            for index, apply in enumerate(AFTER_A_CONVOLUTION)
        ]
        results[:2] = [head(padded) for head, padded in zip(model[1:], results)]
        return sum((result - 1).square().mean() for result in results)

    twins = Twins(cpu, model, loss_fn=loss_fn)
    twins.train([(torch.randn(3, 3, 8, 8) + 1,) for _ in range(4)])
    assert_wholly_compiled(twins.step)


def test_layouts_that_torch_mispredicts_or_ignores(cpu):
    def loss_fn(model, volume, scores, labels):
        pooled = F.adaptive_max_pool3d(volume * model.bias, (2, 3, 2))
        pooled = pooled + F.fractional_max_pool2d(scores * model.bias, 2, (2, 3)).cumsum(3).mean()
        per_pixel = F.nll_loss((scores * model.bias).contiguous(), labels, reduction="none")
        return (pooled * torch.arange(2.0)).mean() + per_pixel.cumsum(1).mean() + (scores.mT % (3 + model.bias)).mean()

    volume = torch.randn(2, 3, 4, 4, 5).contiguous(memory_format=torch.channels_last_3d)
    args = volume, torch.randn(2, 3, 4, 4).mT, torch.randint(3, (4, 4, 2)).permute(2, 1, 0)
    Twins(cpu, lambda: nn.Linear(1, 1), loss_fn=loss_fn).train([args] * 4)


def test_sampling_around_transposed_tensors(cpu):
    def loss_fn(model, x):
        spread = x.exp().mT
        draws = torch.distributions.Normal(spread, spread / 9).sample(), torch.normal(0, spread), torch.normal(spread)
        return sum((model(x) * draw.mT).mean() for draw in draws)

    Twins(cpu, lambda: nn.Linear(4, 4), loss_fn=loss_fn).train([(torch.randn(2, 5, 4),) for _ in range(4)])


def test_remainders_and_quotients_of_large_numbers(cpu):
    def loss_fn(model, stamps):
        seconds, minute = stamps.float(), torch.tensor(60.0)
        quotients = seconds // 60, seconds.div(0.1, rounding_mode="floor"), seconds // minute
        return seconds.mean(), (
            stamps % 60.0,
            seconds % minute,
            seconds.clone().remainder_(7),
            1e9 % (seconds / 4096),
            *quotients,
        )

    stamps = torch.arange(16) * 1001 + 1_700_000_000
    assert_identical(cpu._replace(compile=True).eval_step(mlp(), loss_fn=loss_fn)(stamps).aux, loss_fn(None, stamps)[1])


def test_half_precision_compared_with_a_float_that_changes(cpu):
    scores = torch.linspace(0.5, 1, 129)

    def loss_fn(model, threshold):
        halves = scores.bfloat16(), scores.half()
        return scores.mean(), [(half >= threshold, half < threshold, half == threshold) for half in halves]

    evaluate = cpu.eval_step(mlp(), loss_fn=loss_fn)
    for threshold in (0.9 + 0.01 * call for call in range(9)):
        assert_identical(evaluate(threshold).aux, loss_fn(None, threshold)[1])


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda tensor: tensor * 1)
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, grad: -3 * grad)


def test_a_custom_backward_counts_under_torch_func(cpu):
    def loss_fn(model, x, y):
        slope = torch.func.grad(lambda point: model(Reversed.apply(point)).tanh().sum())(x)
        return (slope - 1).square().mean()

    Twins(cpu, loss_fn=loss_fn, steps_down=True).train(batches(5))


@pytest.mark.kernels
def test_threads_that_share_an_eval_step_get_their_own_losses(cpu):
    model, data, losses = mlp(), batches(2), [[], []]
    evaluate = cpu.eval_step(model)

    def work(index):
        losses[index] += [evaluate(*data[index]).loss for _ in range(1000)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for found, args in zip(losses, data):
        assert_close(torch.stack(found), cross_entropy(model, *args).expand(1000))
    assert model.training
