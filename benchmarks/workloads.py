"""What is trained, and how. Every recipe clips the norm at 1."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import models


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def ppo(model, states, actions, old_log_probs, advantages, returns):
    policy = torch.distributions.Categorical(logits=model["actor"](states), validate_args=False)
    ratio = (policy.log_prob(actions) - old_log_probs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    return 0.5 * F.mse_loss(model["critic"](states).squeeze(1), returns) - gain - 0.01 * policy.entropy().mean()


def hugging_face(model, tokens, mask, labels):
    return model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def causal(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, ...]]
    loss_fn: Callable = cross_entropy
    optimizer: Callable | None = None  # of the parameters and the rate; `None` is torch's AdamW
    accumulate: int = 1
    precision: str = "fp32"
    scheduled: bool = False
    hooked: bool = False  # a hook reads one gradient before each update
    sam: bool = False
    composed: bool = False  # it clips by value in place of the norm, and keeps an average of the weights
    evaluates: bool = False
    breaks: bool = False  # the loss has a graph break outside the model
    retraces: bool = False  # and torch.compile would compile it again on every call
    varies: bool = False  # the batches differ in length
    batches: int = 256  # enough that no model memorises them: a loss near 0 brings slow denormal numbers
    drops: bool = False  # it has dropout
    tolerance: float = 1e-4  # of a loss; wider with bf16, and where rounding tips many ReLUs


def labelled(*shape):
    return lambda: (torch.randn(shape), torch.randint(10, shape[:1]))


def text(vocabulary, *shape, tensors=2):
    return lambda: tuple(torch.randint(vocabulary, shape) for _ in range(tensors))


def transitions(rows=64):
    return (
        torch.randn(rows, 8),
        torch.randint(4, (rows,)),
        -1 - torch.rand(rows),
        torch.randn(rows),
        torch.randn(rows) * 3,
    )


def padded_sentences(rows=16):
    length = random.randrange(32, 65)
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))
    return torch.randint(8000, (rows, length)) * mask, mask.long(), torch.randint(2, (rows,))


def clicks(rows=512):
    return torch.randint(50_000, (rows, 8)), torch.randint(2, (rows,))


SMALL_MLP = Workload(lambda: models.mlp(64, 64, 10), labelled(32, 64))
LARGER_MLP = Workload(lambda: models.mlp(784, 512, 10), labelled(64, 784))
SMALL_GPT = Workload(models.GPT, text(1000, 8, 64))

WORKLOADS = {
    "policy": Workload(models.actor_critic, transitions, ppo, scheduled=True),
    "small-mlp": SMALL_MLP,
    "larger-mlp": LARGER_MLP,
    "larger-mlp-sam": LARGER_MLP._replace(sam=True),
    "residual-mlp": Workload(models.residual_mlp, labelled(256, 128), accumulate=4, scheduled=True),
    "small-gpt": SMALL_GPT,
    "small-gpt-eval": SMALL_GPT._replace(evaluates=True),
    "bert": Workload(models.bert, padded_sentences, hugging_face, varies=True, drops=True),
    "gpt2-bf16": Workload(
        models.gpt2, text(8000, 4, 128, tensors=1), causal, precision="bf16", drops=True, tolerance=0.02
    ),
    "lora": Workload(models.lora, text(8000, 4, 64, tensors=1), causal, accumulate=2, drops=True),
    "lstm": Workload(models.Recurrent, text(2000, 32, 32)),
    "recommender": Workload(models.Recommender, clicks, hooked=True),
    "small-cnn": Workload(models.cnn, labelled(32, 3, 32, 32)),
    "resnet-18": Workload(models.resnet18, labelled(16, 3, 64, 64), tolerance=0.01),
}
# Enough work to fill a GPU.
LARGE = {
    "gpt-160m": Workload(
        lambda: models.GPT(50_304, 512, 768, 12, 12), text(50_304, 16, 512), precision="bf16", tolerance=0.02
    ),
    "resnet-18-224": Workload(
        models.resnet18, labelled(128, 3, 224, 224), precision="bf16", batches=12, tolerance=0.02
    ),
}
BASIC = ("small-mlp", "larger-mlp", "small-gpt", "small-cnn")


def stack(depth, width, rows):
    def model():
        return nn.Sequential(*(models.Residual(width, width) for _ in range(depth)), nn.Linear(width, 10))

    return Workload(model, labelled(rows, width))


# One model, then ten times its batch, and ten times its depth and so its parameter tensors.
SCALED = {"base": stack(4, 256, 128), "batch-x10": stack(4, 256, 1280), "depth-x10": stack(40, 256, 128)}
