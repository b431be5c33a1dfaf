"""The CPU device's forms of sums and convolutions, against torch's own kernels."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from ..harness import Setup, Twins, assert_close

aten = torch.ops.aten


def compare(device, function, *shapes):
    from stepfn.compiler.xla.cpu_forms import WithForms

    values = [torch.randn(shape) for shape in shapes]
    results = WithForms(make_fx(function)(*values)).run(*(value.to(device) for value in values))
    assert_close(list(results), function(*values), 1e-3)


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding", "of_images"),
    [
        (3, (3, 2), (2, 1), (1, 0), False),
        (6, (3, 3), (2, 2), (1, 1), True),
        (6, (1, 4), (2, 2), (0, 2), True),
        (6, (2, 3), (1, 3), (0, 0), True),
    ],
)
def test_convolutions(torch_xla, channels, kernel, stride, padding, of_images):
    settings = stride, padding, (1, 1), False, (0, 0), 1

    def function(images, weight, bias):
        result = aten.convolution(images, weight, bias, *settings)
        grads = aten.convolution_backward(result.sin(), images, weight, [9], *settings, [of_images, True, True])
        return [result, *(grad for grad in grads if grad is not None)]

    compare(torch_xla.device(), function, (6, channels, 17, 20), (9, channels, *kernel), (9,))


@pytest.mark.parametrize("shape", [(24, 5, 10, 31), (1, 5, 257, 1)], ids=["in stages", "a prime"])
def test_sums_of_images(torch_xla, shape):
    def function(images, weight):
        x = aten.convolution(images, weight / 8, None, (1, 1), (0, 0), (1, 1), False, (0, 0), 1)
        sums = [x.sum() / 8, x.sum((2, 0, 3), True), x.mean(0), x.sum(-1), x.mean((-1, -2)), x.sum(1, True)]
        return [*sums, *torch.var_mean(x, (0, 2, 3), correction=0)]

    compare(torch_xla.device(), function, shape, (130, 5, 1, 1))


def test_a_convolutional_network_trains_as_by_hand():
    def model():
        stem = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU(inplace=True)
        return nn.Sequential(*stem, nn.Conv2d(16, 8, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 8 * 9, 3))

    data = [(torch.randn(8, 3, 16, 18), torch.randint(3, (8,))) for _ in range(3)]
    Twins(Setup("xla", "auto"), model, clip_norm=0.5, tolerance=1e-4).train(data)
