"""What is kept on disk serves only equal programs, and heals if it is damaged."""

import contextlib
import os
import subprocess
import sys
from functools import partial, singledispatch
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .contract.test_foreign_optimizers import Halting, Layerwise, adding_noise, stepping
from .harness import Twins, adamw, batch, batches, compiles, cross_entropy, deep_mlp, seed

SCRIPT = """
import os, pathlib, shutil, sys, torch, stepfn
from torch._dynamo.utils import counters

def loss_fn(model, x):
    return model(x).exp().mean()

for width in sys.argv[2:]:
    if width == "empty":
        for folder in pathlib.Path(os.environ["TMPDIR"]).glob("torchinductor*"):
            shutil.rmtree(folder)
        continue
    model, x = torch.nn.Embedding(4, int(width)), torch.arange(3)  # tracing it defines an operation
    step = stepfn.make_eval_step(model, loss_fn=loss_fn, compile=True)
    torch.testing.assert_close(step(x).loss, loss_fn(model, x))
    assert "Not compiled" not in step.explain(), step.explain()
assert bool(counters["inductor"]) == (sys.argv[1] == "traces"), counters
"""


@pytest.mark.long
def test_an_emptied_cache_and_truncated_files_heal_and_a_later_process_traces_nothing(cpu, tmp_path):
    """Each run is a process of its own, since the fault can kill it."""
    environment = {**os.environ, "TMPDIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torchinductor")}
    subprocess.run([sys.executable, "-c", SCRIPT, "traces", "5", "empty", "7"], env=environment, check=True)
    (library,), (source,) = tmp_path.glob("*/*/*.main.so"), tmp_path.glob("*/*/*.py")
    for path in (library, source):
        os.truncate(path, path.stat().st_size // 4)
    subprocess.run([sys.executable, "-c", SCRIPT, "loads", "7"], env=environment, check=True)


@pytest.fixture
def saved(cpu, tmp_path):
    """The folder of saved programs, empty. Inductor's own files stay where they are, to save time."""
    with mock.patch("stepfn.compiler.saved.cache_dir", return_value=tmp_path):
        yield Path(tmp_path, "stepfn")


def traces_in(twins, data):
    from torch._dynamo.utils import counters

    counters["inductor"].clear()
    twins.train(data)
    assert "check found" not in twins.step.explain()
    return sum(counters["inductor"][f"fxgraph_cache_{outcome}"] for outcome in ("hit", "miss", "bypass"))


def by_rows(model, x, y):
    loss = cross_entropy(model, x, y)
    return loss * torch.tensor([2.0, 0.5] * 8).mean() if len(x) % 2 else loss


def with_a_break(model, x, y):
    loss = cross_entropy(model, x, y)
    return loss if loss > 0 else -loss


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"loss_fn": by_rows}, [8, 8, 8, 3, 5, 7, 3, 5, 9]),
        ({"model": deep_mlp, "optimizer": adamw, "loss_fn": with_a_break}, [8] * 5),
    ],
    ids=["varying sizes and a constant", "modules and the update's kernel"],
)
def test_saved_programs_train_as_the_hand_loop_does_and_damaged_ones_are_replaced(cpu, saved, options, sizes):
    def run():
        seed(0)
        twins = Twins(cpu, steps_down=True, **options)
        return traces_in(twins, list(map(batch, sizes))), len(compiles(twins.step))

    traces, programs = run()
    assert traces >= programs >= 2
    assert run() == (0, programs)
    for path in saved.iterdir():
        path.write_bytes(path.read_bytes().replace(b"empty_strided_cpu(", b"empty_strided_cpv("))
    assert run()[0] > 0
    assert run() == (0, programs)


class Scaled(nn.Module):
    def __init__(self, scale=2.0, rows=3):
        super().__init__()
        self.linear, self.scale = nn.Linear(5, rows), scale

    def forward(self, x):
        return F.softsign(self.linear(x)).unflatten(1, (1, -1))[:, 0] * self.scale  # a method written in Python


@contextlib.contextmanager
def threads(count):
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(1)


def keys_of(cpu, around=contextlib.nullcontext, model=Scaled, **options):
    """The programs are interpreted, and their keys are taken on the way."""
    from stepfn.compiler.keys import Unnamed, key_of

    keys = []

    def note(compiler, ingredients, values):
        with contextlib.suppress(Unnamed):
            keys.append(key_of(ingredients, values))

    with mock.patch("stepfn.compiler.saved._path", note), around():
        twins = Twins(cpu, model, **options)
        twins.train(batches(3))
    assert compiles(twins.step)
    return keys


