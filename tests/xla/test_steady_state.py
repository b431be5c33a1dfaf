"""After warm-up, by torch_xla's own metrics: no compile, no transfer to the host, no fallback to the CPU."""

import pytest
import torch
from torch import nn

from stepfn import EarlyStopping, mean_loss

from ..harness import Setup, adamw, batch, batches, sgd, with_batch_norm

MODES = pytest.mark.parametrize("compile", [False, "auto"])


def totals(metrics):
    def samples(name):
        return (metrics.metric_data(name) or [0])[0]

    fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::") and "scalar_dense" not in name]
    return samples("CompileTime"), samples("TransferFromDeviceTime"), fallbacks


@MODES
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_training_over_a_schedule_from_zero_to_zero(metrics, compile, make_optimizer):
    model = with_batch_norm()
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: max(0, 1 - abs(update - 85) / 45))
    step = Setup("xla", compile).train_step(model, optimizer, 2, clip_norm=0.5, scheduler=scheduler)
    for args in batches(70):  # past the second check
        step(*args)
    before = model[0].weight.detach().cpu()
    metrics.clear_all()
    for args in batches(200):
        step(*args)
    assert totals(metrics) == (0, 2, [])  # the skip alarm, at windows 50 and 100
    assert metrics.counter_value("MarkStep") == 200
    assert optimizer.param_groups[0]["lr"] == 0
    assert not torch.equal(model[0].weight.detach().cpu(), before)


@MODES
@pytest.mark.parametrize("start", ["float", "tensor", "resume"])
def test_evaluation_and_early_stopping(metrics, compile, start):
    model = with_batch_norm()
    evaluate = Setup("xla", compile).eval_step(model)
    stopper = EarlyStopping(1000) if start == "tensor" else EarlyStopping(1000).after(9.0, keep=model.state_dict())
    if start == "resume":
        stopper = EarlyStopping.from_state_dict(stopper.state_dict(), "cpu")
    for index in range(136):
        if index == 36:  # past the second check
            metrics.clear_all()
        stopper = stopper.after(mean_loss(evaluate(*args) for args in batches(2)), keep=model.state_dict())
    assert totals(metrics) == (0, 0, [])
    state = (stopper.best, stopper.bad_checks, stopper.should_stop, stopper.kept["0.weight"])
    assert {tensor.device.type for tensor in state} == {"xla"}


def test_a_compiled_call_traces_nothing(metrics):
    model = nn.Linear(5, 3)
    step = Setup("xla", "auto").train_step(model, adamw(model))
    for args in batches(4):
        step(*args)
    metrics.clear_all()
    step(*batch())
    assert not [name for name in metrics.counter_names() if name.endswith(("mm", "mul", "add"))]


@MODES
def test_graphs_do_not_grow_with_the_window(metrics, compile):
    model = nn.Linear(5, 3)
    step = Setup("xla", compile).train_step(model, adamw(model), 40)
    for args in batches(6):
        step(*args)
    metrics.clear_all()
    for args in batches(30):
        step(*args)
    assert totals(metrics) == (0, 0, [])
    assert metrics.metric_data("ExecuteTime")[0] >= 30


def test_the_check_compiles_no_program_for_each_parameter(metrics):
    def compiles(depth):
        model = nn.Sequential(nn.Linear(5, 3), *(nn.Linear(3, 3) for _ in range(depth)))
        step = Setup("xla", True).train_step(model, sgd(model))
        metrics.clear_all()
        step(*batch())
        step(*batch())
        return totals(metrics)[0]

    compiles(1)  # what all depths share
    assert compiles(6) <= compiles(2)
