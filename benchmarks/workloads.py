"""The models and data. Every recipe trains them with AdamW and a clip norm of 1."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]


def loss_fn(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def mlp(inputs, hidden, classes):
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, classes)
    )


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary, length, width, heads, layers):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


def cnn():
    def stage(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    stages = (*stage(3, 32, 1), *stage(32, 32, 2), *stage(32, 64, 1), *stage(64, 64, 2))
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def labelled(*shape):
    return lambda: (torch.randn(shape), torch.randint(10, shape[:1]))


def text(vocabulary, *shape):
    return lambda: (torch.randint(vocabulary, shape), torch.randint(vocabulary, shape))


WORKLOADS = {
    "small-mlp": Workload(lambda: mlp(64, 64, 10), labelled(32, 64)),
    "larger-mlp": Workload(lambda: mlp(784, 512, 10), labelled(64, 784)),
    "small-gpt": Workload(lambda: GPT(1000, 64, width=128, heads=4, layers=4), text(1000, 8, 64)),
    "small-cnn": Workload(cnn, labelled(32, 3, 32, 32)),
}
