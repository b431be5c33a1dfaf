"""Ways to misuse PopTorch. Each test shows the trap on PopTorch itself, then that the step avoids it.

The first half also holds the stand-in to the real library, wherever that is installed.
"""

import contextlib
import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import StepLR

import stepfn
from stepfn import Hooks, StepError
from stepfn.ipu.tracer import Tracer

from ..harness import HandLoop, adamw, assert_close, batch, batches, cross_entropy, mlp, sgd, with_batch_norm
from .pairs import TOLERANCE, Pair, eval_step, train_step, weights


class WithLoss(nn.Module):
    def __init__(self, model, loss_fn):
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, *args):
        return self.loss_fn(self.model, *args)


@pytest.fixture
def raw(poptorch):
    """A bare training executor, and the hand-written loop that it is meant to equal."""

    @contextlib.contextmanager
    def build(optimizer=sgd, loss_fn=cross_entropy, accumulate=1, model=mlp, **hand_options):
        model, options = model(), poptorch.Options()
        twin = copy.deepcopy(model)
        options.Training.gradientAccumulation(accumulate)
        executor = poptorch.trainingModel(WithLoss(model, loss_fn), options, optimizer(model))
        try:
            yield executor, model, HandLoop(twin, optimizer(twin), loss_fn, accumulate=accumulate, **hand_options)
        finally:
            executor.destroy()

    return build


def run_both(executor, hand, windows=3):
    for _ in range(windows):
        data = batches(hand.accumulate)
        executor(*map(torch.cat, zip(*data)))
        for args in data:
            hand(*args)


def agree(model, hand):
    return all(torch.allclose(a, b, atol=1e-5) for a, b in zip(weights(model).values(), weights(hand.model).values()))


def assert_trains_right(**options):
    pair = Pair(**options)
    pair.train(batches(6))
    pair.check()


def test_1_touching_a_parameter_downloads_the_weights(raw, poptorch, machine):
    with raw() as (executor, model, _):
        with pytest.raises(poptorch.Error, match="cannot be called explicitly"):
            executor(*batch()).backward()
        assert (model[0].weight.device.type, machine.pulls) == ("cpu", 1)
    pair = Pair()
    pair.train(batches(3))
    assert machine.pulls == 1


def test_2_one_device_call_is_a_whole_window(raw):
    with raw(accumulate=3) as (executor, _, _), pytest.raises(AssertionError, match="Invalid batch dimension"):
        executor(*batch())
    assert_trains_right(accumulate=3)


def test_3_the_device_already_takes_the_mean(raw):
    with raw(accumulate=2) as (executor, model, hand):
        run_both(executor, hand)
        assert agree(model, hand)
    assert_trains_right(accumulate=2)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_4_the_default_output_is_the_last_loss_only(raw, accumulate):
    data, seen = batches(accumulate), []
    with raw(accumulate=accumulate) as (executor, _, hand):
        assert_close(executor(*map(torch.cat, zip(*data))), cross_entropy(hand.model, *data[-1]), TOLERANCE)
    pair = Pair(accumulate=accumulate, hooks=Hooks(on_after_backward=lambda event: seen.append(event.loss)))
    expected = [cross_entropy(pair.twin, *args) for args in data]
    pair.train(data)
    assert_close(seen, expected, TOLERANCE)


def test_5_the_marker_decides_what_is_trained(raw):
    def penalised(model, x, y):
        return 3 * cross_entropy(model, x, y) + model[0].weight.square().sum()

    with raw(loss_fn=penalised) as (executor, model, hand):
        run_both(executor, hand)
        assert not agree(model, hand)
    assert_trains_right(loss_fn=penalised)
    step = train_step(mlp(), loss_fn=lambda model, x, y: (cross_entropy(model, x, y), F.l1_loss(model(x), x[:, :3])))
    with pytest.raises(StepError, match="second objective"):
        step(*batch())


def test_6_hyperparameters_must_be_pushed_and_variable(raw, poptorch):
    with raw(lambda model: poptorch.optim.Adam(model.parameters())) as (executor, _, _):
        executor(*batch())
        executor._optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(poptorch.Error):
            executor.setOptimizer(executor._optimizer)
        with pytest.raises(AssertionError, match="dirty"):  # until the device has taken a valid setting
            executor.destroy()
        executor._optimizer.param_groups[0]["lr"] = 0.001
        executor.setOptimizer(executor._optimizer)
    assert_trains_right(optimizer=lambda model: Adam(model.parameters()), scheduler=lambda item: StepLR(item, 1, 0.5))


