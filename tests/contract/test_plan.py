"""The route that a step takes, what it does without the CPU's tuning, and what other threads see of a compile."""

import sys
import threading
from functools import partial

import pytest
import torch
from torch import nn

import stepfn

from ..harness import Twins, adamw, batches, compiles, cross_entropy, deep_mlp, mlp
from .test_capture import Signed, branching, said


def plan(step):
    return step.explain().splitlines()[1]


def closing_hook(model):
    optimizer = adamw(model)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


ROUTES = {
    "small": ({}, "loss=graph, update=graph, joined=True"),
    "large": ({"model": deep_mlp}, "loss=graph, update=tensorwise, joined=False"),
    "hook": ({"hooks": stepfn.Hooks(on_after_backward=id)}, "loss=graph, update=graph, joined=False"),
    "break": ({"loss_fn": branching}, "loss=modules, update=graph, joined=False"),
    "subclass": (
        {"optimizer": lambda model: Signed(model.parameters(), 0.1)},
        "loss=graph, update=pieces, joined=False",
    ),
    "step hook": ({"optimizer": closing_hook}, "loss=graph, update=eager, joined=False"),
}


@pytest.mark.parametrize("name", ROUTES)
def test_explain_prints_the_route_that_was_taken(cpu, name):
    options, expected = ROUTES[name]
    twins = Twins(cpu, steps_down=True, **options)
    twins.train(batches(5))
    assert plan(twins.step) == f"Plan: {expected}, tuned=True"
    parts = {line.split(" ", 1)[1].split(" in ")[0].split(" (")[0] for line in compiles(twins.step)}
    apart = {"forward and backward": "loss=graph" in expected, "the update": "update=eager" not in expected}
    apart["the module Sequential"] = "loss=modules" in expected
    assert parts == ({"the whole step"} if "joined=True" in expected else {part for part in apart if apart[part]})


def test_the_plan_follows_a_hook_that_comes_and_goes(cpu):
    twins = Twins(cpu, steps_down=True)
    twins.train(batches(3))
    with twins.model[0].weight.register_hook(lambda grad: grad):
        twins.train(batches(1))
        assert "loss=modules" in plan(twins.step)
    twins.train(batches(1))
    assert "joined=True" in plan(twins.step)


def cannot_be_imported(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("stepfn.compiler.cpu")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "stepfn.compiler.cpu.bundles", None)


def raises_in(name, monkeypatch):
    monkeypatch.setattr(f"stepfn.compiler.cpu.{name}", lambda *_: 1 / 0)


@pytest.mark.parametrize("model", [mlp, deep_mlp])
@pytest.mark.parametrize(
    "fault",
    [
        cannot_be_imported,
        partial(raises_in, "FastKernels.__call__"),
        pytest.param(partial(raises_in, "use_channels_last"), marks=pytest.mark.kernels),
    ],
    ids=["import", "rewrite", "graph pass"],
)
def test_a_step_compiles_without_tuning_that_fails(cpu, caplog, monkeypatch, fault, model):
    fault(monkeypatch)
    twins = Twins(cpu._replace(compile=True), model, steps_down=True)
    twins.train(batches(5))
    (message,) = said(caplog)
    assert "faster CPU forms" in message
    assert plan(twins.step) == f"Plan: loss=graph, update=graph, joined={model is mlp}, tuned=False"


def test_a_step_trains_when_the_updates_compiler_cannot_be_imported(setup, monkeypatch):
    monkeypatch.setitem(sys.modules, "stepfn.compiler.updates", None)
    twins = Twins(setup, steps_down=True)
    twins.train(batches(5))
    assert plan(twins.step) == "Plan: loss=eager, update=eager, joined=False, tuned=False"


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_a_patch_is_for_its_own_thread_and_leaves_nothing(cpu):
    from stepfn.compiler.patches import patched

    class Owner:
        answer = staticmethod(lambda: "original")

    with patched(Owner, "answer", lambda: "patched"):
        kept = Owner.answer
        assert (Owner().answer(), in_another_thread(Owner.answer)) == ("patched", "original")
    assert (Owner().answer(), kept()) == ("original", "original")


def test_no_patch_or_lock_is_held_while_a_new_graph_runs(cpu, monkeypatch):
    from torch._dynamo import utils
    from torch._dynamo.convert_frame import compile_lock

    from stepfn.compiler.programs import Programs

    def is_free():
        return compile_lock.acquire(blocking=False) and not compile_lock.release()

    seen, run, run_node = [], Programs.find, utils.run_node
    monkeypatch.setattr(
        Programs, "find", lambda *args: seen.append((utils.run_node, in_another_thread(is_free))) or run(*args)
    )
    Twins(cpu).train(batches(3))
    assert seen == [(run_node, True)]


def test_other_threads_validate_and_are_not_compiling_during_a_compile(cpu, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    seen = set()

    def look():
        return torch.distributions.Distribution._validate_args, torch.compiler.is_compiling()

    def watching(function):
        return lambda *args, **kwargs: seen.add(in_another_thread(look)) or function(*args, **kwargs)

    from stepfn.compiler.dynamo import frontend
    from stepfn.compiler.trace import optimizers

    monkeypatch.setattr(frontend, "_elements", watching(frontend._elements))
    monkeypatch.setattr(optimizers, "_stand_in", watching(optimizers._stand_in))
    Twins(cpu, lambda: nn.Linear(5, 3), loss_fn=cross_entropy).train(batches(4))
    assert {validates for validates, _ in seen} == {True}
    assert torch.__version__ < "2.16" or seen == {(True, False)}  # earlier, torch's own flag is for the whole process
