"""TorchTPU's rules, on its stand-in."""

import copy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stepfn
from stepfn import StepError

from ..harness import (
    Setup,
    Twins,
    adamw,
    assert_close,
    assert_identical,
    assert_wholly_compiled,
    batch,
    batches,
    cross_entropy,
    mlp,
    poisoned,
    sgd,
    state_of,
    with_batch_norm,
    with_dropout,
)

pytestmark = pytest.mark.stand_in("tpu")
TPU = Setup("tpu", "auto")


@pytest.fixture
def graphs_of_programs():
    from .torch_tpu import graphs

    graphs.clear()
    return graphs


@pytest.mark.filterwarnings("ignore:stepfn skipped")
def test_a_call_is_one_program_with_no_float64_and_nothing_on_the_host(counts, graphs_of_programs):
    def loss_fn(model, x, y, weight):
        return cross_entropy(model, x, y) * (1 - weight / 2)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    twins = Twins(TPU, mlp, adamw, loss_fn, schedule, clip_norm=0.5)
    twins.train([(*batch(), index / 9) for index in range(6)])
    compiled = len(graphs_of_programs)
    counts.clear()
    outputs = [twins.step(*args, 0.125 * index) for index, args in enumerate([batch(), poisoned(), batch()])]
    assert (counts["programs"], counts["reads"], len(graphs_of_programs)) == (3, 0, compiled)
    assert set(+counts) <= {"programs", "_to_copy", "copy_", "clone"}  # uploads, and new values for old
    assert [bool(output.skipped) for output in outputs] == [False, True, False]
    values = [node.meta.get("val") for node in graphs_of_programs[-1].graph.nodes]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    assert {tensor.device.type for tensor in tensors} == {"tpu"}
    assert torch.float64 not in {tensor.dtype for tensor in tensors}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rule_repeats_its_draws_without_reading_the_stream(counts, accumulate):
    ends, data = [], batches(10)
    for rule in (None, stepfn.sam(rho=0)):  # its second pass is the first again
        torch.manual_seed(1)
        model = with_dropout()
        step = TPU.train_step(model, sgd(model), accumulate, grad_rule=rule)
        for index, args in enumerate(data):
            if index == 6:
                counts.clear()
            step(*args)
        assert counts["reads"] == 0
        ends.append(state_of(model))
    assert_close(*ends)


def test_each_call_starts_what_is_deferred(monkeypatch):
    model, events = mlp(), []
    train, evaluate = TPU.train_step(model, sgd(model), 2), TPU.eval_step(model)
    stream = types.SimpleNamespace(record_event=lambda: events.append(None), is_capturing=bool)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device=None: stream)
    for number, step in enumerate([train, train, evaluate], start=1):
        step(*batch())
        assert len(events) == number


def test_fp16_is_refused_before_anything_moves():
    model = mlp()
    with pytest.raises(StepError, match='Use precision="bf16"'):
        stepfn.make_train_step(model, sgd(model), "tpu", precision="fp16")
    with pytest.raises(StepError, match='Use precision="bf16"'):
        stepfn.make_eval_step(model, "tpu", precision="fp16")
    assert model[0].weight.is_cpu


def test_a_process_has_one_device_however_many_chips_there_are(monkeypatch):
    monkeypatch.setattr("torch.tpu.device_count", lambda: 4)
    with pytest.raises(StepError, match="a process for each chip"):
        stepfn.make_eval_step(mlp(), "tpu:1")


def test_slices_of_data_on_the_device_share_one_program(graphs_of_programs):
    def loss_fn(model, x, y, seen):
        seen += y
        return cross_entropy(model, x, y)

    twins, data = Twins(TPU, loss_fn=loss_fn), (*batch(48), torch.zeros(48, dtype=torch.int64))
    there = [tensor.to("tpu") for tensor in data]
    for start in range(0, 48, 8):
        twins.hand(*(tensor[start : start + 8] for tensor in data))
        twins.step(*(tensor[start : start + 8] for tensor in there))
    twins.check()
    assert_identical(there[2], data[1])
    assert len(graphs_of_programs) == 1


def test_a_counter_in_the_loss_needs_no_program_for_each_value(graphs_of_programs):
    def loss_fn(model, x, y):
        model.calls += 1
        return cross_entropy(model, x, y)

    twins = Twins(TPU, loss_fn=loss_fn)
    twins.edit(lambda model, _: setattr(model, "calls", 0))
    twins.train(batches(10))
    assert (twins.model.calls, len(graphs_of_programs)) == (10, 2)


def test_each_size_gets_a_program_up_to_a_limit(graphs_of_programs, monkeypatch):
    monkeypatch.setattr("stepfn.compiler.registered.MOST_VARIANTS", 3)
    model = mlp()
    reference, evaluate = copy.deepcopy(model), TPU._replace(compile=True).eval_step(model)
    data = [batch(size) for size in (8, 2, 3, 4, 2, 5, 6, 3)]
    with pytest.warns(RuntimeWarning, match="Pad to a few sizes") as caught:
        losses = [evaluate(*args).loss for args in data]
    assert_close(losses, [cross_entropy(reference, *args).detach() for args in data])
    assert (len(graphs_of_programs), len(caught)) == (4, 1)


def test_a_size_that_depends_on_the_data_steps_down():
    twins = Twins(TPU, loss_fn=lambda model, x, y: cross_entropy(model, x[y > 0], y[y > 0]), steps_down=True)
    twins.train(batches(6, size=16))
    assert "depends on the data" in twins.step.explain()
    assert "Compiled the update" in twins.step.explain()


def test_modules_are_compiled_around_a_graph_break(counts):
    def loss_fn(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits if logits.sum() > 0 else -logits, y)

    twins = Twins(TPU, with_batch_norm, loss_fn=loss_fn, steps_down=True)
    twins.train(batches(6))
    counts.clear()
    twins.train(batches(2))
    assert "loss=modules, update=graph" in twins.step.explain()
    assert counts["programs"] == 6


def test_a_module_runs_uncompiled_at_a_size_that_the_compiler_fails_on(monkeypatch):
    from . import torch_tpu

    def loss_fn(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits if logits.sum() > 0 else -logits, y)

    def fail(module, examples):
        raise RuntimeError("no lowering")

    twins = Twins(TPU, with_batch_norm, loss_fn=loss_fn, steps_down=True)
    twins.train([*batches(4), *batches(3, size=9)])
    monkeypatch.setattr(torch_tpu, "_program", fail)
    with pytest.warns(RuntimeWarning, match="operation by operation: no lowering"):
        twins.train([*batches(2, size=7), batch(9)])
    assert "loss=modules, update=graph" in twins.step.explain()


def test_two_ranks_train_as_one_with_their_collectives_outside_the_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", f"{__package__}.rank", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("precision", ["medium", "highest"])
def test_the_check_allows_for_products_in_bf16_only_where_the_tpu_makes_them(monkeypatch, precision):
    def loss_fn(model, x, y):
        return cross_entropy(model, (x * 128).round() / 128 if torch.compiler.is_compiling() else x, y)

    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: precision)
    model = mlp()
    step = TPU.train_step(model, sgd(model), loss_fn=loss_fn)
    for args in batches(3):
        step(*args)
    if precision == "medium":
        assert_wholly_compiled(step)
    else:
        assert "a check found that" in step.explain()