def test_7_a_torch_optimizer_loses_its_moments_on_a_push(raw):
    with raw() as (executor, model, hand):
        run_both(executor, hand)
        executor.detachFromDevice()
        run_both(executor, hand)
        assert not agree(model, hand)
    pair = Pair()
    pair.train(batches(3))
    eval_step(pair.model)(*batch())
    pair.train(batches(3))
    pair.check()


@pytest.mark.parametrize(
    "optimizer", [lambda model: SGD(model.parameters(), 0.1, maximize=True), lambda model: sgd(model[0])]
)
def test_8_acceptance_does_not_mean_the_same_update(raw, optimizer):
    with raw(optimizer) as (executor, model, hand):
        run_both(executor, hand)
        assert not agree(model, hand)
    with pytest.raises(StepError, match=r"maximize|out of the optimizer"):
        Pair(optimizer=optimizer)


@pytest.mark.parametrize(("momentum", "accumulate"), [(0.9, 1), (0, 2)])
def test_9_the_devices_clipping_is_not_always_torchs(raw, momentum, accumulate):
    def optimizer(model):
        return SGD(model.parameters(), 0.1, momentum)

    def clipping(model):
        built = optimizer(model)
        built.max_grad_norm = 0.05
        return built

    with raw(clipping, accumulate=accumulate, clip_norm=0.05) as (executor, model, hand):
        run_both(executor, hand)
        assert not agree(model, hand)
    with pytest.raises(StepError, match="clip_norm"):
        Pair(optimizer=optimizer, accumulate=accumulate, clip_norm=0.05)


def test_10_inputs_are_static(raw, poptorch):
    def loss_fn(model, items):
        return cross_entropy(model, items[0] * items[2], items[1])

    with raw(loss_fn=loss_fn) as (executor, _, hand):
        executor([*batch(), 1.0])
        assert executor([*batch(), float("nan")]).isfinite()
        with pytest.raises(poptorch.Error, match="Shape mismatch"):
            executor([*batch(4), 1.0])
    step = train_step(hand.model, loss_fn=loss_fn)
    step([*batch(), 1.0])
    with pytest.raises(StepError, match=r"args\[0\]\[2\] is 2\.0.*as a tensor"):
        step([*batch(), 2.0])


def test_11_host_edits_need_a_push(raw):
    other = weights(mlp())
    with raw() as (executor, model, hand):
        run_both(executor, hand)
        model.load_state_dict(other)
        run_both(executor, hand)
        assert agree(model, hand)
    pair = Pair()
    pair.train(batches(2))
    for model in (pair.model, pair.twin):
        model[0].load_state_dict({"weight": other["0.weight"]}, strict=False)
    pair.train(batches(2))
    pair.check()


def test_12_python_and_modes_are_frozen(raw):
    calls = []

    def loss_fn(model, x, y):
        calls.append(model.training)
        return cross_entropy(model, x, y)

    with raw(loss_fn=loss_fn) as (executor, model, _):
        executor(*batch())
        model.eval()
        executor(*batch())
    assert calls == [True]
    model = mlp()
    step = train_step(model)
    step(*batch())
    model.eval()
    with pytest.raises(StepError, match="mode"):
        step(*batch())
    model.train()
    assert step(*batch()).closed_window


def test_13_evaluation_needs_its_own_options_and_the_device(poptorch):
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    with pytest.raises(poptorch.Error):
        poptorch.inferenceModel(mlp(), options)
    backend, args = stepfn.backends.ipu(options), batch()
    pair = Pair(optimizer=adamw, backend=backend, accumulate=2)
    evaluate = eval_step(pair.model, backend)
    for _ in range(2):
        pair.train(batches(2))
        assert_close(evaluate(*args).loss, cross_entropy(pair.twin, *args), TOLERANCE)
    assert options.Training.gradient_accumulation == 2


def test_14_destroy_does_not_unwrap_an_uncompiled_model(raw):
    with raw() as (_, model, _):
        pass
    assert type(model[0].weight) is not nn.Parameter
    model = mlp()
    with train_step(model, loss_fn=lambda model, x, y: model(x)) as step, pytest.raises(StepError, match="scalar"):
        step(*batch())
    assert type(model[0].weight) is nn.Parameter


