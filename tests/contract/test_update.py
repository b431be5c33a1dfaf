import copy
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import stepfn

from ..harness import (
    CAN_COMPILE,
    Setup,
    Twins,
    adamw,
    assert_close,
    assert_identical,
    assert_wholly_compiled,
    batch,
    batches,
    compiles,
    cross_entropy,
    mlp,
    poisoned,
    sgd,
    state_of,
    with_batch_norm,
)

pytestmark = pytest.mark.filterwarnings("ignore:stepfn skipped")
modern = pytest.mark.skipif(not CAN_COMPILE, reason="torch 2.0 has no fused optimizers or fp16 on the CPU")

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, maximize=True),
    "adam": partial(optim.Adam, weight_decay=0.1, amsgrad=True),
    "adamw": partial(optim.AdamW, betas=(0.4, 0.9), foreach=True),
    "nadam": optim.NAdam,
    "radam": partial(optim.RAdam, lr=0.05),
    "adamax": optim.Adamax,
    "adadelta": optim.Adadelta,
    "adagrad": partial(optim.Adagrad, lr_decay=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_match_over_a_schedule_from_zero_to_zero(setup, name):
    schedule = partial(lr_scheduler.LambdaLR, lr_lambda=lambda update: max(0, 1 - abs(update - 8) / 5))
    twins = Twins(setup, optimizer=lambda model: OPTIMIZERS[name](model.parameters()), scheduler=schedule)
    twins.train(batches(15))
    if setup.compile:
        assert_wholly_compiled(twins.step)
        assert len(compiles(twins.step)) == 1


@pytest.mark.kernels
@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="needs torch.optim.Muon")
def test_muon_beside_adamw_shares_one_norm(setup):
    def both(model):
        return [optim.Muon([model[0].weight, model[2].weight], lr=0.02), optim.AdamW([model[0].bias, model[2].bias])]

    def schedulers(optimizers):
        return [lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]

    # Muon orthogonalises in bfloat16.
    twins = Twins(setup, optimizer=both, scheduler=schedulers, clip_norm=0.1, tolerance=1e-3 if setup.on_cpu else 1e-2)
    twins.train(batches(6))
    if setup.compile:
        assert_wholly_compiled(twins.step)
        assert "recompiled" not in twins.step.explain()


def test_the_schedule_advances_once_per_window_skipped_or_not(setup):
    model = mlp()
    optimizer = sgd(model)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = setup.train_step(model, optimizer, 2, scheduler=scheduler)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lr_scheduler.*")
        for args in [poisoned(), *batches(6)]:
            step(*args)
        step.flush()
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (4, 0.1 / 16)


def test_one_cycle_changes_momentum_without_recompiling(setup):
    schedule = partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=51)
    twins = Twins(setup, optimizer=adamw, scheduler=schedule)
    twins.train(batches(50))
    assert type(twins.optimizer.param_groups[0]["lr"]) is float
    assert len(compiles(twins.step)) == (1 if setup.compile else 0)


def test_grad_norm_is_the_norm_before_clipping(setup):
    model = mlp()
    step = setup.train_step(model, sgd(model), clip_norm=0.01)
    for args in batches(4):
        reference = copy.deepcopy(model).cpu()
        cross_entropy(reference, *args).backward()
        assert_close(step(*args).grad_norm, torch.cat([p.grad.flatten() for p in reference.parameters()]).norm())


