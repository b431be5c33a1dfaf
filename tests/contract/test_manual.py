import contextlib
import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stepfn import Hooks, StepError, make_manual_step

from ..harness import HandLoop, Twins, assert_close, batch, batches, cross_entropy, mlp, sgd, state_of


def plain_step(optimizer, clip_norm=None):
    if clip_norm is not None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip_norm)
    optimizer.step()


def plain_ops(precision):
    return types.SimpleNamespace(
        backward=torch.Tensor.backward,
        step=plain_step,
        zero_grad=lambda optimizer: optimizer.zero_grad(),
        autocast=lambda: torch.autocast("cpu", enabled=precision == "bf16"),
        no_sync=contextlib.nullcontext,
    )


def gan():
    return nn.ModuleDict({"generator": nn.Linear(5, 5), "critic": nn.Sequential(mlp(), nn.Linear(3, 1))})


def penalty(critic, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def critic_loss(model, x, y):
    fake = model["generator"](x.flip(1))
    return F.softplus(model["critic"](fake)).mean() + F.softplus(-model["critic"](x)).mean()


def generator_loss(model, x, y):
    return F.softplus(-model["critic"](model["generator"](x.flip(1)))).mean()


def gan_update(model):
    optimizers = [sgd(model["generator"]), sgd(model["critic"])]

    def update(ops, x, y):
        ops.zero_grad(optimizers[1])
        with ops.no_sync(), ops.autocast():
            loss = critic_loss(model, x, y)
        ops.backward(loss)
        ops.backward(penalty(model["critic"], x))
        ops.step(optimizers[1], clip_norm=0.2)
        ops.zero_grad(optimizers[0])
        ops.backward(generator_loss(model, x, y), inputs=list(model["generator"].parameters()))
        ops.step(optimizers[0])
        return {"loss": loss}

    return update, optimizers


def sam_update(model):
    library = pytest.importorskip("pytorch_optimizer", reason="pytorch_optimizer is not installed here")
    optimizer = library.SAM(model.parameters(), torch.optim.SGD, rho=0.3, lr=0.1)

    def update(ops, x, y):
        for finish in (optimizer.first_step, optimizer.second_step):
            with ops.autocast():
                loss = cross_entropy(model, x, y)
            ops.backward(loss)
            finish(zero_grad=True)
        return {"loss": loss}

    return update, optimizer


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("make_model", "make_update"), [(gan, gan_update), (mlp, sam_update)])
def test_a_manual_step_equals_the_same_code_in_plain_torch(backend, make_model, make_update, precision):
    model = make_model()
    reference = copy.deepcopy(model)
    (update, optimizers), (by_hand, _) = make_update(model), make_update(reference)
    step = make_manual_step(update, model, optimizers, backend, precision=precision)
    tolerance = 1e-5 if backend == "cpu" or precision == "fp32" else 2e-2
    for args in batches(5):
        result = step(*args)
        assert not result["loss"].requires_grad
        assert_close(result["loss"].float(), by_hand(plain_ops(precision), *args)["loss"].detach().float(), tolerance)
    assert_close(state_of(model), state_of(reference), tolerance)


def test_manual_steps_fire_the_hooks(backend):
    log, model = [], gan()
    update, optimizers = gan_update(model)
    hooks = Hooks(
        lambda event: log.append(("backward", event.window, event.pass_index)),
        lambda event: log.append(("before", optimizers.index(event.optimizer))),
        lambda event: log.append(("after", bool(event.skipped), bool(event.grad_norm > 0))),
    )
    step = make_manual_step(update, model, optimizers, backend, hooks=hooks)
    step(*batch())
    log.clear()
    step(*batch())
    after = ("after", False, True)
    assert log == [
        ("backward", 1, 0),
        ("backward", 1, 1),
        ("before", 1),
        after,
        ("backward", 1, 2),
        ("before", 0),
        after,
    ]


def test_manual_backward_leaves_other_parameters_alone(backend):
    model = gan()
    step = make_manual_step(
        lambda ops, x, y: ops.backward(generator_loss(model, x, y)), model, sgd(model["generator"]), backend
    )
    step(*batch())
    assert [param.grad is None for param in model.parameters()] == [False] * 2 + [True] * 6


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (print, {"precision": "fp16"}, "bf16"),
        (mlp(), {}, "fn="),
        (lambda ops: ops.backward(torch.ones(2, requires_grad=True)), {}, "scalar"),
        (lambda ops: ops.backward(torch.ones(())), {}, "no gradient"),
        (lambda ops: ops.step(sgd(mlp())), {}, "optimizer="),
    ],
)
def test_bad_manual_input(fn, options, message):
    model = mlp()
    with pytest.raises(StepError, match=message):
        make_manual_step(fn, model, sgd(model), **options)()


def test_a_gradient_penalty_in_a_train_step(setup):
    def loss_fn(model, x, y):
        return cross_entropy(model, x, y) + penalty(model, x)

    Twins(setup, loss_fn=loss_fn, accumulate=2, steps_down=True).train(batches(8))


def test_two_accumulating_steps_leave_each_other_alone(setup):
    model = gan()
    reference = copy.deepcopy(model)
    parts = [("critic", critic_loss, 2), ("generator", generator_loss, 3)]
    steps = [setup.train_step(model, sgd(model[name]), n, loss_fn=loss_fn) for name, loss_fn, n in parts]

    def seeing_only(name, loss_fn):
        """The loss of a copy of the reference that shares just one part with it."""

        def loss(part, x, y):
            return loss_fn({**copy.deepcopy(dict(reference.items())), name: part}, x, y)

        return loss

    loops = [
        HandLoop(reference[name], sgd(reference[name]), seeing_only(name, fn), accumulate=n) for name, fn, n in parts
    ]
    for args in batches(12):
        for step, loop in zip(steps, loops):
            assert_close(step(*args).loss, loop(*args))
    assert_close(state_of(model), state_of(reference))
    assert all(param.requires_grad for param in model.parameters())