def test_15_errors_and_hardware_checks_are_not_the_usual_ones(poptorch, monkeypatch):
    assert not issubclass(poptorch.Error, RuntimeError)
    monkeypatch.setattr(poptorch, "ipuHardwareIsAvailable", lambda num_ipus=1: False)
    assert_trains_right(backend=stepfn.backends.ipu(poptorch.Options().useIpuModel(True)))
    monkeypatch.setitem(sys.modules, "poptorch", None)
    with pytest.raises(StepError, match="Poplar SDK"):
        train_step(mlp())


def test_a_captured_tensor_is_a_constant(raw, machine):
    scale = torch.tensor(1.0)
    with raw(loss_fn=lambda model, x, y: cross_entropy(model, x * scale.to(x.device), y)) as (executor, _, _):
        executor(*batch())
        scale.fill_(torch.nan)
        assert executor(*batch()).isfinite()


def test_a_host_tensor_is_not_taken(raw, poptorch):
    scale = torch.tensor(2.0)

    def loss_fn(model, x, y):
        return cross_entropy(model, x * scale, y)

    with raw(loss_fn=loss_fn) as (executor, _, _), pytest.raises(poptorch.Error, match="Expected an IPU tensor"):
        executor(*batch())
    assert_trains_right(loss_fn=loss_fn)


def test_a_shared_buffer_crashes_and_damages_the_model(raw):
    def build():
        norm = nn.BatchNorm1d(5)
        return nn.Sequential(norm, nn.Tanh(), norm, nn.Linear(5, 3))

    with raw(model=build) as (executor, model, _), pytest.raises(KeyError, match="running_mean"):
        executor(*batch())
    assert model[0].running_mean.device.type == "ipu"
    assert_trains_right(model=build)


def test_a_rebound_buffer_leaves_hooks_on_the_model(raw, poptorch):
    def loss_fn(model, x, y):
        model.shift = model.shift + 1
        return cross_entropy(model, x, y)

    def build():
        model = mlp()
        model.register_buffer("shift", torch.zeros(1))
        return model

    with raw(model=build, loss_fn=loss_fn) as (executor, model, _), pytest.raises(poptorch.Error, match="reassigned"):
        executor(*batch())
    assert model[0]._forward_pre_hooks


def test_a_wrapped_buffer_cannot_be_copied_and_an_integer_one_is_a_constant(raw):
    with raw(model=with_batch_norm) as (executor, model, _):
        executor(*batch())
        with pytest.raises(RuntimeError, match="__deepcopy__"):
            copy.deepcopy(model)
    assert (model[1].running_mean.any(), model[1].num_batches_tracked) == (True, 0)
    assert_trains_right(model=with_batch_norm)


def test_traced_tensors_bypass_autograd_and_have_32_bits(raw):
    seen = []

    def loss_fn(model, x, y):
        with torch.no_grad():
            target = model(x.flip(0))
        logits = model(x)
        seen.append((logits.grad_fn, y.dtype))
        return F.cross_entropy(logits - target, y)

    with raw(loss_fn=loss_fn) as (executor, model, hand):
        run_both(executor, hand)
        assert not agree(model, hand)
    assert seen[0] == (None, torch.int32)
    assert_trains_right(loss_fn=loss_fn)


def test_indexing_is_followed_on_tensors_of_torchs_own_classes():
    """PopTorch's are, unlike the stand-in's."""
    weight, buffer = nn.Parameter(torch.empty(3, 2, device="meta")), torch.empty(3, 2, device="meta")
    table, index = torch.ones(3), torch.zeros(1, dtype=torch.int64)
    with Tracer(weight.device, {0: weight, 1: buffer}, [weight], []) as tracer:
        row, picked = (weight * 2)[0], table[index.to("meta")]
        with torch.no_grad():
            buffer[0] = weight[1]
        last = weight[-1]
    assert [tracer.has_gradient(tensor) for tensor in (row, last, buffer)] == [True, True, False]
    assert (tracer.edits[id(buffer)], picked.is_meta, id(table) in tracer.captured) == (1, True, True)


def test_inference_follows_only_the_module_that_is_trained(raw, poptorch, machine):
    machine.devices, args = 3, batch()
    with raw() as (executor, model, hand):
        same, other = map(poptorch.inferenceModel, (executor.model, WithLoss(model, cross_entropy)))
        before = [same(*args), other(*args)]
        run_both(executor, hand)
        assert_close([same(*args), other(*args)], [cross_entropy(hand.model, *args), before[1]], TOLERANCE)


def test_class_weights_are_unsupported():
    step = train_step(mlp(), loss_fn=lambda model, x, y: F.cross_entropy(model(x), y, weight=x.new_ones(3)))
    with pytest.raises(StepError, match="supported operations"):
        step(*batch())
