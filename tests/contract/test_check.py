"""Faults planted in the compiled step must not reach the weights, and honest rounding must not pass for one."""

import random
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn

from ..harness import (
    Twins,
    adamw,
    assert_close,
    assert_identical,
    assert_wholly_compiled,
    batch,
    batches,
    cross_entropy,
    deep_mlp,
    mlp,
    sgd,
    state_of,
    with_batch_norm,
    with_dropout,
)
from .test_plan import plan


def found(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "stepfn" and "found" in record.msg]


def off(factor=1.02):
    return factor if torch.compiler.is_compiling() else 1.0


def wrong_loss(model, x, y):
    return cross_entropy(model, x, y) * off()


def wrong_bias(model, x, y):
    bias = model[0].bias
    hidden = F.linear(x, model[0].weight, bias.detach() + (bias - bias.detach()) * off())
    return F.cross_entropy(model[1:](hidden), y)


def wrong_aux(model, x, y):
    loss = cross_entropy(model, x, y)
    return loss, {"copy": loss.detach() * off()}


def wrong_constant(model, x, y):
    return cross_entropy(model, x, y), off()


def wrong_buffer(model, x, y):
    model.total.add_(x.square().mean(0) * off())
    return cross_entropy(model, x, y)


def wrong_new_buffer(model, x, y):
    model.total = model.total + x.square().mean(0) * off()
    return cross_entropy(model, x, y)


def wrong_attribute(model, x, y):
    model.state = (model.state / 2 + x.square().mean(0)) * off()
    return cross_entropy(model, x, y)


class Box:
    def __init__(self, value):
        self.value = value


def wrong_inside_an_object(model, x, y):
    return cross_entropy(model, x, y), Box(model(x) * off())


def missing_draw(model, x, y):
    if not torch.compiler.is_compiling():
        torch.rand(3)
    return cross_entropy(model, x, y)


def wide_relu():
    return nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 3))


def with_total():
    model = mlp()
    model.register_buffer("total", torch.zeros(5))
    model.state = torch.tensor(0.0)
    return model


PLANTED = {
    wrong_loss: "the loss differs from the eager one by 2%",
    wrong_bias: "the gradient of 0.bias differs from the eager one by 2%",
    wrong_aux: "value 1 of aux differs from the eager one by 2%",
    wrong_constant: "value 1 of aux differs from the eager one by 2%",
    wrong_buffer: "the buffer total differs from the eager one by 2%",
    wrong_new_buffer: "the buffer total differs",
    wrong_attribute: "the attribute state differs from the eager one by 2%",
    wrong_inside_an_object: "a tensor in aux differs from the eager one by 2%",
    missing_draw: "torch's random stream differs",
}


@pytest.mark.parametrize("loss_fn", PLANTED, ids=lambda loss_fn: loss_fn.__name__)
def test_a_planted_fault_never_reaches_the_weights(compiled, caplog, loss_fn):
    twins = Twins(compiled, with_total, loss_fn=loss_fn, steps_down=True)
    twins.train(batches(6))
    (warning,) = found(caplog)
    assert PLANTED[loss_fn] in warning
    assert PLANTED[loss_fn] in twins.step.explain()
    assert re.search("loss=eager, update=(graph|fused)", plan(twins.step))


@pytest.mark.parametrize(
    "options",
    [{"model": deep_mlp}, {"accumulate": 3}, {"model": wide_relu, "precision": "bf16", "tolerance": 1e-3}],
    ids=["large", "accumulating", "bf16"],
)
def test_one_small_gradient_is_caught_on_every_route(cpu, caplog, options):
    Twins(cpu, loss_fn=wrong_bias, steps_down=True, **options).train(batches(9))
    (warning,) = found(caplog)
    assert "the gradient of 0.bias" in warning


@pytest.mark.parametrize("where", ["loss", "rule"])
def test_a_fault_under_a_rule(compiled, caplog, where):
    if where == "rule" and compiled.backend == "cuda":
        pytest.skip("on CUDA a rule runs as Python")
    sam = stepfn.sam()

    def rule(params, grads, grad_at):
        found = sam(params, grads, grad_at)
        return {**found, "2.bias": found["2.bias"] * (off() if where == "rule" else 1)}

    states, data, start = [], batches(7), mlp().state_dict()
    for setup in (compiled, compiled._replace(compile=False)):
        model = mlp()
        model.load_state_dict(start)
        loss_fn = wrong_bias if where == "loss" else cross_entropy
        step = setup.train_step(model, sgd(model), loss_fn=loss_fn, grad_rule=rule)
        for args in data:
            step(*args)
        states.append(state_of(model))
    assert_close(*states, 1e-6)
    assert len(found(caplog)) == 1


def test_a_fault_in_one_shape_only(compiled, caplog):
    def loss_fn(model, x, y):
        return cross_entropy(model, x, y) * (off() if len(x) == 5 else 1)

    twins = Twins(compiled, loss_fn=loss_fn, steps_down=True)
    twins.train(batches(4))
    assert_wholly_compiled(twins.step)
    twins.train(batches(5, size=5) + batches(2))
    assert len(found(caplog)) == 1