class Counting(nn.Module):
    """Rebinds its buffer, where BatchNorm edits in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("constant", torch.ones(1).expand(4))

    def forward(self, x):
        self.total = self.total + x.detach().sum()
        return x


@pytest.mark.parametrize("kernel", [{}, {"foreach": True}, pytest.param({"fused": True}, marks=modern)], ids=str)
@pytest.mark.parametrize(
    ("accumulate", "before", "window"), [(1, 0, "x"), pytest.param(1, 4, "x", marks=pytest.mark.kernels), (3, 6, ".x.")]
)
def test_a_non_finite_window_changes_nothing_and_the_next_trains(setup, kernel, accumulate, before, window):
    if "fused" in kernel:
        setup.skip_on_xla("fused optimizers")

    def optimizer(model):
        return optim.AdamW(model.parameters(), **kernel)

    twins = Twins(setup, lambda: nn.Sequential(Counting(), with_batch_norm()), optimizer, accumulate=accumulate)
    twins.train(batches(before))
    state = state_of(twins.model, twins.optimizer)
    outputs = [twins.step(*(poisoned() if mark == "x" else batch())) for mark in window]
    assert outputs[-1].skipped
    assert_identical(state_of(twins.model, twins.optimizer), state)
    assert not twins.train(batches(accumulate))[-1].skipped


def test_a_skipped_first_window_leaves_a_lazy_norm_layer_fresh(setup):
    setup.skip_on_xla("lazy modules")
    model = nn.Sequential(nn.Linear(5, 3), nn.LazyBatchNorm1d())
    assert setup.train_step(model, sgd(model))(*poisoned()).skipped
    assert_identical(model[1].state_dict(), nn.BatchNorm1d(3).state_dict())


def test_without_the_skip_a_bad_batch_goes_through(setup):
    twins = Twins(setup, skip_nonfinite=False)
    twins.train(batches(4))
    assert not twins.step(*poisoned()).skipped
    assert twins.model[0].weight.isnan().any()


def test_skips_warn_once_and_fifty_in_a_row_raise(setup):
    model = mlp()
    step = setup.train_step(model, sgd(model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for args in [*batches(3), *[poisoned()] * 49, batch(), *[poisoned()] * 49]:
            step(*args)
    assert sum("skipped an update" in str(warning.message) for warning in caught) == 1
    with pytest.raises(stepfn.StepError, match="updates in a row were skipped"):
        [step(*args) for args in [poisoned(), *batches(0 if setup.on_cpu else 50)]]
    assert not step(*batch()).skipped


@pytest.mark.kernels
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=modern)])
def test_half_precision_matches_autocast(setup, precision):
    def loss_fn(model, x, y):
        logits = model(x)
        return nn.functional.cross_entropy(logits, y), logits

    twins = Twins(setup, loss_fn=loss_fn, precision=precision, accumulate=2, clip_norm=0.5, tolerance=2e-3)
    outputs = twins.train(batches(8))
    assert outputs[-1].aux.dtype == twins.hand.dtype
    if setup.compile:
        assert_wholly_compiled(twins.step)


@modern
def test_fp16_follows_grad_scaler_with_a_fused_optimizer_and_clipping(setup, recwarn):
    if not setup.on_cpu:
        pytest.skip("the scale at which fp16 overflows depends on the device's kernels")

    def loss_fn(model, x, y):
        return 300 * cross_entropy(model, x, y)

    model = mlp()
    reference = copy.deepcopy(model)
    optimizer, scaler = optim.SGD(reference.parameters(), 0.1), torch.amp.GradScaler("cpu")
    fused = optim.SGD(model.parameters(), 0.1, fused=True)
    step = setup.train_step(model, fused, loss_fn=loss_fn, precision="fp16", clip_norm=1.0)
    skips = []
    for args in batches(16):
        with torch.autocast("cpu", torch.float16):
            loss = loss_fn(reference, *args)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        output = step(*args)
        skips.append(bool(output.skipped))
        assert skips[-1] != norm.isfinite()
        assert_close(output.loss, loss.detach(), 1e-3)
        if not skips[-1]:
            assert_close(output.grad_norm, norm, 1e-3)
    assert 2 < sum(skips) < 12
    assert_close(state_of(model), state_of(reference), 1e-3)
    assert not [warning for warning in recwarn if "stepfn" in str(warning.message)]
    with pytest.warns(RuntimeWarning, match="skipped an update"):
        step(*poisoned()), step.close()


@modern
def test_the_loss_scale_grows_after_clean_windows(setup, monkeypatch):
    monkeypatch.setattr("stepfn.body.health.GROWTH_INTERVAL", 3)
    scales, model = [], mlp()
    hooks = stepfn.Hooks(on_after_backward=lambda event: scales.append(float(event.grad_scale)))

    def loss_fn(model, x, y):
        return cross_entropy(model, x, y) / 1000

    step = setup.train_step(model, sgd(model), loss_fn=loss_fn, precision="fp16", hooks=hooks)
    for args in [*batches(4), poisoned(), *batches(4)]:
        step(*args)
    assert [scale / 2**16 for scale in scales] == [1, 1, 1, 2, 2, 1, 1, 1, 2]


def test_float64_models_stay_exact(setup):
    if setup.backend == "mps":
        pytest.skip("MPS has no float64")
    tolerance = 1e-12 if setup.backend in ("cpu", "cuda") else 1e-6  # elsewhere the optimizer's settings are float32
    twins = Twins(setup, lambda: mlp().double(), adamw, accumulate=3, clip_norm=0.3, tolerance=tolerance)
    twins.train([(x.double(), y) for x, y in batches(9, size=7)])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_parameters_outside_the_optimizer_keep_their_grad(setup, reentrant):
    if reentrant is not None:
        setup.skip_on_xla("torch.utils.checkpoint")
    critic = nn.Linear(3, 3)

    def loss_fn(model, x, y):
        def rest(hidden):
            return nn.functional.linear(model[1:](hidden), *(p.to(hidden.device) for p in critic.parameters()))

        hidden = model[0](x)
        logits = rest(hidden) if reentrant is None else checkpoint(rest, hidden, use_reentrant=reentrant)
        return nn.functional.cross_entropy(logits, y)

    twins = Twins(
        setup,
        optimizer=lambda m: optim.SGD([*m[0].parameters(), m[2].weight], 0.1),
        loss_fn=loss_fn,
        steps_down=reentrant is not None,
    )
    for args in batches(4):
        twins.hand(*args)
        marker = critic.weight.grad = torch.ones(3, 3)
        critic.bias.grad = None
        twins.step(*args)
        assert critic.weight.grad is marker
        assert_identical(marker, torch.ones(3, 3))
        assert (critic.bias.grad, twins.model[2].bias.grad) == (None, None)
    twins.check()


def test_tied_weights(setup):
    def tied():
        model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
        model[2].weight = model[0].weight
        return model

    twins = Twins(setup, tied)
    twins.train(batches(5))
    assert twins.model[2].weight is twins.model[0].weight


@modern
@pytest.mark.parametrize("accumulate", [10**9, sys.maxsize])
def test_fp16_keeps_its_digits_in_a_window_that_only_a_flush_ends(backend, accumulate):
    model, args = mlp(), batch()
    expected = torch.autograd.grad(cross_entropy(model, *args), list(model.parameters()))
    step = Setup(backend, False).train_step(model, sgd(model), accumulate, precision="fp16")
    step(*args)
    assert_close(step.flush().grad_norm, torch.cat([grad.flatten() for grad in expected]).norm(), 1e-3)