def test_what_changes_a_program_changes_its_key(cpu):
    changes = [
        {},
        {"model": partial(Scaled, scale=3.0)},
        {"model": partial(Scaled, rows=4)},
        {"loss_fn": lambda model, x, y: F.cross_entropy(model(x), y, label_smoothing=0.1)},
        {"optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)},
        {"clip_norm": 1.0},
        {"around": partial(threads, 2)},
        {"around": partial(torch._inductor.config.patch, {"cpp.simdlen": 128})},
    ]
    keys = [key for change in changes for key in keys_of(cpu, **change)]
    assert len(set(keys)) == len(keys) == len(changes)
    assert keys_of(cpu, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)) == keys[:1]


def test_what_may_run_a_users_code_is_not_saved(cpu):
    @torch.compiler.allow_in_graph
    def hidden(scores):
        return scores * 2

    assert not keys_of(cpu, loss_fn=lambda model, x, y: F.cross_entropy(hidden(model(x)), y))
    module = sys.modules[torch.optim.SGD.__module__]
    update = module._single_tensor_sgd
    assert not keys_of(cpu, partial(mock.patch.object, module, update.__name__, lambda *a, **k: update(*a, **k)))


FACTOR = 2.0


def scaled(grad):
    grad.mul_(FACTOR)


def scaled_by_the_environment(grad):
    grad.mul_(float(os.environ["STEPFN_TEST_FACTOR"]))


def optimizer_traces(cpu, optimizer, calls=9, earlier=0):
    from stepfn.compiler.foreign import program

    seed(0)
    twins = Twins(cpu, optimizer=optimizer)
    twins.edit(lambda model, optimizer: earlier and setattr(optimizer, "updates", earlier))
    with mock.patch.object(program, "trace_steps", wraps=program.trace_steps) as tracing:
        traces_in(twins, batches(calls))
    assert "update=pieces" in twins.step.explain()
    return tracing.call_count


def layerwise(model):
    return Layerwise(model.parameters())


@pytest.mark.parametrize("optimizer", [layerwise, lambda model: Halting(model.parameters()), stepping(adding_noise)])
def test_an_optimizers_step_is_traced_only_by_the_first_run(cpu, saved, optimizer):
    assert optimizer_traces(cpu, optimizer) > 0
    assert optimizer_traces(cpu, optimizer) == 0


def test_a_saved_step_serves_a_resumed_run_only_if_it_takes_the_same_branches(cpu, saved):
    optimizer_traces(cpu, layerwise, calls=4)
    assert optimizer_traces(cpu, layerwise, calls=4, earlier=1) == 0
    assert optimizer_traces(cpu, layerwise, calls=4, earlier=100) == 1
    assert optimizer_traces(cpu, layerwise, calls=4, earlier=200) == 0


def test_a_step_is_traced_again_if_what_it_can_reach_has_changed(cpu, saved):
    for factor in (2.0, 2.0001):
        with mock.patch.dict(globals(), FACTOR=factor), mock.patch.dict(os.environ, STEPFN_TEST_FACTOR=str(factor)):
            assert optimizer_traces(cpu, stepping(scaled), calls=4) == 1
            assert optimizer_traces(cpu, stepping(scaled_by_the_environment), calls=4) == 1
    assert optimizer_traces(cpu, stepping(scaled), calls=4) == 0
    assert optimizer_traces(cpu, stepping(lambda grad: grad.add_(FACTOR)), calls=4) == 1


def in_a_constructor(factor):
    class Scale:
        def __init__(self):
            self.factor = factor

    return lambda grad: grad.mul_(Scale().factor)


def in_a_dicts_attribute(factor):
    settings = type("Settings", (dict,), {})()
    settings.factor = factor
    return lambda grad: grad.mul_(settings.factor)


def in_a_registered_function(factor):
    scale = singledispatch(lambda grad: None)
    scale.register(torch.Tensor, lambda grad: grad.mul_(factor))
    return scale


@pytest.mark.parametrize("hiding", [in_a_constructor, in_a_dicts_attribute, in_a_registered_function])
def test_a_changed_number_is_seen_wherever_it_hides(cpu, saved, hiding):
    assert [optimizer_traces(cpu, stepping(hiding(factor)), calls=4) for factor in (2.0, 2.0001)] == [1, 1]