def test_a_fault_in_an_eval_loss(compiled, caplog):
    model, data = mlp(), batches(5)
    expected = [cross_entropy(model, *args).detach() for args in data]
    step = compiled.eval_step(model, loss_fn=wrong_loss)
    assert_close([step(*args).loss for args in data], expected)
    assert len(found(caplog)) == 1


def test_a_fault_that_depends_on_values_is_found_by_a_later_check(cpu, caplog):
    def loss_fn(model, x, y):
        return cross_entropy(model, x, y) * torch.where(x.max() > 50, off(), 1.0)

    step, (x, y) = cpu.eval_step(mlp(), loss_fn=loss_fn), batch()
    for _ in range(63):
        step(x, y)
    assert not found(caplog)
    step(x + 100, y)
    assert len(found(caplog)) == 1


def test_compile_true_raises_and_changes_nothing(compiled):
    model = with_batch_norm()
    step = compiled._replace(compile=True).train_step(model, sgd(model), loss_fn=wrong_loss)
    before = state_of(model)
    with pytest.raises(stepfn.StepError, match="the loss differs from the eager one by 2%"):
        step(*batch())
    assert_identical(state_of(model), before)


def test_a_wrong_rewrite_costs_only_the_tuning(cpu, caplog, monkeypatch):
    def rewrite(_, op, args, kwargs):
        return op(*args) * 1.02 if op is torch.ops.aten.tanh_backward.default else NotImplemented

    monkeypatch.setattr("stepfn.compiler.cpu.FastKernels.__call__", rewrite)
    twins = Twins(cpu, steps_down=True)
    twins.train(batches(6))
    assert "the gradient of 0.weight" in found(caplog)[0]
    assert plan(twins.step) == "Plan: loss=graph, update=graph, joined=True, tuned=False"


@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize("model", [mlp, deep_mlp])
def test_a_wrong_update(compiled, caplog, monkeypatch, model, optimizer):
    from stepfn.compiler.trace import optimizers

    twins = Twins(compiled, model, optimizer, steps_down=True)
    twins.train(batches(2))
    stand_in = optimizers._stand_in

    def hasty(*arguments):
        twin = stand_in(*arguments)
        twin.param_groups[0]["lr"] = twin.param_groups[0]["lr"] * 1.02
        return twin

    monkeypatch.setattr(optimizers, "_stand_in", hasty)
    monkeypatch.setattr("stepfn.compiler.cuda.fused.suits", lambda *_: False)
    twins.train(batches(5))
    (warning,) = found(caplog)
    assert "the update of 0.weight differs" in warning
    assert "loss=graph, update=eager" in plan(twins.step)


@pytest.mark.parametrize("runs_before", [0, 4], ids=["at once", "later"])
def test_generated_code_that_raises_leaves_the_call_to_eager(cpu, caplog, monkeypatch, runs_before):
    from stepfn.compiler import programs

    bind, runs = programs._bind, iter(range(99))

    def breaking(traced, compiled):
        def run(values):
            outputs = compiled(values)
            if next(runs) >= runs_before:
                raise RuntimeError("a bad kernel")
            return outputs

        return bind(traced, run if traced.effects.draws else compiled)

    monkeypatch.setattr(programs, "_bind", breaking)
    twins = Twins(cpu, with_dropout, hooks=stepfn.Hooks(on_after_backward=id), steps_down=True)
    twins.train(batches(9))
    (warning,) = found(caplog)
    assert "raised RuntimeError: a bad kernel" in warning


@pytest.mark.parametrize("factor", [1.0, 1.02], ids=["agreeing", "at fault"])
def test_side_effects_and_draws_happen_once_per_call(cpu, caplog, factor):
    def loss_fn(model, x, y):
        model.calls += 1
        own = model.own.random() if torch.__version__ >= "2.16" else 1  # a graph break before
        return cross_entropy(model, x * random.uniform(0, 1) * own, y) * off(factor)

    def train(compile):
        torch.manual_seed(1)
        random.seed(1)
        model = with_dropout()
        model.calls, model.hooked, model.own = 0, 0, random.Random(2)
        model[0].register_forward_hook(lambda *_: setattr(model, "hooked", model.hooked + 1))
        step = cpu._replace(compile=compile).train_step(model, sgd(model), loss_fn=loss_fn)
        for args in batches(8):
            step(*args)
        return state_of(model), model.calls, model.hooked, random.random(), model.own.random(), torch.rand(())

    assert_close(train("auto"), train(False))
    assert len(found(caplog)) == (factor != 1)


def test_what_only_the_python_does_happens_once_after_a_fault(cpu):
    def loss_fn(model, x, y):
        if not torch.compiler.is_compiling():
            model.state.add_(1)
        return wrong_loss(model, x, y)

    twins = Twins(cpu, with_total, loss_fn=loss_fn, steps_down=True)
    twins.train(batches(5))
    assert twins.model.state == 5


def assigning(value):
    def loss_fn(model, x, y):
        model.total = value(model, x)
        return cross_entropy(model, x, y), {"weight": model[2].bias}

    return loss_fn


