"""Train a classifier on scikit-learn's handwritten digits. `train` is the example to copy."""

from __future__ import annotations

import logging
import statistics
import time
from typing import Callable, Tuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from stepfn import EarlyStopping, make_eval_step, make_train_step, mean_loss

Data = Tuple[Tensor, Tensor]

BATCH_SIZE = 32
ACCUMULATE = 2
MOST_EPOCHS = 100


def make_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def loss_fn(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, training: Data, validation: Data
) -> Callable[..., object]:
    step = make_train_step(model, optimizer, accumulate=ACCUMULATE, loss_fn=loss_fn, clip_norm=1.0)
    evaluate = make_eval_step(model, loss_fn=loss_fn)
    stopper = EarlyStopping(patience=10)

    with logging_redirect_tqdm(), tqdm(range(MOST_EPOCHS), unit="epoch") as epochs:
        for _ in epochs:
            for x, y in batches(training):
                step(x, y)
            step.flush()
            validation_loss = mean_loss(evaluate(x, y) for x, y in batches(validation))
            stopper = stopper.after(validation_loss, keep=model.state_dict())
            epochs.set_postfix(validation_loss=float(validation_loss))
            if stopper.should_stop:
                break

    model.load_state_dict(stopper.kept)
    return step


def batches(data: Data) -> list[Data]:
    x, y = data
    return [(x[rows], y[rows]) for rows in torch.randperm(len(x)).split(BATCH_SIZE)]


def load_splits() -> tuple[Data, Data, Data]:
    """Training, validation and held-out test images, from the UCI digits of E. Alpaydin and C. Kaynak."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    rest, test = train_test_split(range(len(y)), test_size=360, stratify=labels, random_state=0)
    training, validation = train_test_split(rest, test_size=256, stratify=labels[rest], random_state=0)
    return (x[training], y[training]), (x[validation], y[validation]), (x[test], y[test])


def compare_speed(step: Callable[..., object], data: list[Data]) -> tuple[float, float]:
    """Calls per second of `step` and of a plain loop doing the same work, taking turns."""
    model, optimizer = make_model()

    def with_stepfn() -> None:
        for x, y in data:
            step(x, y)

    def by_hand() -> None:
        for index, (x, y) in enumerate(data, start=1):
            (loss_fn(model, x, y) / ACCUMULATE).backward()
            if index % ACCUMULATE == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    def rate(epoch: Callable[[], None]) -> float:
        start = time.perf_counter()
        epoch()
        return len(data) / (time.perf_counter() - start)

    ours, theirs = zip(*((rate(with_stepfn), rate(by_hand)) for _ in range(15)))
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    logging.basicConfig(format="%(message)s")  # without a handler to redirect, tqdm lets messages run into its bar
    torch.manual_seed(0)
    training, validation, (x, y) = load_splits()
    model, optimizer = make_model()
    step = train(model, optimizer, training, validation)
    accuracy = (model(x).argmax(dim=1) == y).float().mean()
    print(f"Held-out accuracy: {accuracy:.1%} of {len(y)} images")
    ours, theirs = compare_speed(step, batches(training)[:32])
    print(f"Steps per second, once compiled: {ours:,.0f}, against {theirs:,.0f} in a plain loop ({ours / theirs:.1f}x)")
