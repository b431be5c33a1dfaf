"""A user's script, which must pass `mypy --strict` against the installed package, and run.

Strict mode reports an ignore that is not needed, so each one in `mistakes` asserts that mypy catches that mistake.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import assert_type

import stepfn
from stepfn import EarlyStopping, HookEvent, Hooks, Ops, TrainStep, make_eval_step, make_train_step, mean_loss
from stepfn.testing import assert_accumulates, assert_agree, assert_overfits, assert_updates, record_events


def loss_fn(model: nn.Linear, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def count_fn(x: Tensor, y: Tensor) -> Tensor:
    return (y != -100).sum()


def normalised(params: dict[str, Tensor], grads: dict[str, Tensor], grad_at: object) -> dict[str, Tensor]:
    norm = assert_type(stepfn.global_norm(grads), Tensor)
    return {name: grad / norm for name, grad in grads.items()}


def log(event: HookEvent) -> None:
    assert_type(event.window, int)
    assert_type(event.loss, Tensor)


def build(model: nn.Linear, rule: stepfn.GradRule, hooks: Hooks) -> TrainStep:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return make_train_step(
        model,
        [optimizer],
        torch.device("cpu"),
        accumulate=2,
        loss_fn=loss_fn,
        count_fn=stepfn.count_tokens(key=1),
        grad_rule=rule,
        clip_norm=1,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999),
        hooks=[Hooks(on_after_optimizer_step=log), hooks],
        compile=False,
    )


def train(model: nn.Linear, x: Tensor, y: Tensor, path: Path) -> None:
    evaluate, stopper = make_eval_step(model, loss_fn=loss_fn, compile=False), EarlyStopping(patience=3)
    with build(model, normalised, Hooks()) as step:
        assert_type(step, TrainStep)
        for _ in range(10):
            assert_type(step(x, y).loss, Tensor)
            last = step.flush()
            if last is not None and last.window_loss is not None:
                assert_type(last.window_loss, Tensor)
            loss = assert_type(mean_loss(evaluate(x, y) for _ in range(2)), Tensor)
            stopper = assert_type(stopper.after(loss, keep=model.state_dict()), EarlyStopping)
            if stopper.should_stop:
                break
        stepfn.save(step.state_dict(), path)
        step.load_state_dict(torch.load(path, weights_only=True))
    model.load_state_dict(EarlyStopping.from_state_dict(stopper.state_dict()).kept)


def train_manually(model: nn.Linear, x: Tensor, y: Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def update(ops: Ops, x: Tensor, y: Tensor) -> None:
        ops.zero_grad(optimizer)
        with ops.no_sync(), ops.autocast():
            ops.backward(loss_fn(model, x, y))
        ops.step(optimizer, clip_norm=1.0)

    stepfn.make_manual_step(update, model, optimizer)(x, y)


def check(model: nn.Linear, x: Tensor, y: Tensor) -> None:
    hooks, events = record_events()
    step = build(model, stepfn.sam(rho=0.05), hooks)
    assert_updates(step, model, (x, y))
    assert_overfits(step, (x, y))
    assert_accumulates(model, (x, y), loss_fn=loss_fn, count_fn=count_fn)
    assert_agree(step, step, [(x, y)])
    assert_type(events[0].grads["weight"], Tensor)


def mistakes(model: nn.Linear, optimizer: torch.optim.SGD) -> None:
    make_train_step(optimizer, model)  # type: ignore[arg-type]
    make_train_step(model, optimizer, precision="half")  # type: ignore[arg-type]
    make_train_step(model, optimizer, compile="always")  # type: ignore[arg-type]
    make_train_step(model, optimizer, hooks=log)  # type: ignore[arg-type]
    make_train_step(model, optimizer, grad_rule=stepfn.sam)  # type: ignore[arg-type]
    make_train_step(model, optimizer)().grad_norm.item()  # type: ignore[union-attr]
    with stepfn.testing.assert_no_recompile(model):  # type: ignore[arg-type]
        pass


if __name__ == "__main__":
    torch.manual_seed(0)
    inputs, labels = torch.eye(4), torch.tensor([0, 1, 2, 0])
    check(nn.Linear(4, 3), inputs, labels)
    train_manually(nn.Linear(4, 3), inputs, labels)
    with tempfile.TemporaryDirectory() as folder:
        train(nn.Linear(4, 3), inputs, labels, Path(folder) / "step.pt")