@pytest.mark.parametrize(
    "value",
    [lambda model, x: model[0].bias.detach(), lambda model, x: x.mean(0).expand(3, 5), lambda model, x: model.spare],
    ids=["a weight", "a broadcast", "another buffer"],
)
def test_odd_buffers_and_weights_in_aux_pass_and_leave_the_weights_right(cpu, value):
    def model():
        model = with_total()
        model.register_buffer("spare", torch.ones(5))
        model.register_buffer("narrow", torch.ones(2).to(torch.float8_e4m3fn), persistent=False)
        model._non_persistent_buffers_set.add("total")
        return model

    Twins(cpu, model, loss_fn=assigning(value)).train(batches(5))


def test_a_check_leaves_a_graph_of_the_users_usable(cpu):
    model, args = with_batch_norm().eval(), batch()
    loss = cross_entropy(model, *args)
    cpu._replace(compile=True).eval_step(model)(*args)
    loss.backward()
    assert model[1].weight.grad.any()


def test_results_do_not_depend_on_which_calls_are_checked(compiled, monkeypatch):
    def loss_fn(model, x, y):
        model.total = 0.9 * model.total + x.exp().mean(0)
        logits = model(x / (1 + model.total))
        return F.cross_entropy(logits, y), logits.logsumexp(1)

    def train():
        torch.manual_seed(0)
        model = with_total()
        step = compiled.train_step(model, adamw(model), loss_fn=loss_fn)
        return [step(*args)[:2] for args in batches(6)], state_of(model)

    seldom = train()
    monkeypatch.setattr("stepfn.compiler.captured.next_check", lambda calls: 0)
    assert_identical(train(), seldom)


@pytest.mark.kernels
def test_gradients_that_are_zero_on_paper_raise_no_alarm(compiled):
    def model():
        return nn.Sequential(nn.Linear(5, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3), nn.BatchNorm1d(3))

    model = model()
    step = compiled.train_step(model, adamw(model))
    for args in batches(65, size=64):
        step(*args)
    assert_wholly_compiled(step)


def test_dropout_is_compared_on_every_device(compiled, caplog):
    model = with_dropout()
    step = compiled.train_step(model, sgd(model))
    evaluate = compiled.eval_step(model, loss_fn=lambda model, x, y: wrong_loss(model, F.dropout(x), y))
    for args in batches(4):
        step(*args), evaluate(*args)
    assert_wholly_compiled(step)
    assert "the loss differs from the eager one by 2%" in found(caplog)[0]


@pytest.mark.parametrize("loss_fn", [cross_entropy, wrong_bias], ids=["right", "wrong"])
def test_a_device_that_draws_other_numbers_is_still_compared(cpu, caplog, monkeypatch, loss_fn):
    def one_draw_more(_, op, args, kwargs):
        if op is torch.ops.aten.native_dropout.default or op is torch.ops.aten.bernoulli_.float:
            torch.rand(5)
        return NotImplemented

    monkeypatch.setattr("stepfn.compiler.trace.exact_ops.ExactOps.__call__", one_draw_more)
    monkeypatch.setattr("stepfn.parts.backend.Backend.draws_as_eager", False)
    model = nn.Sequential(nn.Linear(5, 32), nn.Dropout(), nn.Linear(32, 3))
    step = cpu.train_step(model, sgd(model), loss_fn=loss_fn)
    for args in batches(4):
        step(*args)
    assert ["the gradient of 0.bias" in text for text in found(caplog)] == [True] * (loss_fn is wrong_bias)


def test_a_relu_on_its_edge_raises_no_alarm(compiled):
    def loss_fn(model, x):
        return (model(x) + (3e-8 if torch.compiler.is_compiling() else -3e-8)).relu().mean()

    model, x = nn.Linear(5, 4), torch.randn(4, 5)
    model.bias.data -= model(x)[0].detach()  # the first row's units are all within rounding of 0
    step = compiled._replace(compile=True).train_step(model, torch.optim.SGD(model.parameters(), 0), loss_fn=loss_fn)
    step(x)
    assert_wholly_compiled(step)


def test_compiling_and_checking_rewind_no_other_threads_numbers(cpu):
    model, drawn, done = with_dropout(), [], threading.Event()
    step, args = cpu.train_step(model, sgd(model)), batch()

    def load():
        while not done.wait(0.001):
            drawn.append((random.random(), torch.rand((), dtype=torch.float64).item()))

    loader = threading.Thread(target=load)
    loader.start()
    try:
        for _ in range(65):
            step(*args)
    finally:
        done.set()
        loader.join()
    assert [len(set(stream)) for stream in zip(*drawn)] == [len(drawn)] * 2
    assert_wholly_compiled(step)


def test_values_that_are_too_large_to_hold_come_back_whole(cpu):
    from stepfn.compiler.check.rehearsal import Parked

    tensors = [torch.randn(1100, 1000).T, torch.randn(2000, 600).bfloat16(), torch.arange(3)]
    expected, parked = [tensor.clone() for tensor in tensors], Parked.of(tensors)
    for tensor in tensors:
        tensor.zero_()
    parked.restore()
    assert_identical(tensors, expected)
