import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from stepfn import Hooks, StepError, count_tokens, make_eval_step, make_train_step

from .harness import assert_identical, batch, batches, cross_entropy, mlp, sgd, state_of

BAD_VALUES = {
    "accumulate": [0, -1, 1.5, True, "2", None],
    "backend": ["gpu", "tpu", "meta", "cuda:99", 0, None],
    "precision": ["fp8", 16, torch.bfloat16],
    "clip_norm": [0, -1.0, float("nan"), "1", True],
    "compile": ["yes", 1, None],
    "skip_nonfinite": ["always", 0],
    "loss_fn": ["mse", nn.CrossEntropyLoss(), nn.MSELoss, F.cross_entropy],
    "count_fn": [3],
    "hooks": [print, [Hooks(), None]],
    "scheduler": ["cosine"],
    "optimizer": [None, [], torch.optim.SGD],
    "model": [None, [mlp()]],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD_VALUES for value in BAD_VALUES[name]])
def test_a_bad_argument_is_named(name, value):
    model = mlp()
    with pytest.raises(StepError, match=f"^{name}="):
        make_train_step(**{"model": model, "optimizer": sgd(model), name: value})
    if name in ("model", "backend", "precision", "compile", "loss_fn", "count_fn"):
        with pytest.raises(StepError, match=f"^{name}="):
            make_eval_step(**{"model": model, name: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda model, own: {"optimizer": sgd(mlp())}, "not the model's.*ModuleDict"),
        (lambda model, own: {"optimizer": [own, sgd(model)]}, "'0.weight' would be updated twice"),
        (lambda model, own: {"scheduler": ExponentialLR(sgd(model), 0.9)}, "another optimizer"),
        (lambda model, own: {"scheduler": [ExponentialLR(own, 0.9)] * 2}, "twice"),
        (lambda model, own: {"scheduler": ReduceLROnPlateau(own)}, "in your own loop"),
        (lambda model, own: {"hooks": Hooks(on_after_backward="print")}, "on_after_backward="),
        (lambda model, own: {"precision": "fp16", "skip_nonfinite": False}, "fp16"),
        (lambda model, own: {"precision": "fp16", "model": model.half()}, "fp16"),
    ],
)
def test_arguments_that_do_not_fit_together(arguments, message):
    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(StepError, match=message):
        make_train_step(**{"model": model, "optimizer": optimizer, **arguments(model, optimizer)})


BAD_LOSSES = {
    "vector": (lambda model, x: model(x), r"scalar.*\(8, 3\)"),
    "detached": (lambda model, x: model(x).mean().detach(), "no gradient.*detach"),
    "foreign": (lambda model, x: FOREIGN.to(x.device).sum(), "no gradient"),
    "float": (lambda model, x: 1.0, "loss is missing.*float"),
    "no entry": (lambda model, x: {"logits": model(x)}, "loss is missing.*labels"),
}
FOREIGN = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("kind", BAD_LOSSES)
def test_a_bad_loss_leaves_the_weights_alone(any_setup, kind, caplog):
    bad_loss, message = BAD_LOSSES[kind]
    model = mlp()
    optimizer = sgd(model)
    step = any_setup.train_step(
        model, optimizer, loss_fn=lambda m, x, y, bad=False: bad_loss(m, x) if bad else cross_entropy(m, x, y)
    )
    for args in batches(2):
        step(*args)
    before = state_of(model, optimizer)
    with pytest.raises(StepError, match=message):
        step(*batch(), bad=True)
    assert_identical(state_of(model, optimizer), before)
    assert "not compiling" not in caplog.text


@pytest.mark.parametrize("count", [-1, float("nan"), float("inf"), torch.tensor(-2), torch.ones(2), None, "3"], ids=str)
def test_a_bad_count(count):
    model = mlp()
    step = make_train_step(model, sgd(model), loss_fn=cross_entropy, count_fn=lambda x, y: count)
    before = state_of(model)
    with pytest.raises(StepError, match="count_fn returned"):
        step(*batch())
    assert_identical(state_of(model), before)


def test_sizes_that_disagree_are_refused_only_where_they_matter():
    model, args = mlp(), (torch.randn(8, 5), torch.ones(3))

    def build(accumulate):
        return make_train_step(model, sgd(model), "auto", accumulate, loss_fn=lambda m, x, w: (m(x) @ w).sum())

    assert build(1)(*args).closed_window
    with pytest.raises(StepError, match=r"disagree on the batch size.*count_fn"):
        build(2)(*args)


@pytest.mark.parametrize(
    ("context", "message"), [(torch.no_grad, "make_eval_step"), (lambda: torch.autocast("cpu"), "precision=")]
)
def test_a_call_in_the_wrong_context(setup, context, message):
    model = mlp()
    step = setup.train_step(model, sgd(model))
    for args in batches(3):
        step(*args)
    with context(), pytest.raises(StepError, match=message):
        step(*batch())


def test_a_foreign_parameter_added_later():
    model = mlp()
    optimizer = sgd(model)
    step = make_train_step(model, optimizer, loss_fn=cross_entropy)
    optimizer.add_param_group({"params": mlp().parameters()})
    with pytest.raises(StepError, match="not the model's"):
        step(*batch())


def test_saving_before_lazy_modules_have_weights():
    model = torch.nn.LazyLinear(3)
    with pytest.raises(StepError, match="lazy modules"):
        make_train_step(model, sgd(model), loss_fn=cross_entropy).state_dict()


def test_count_tokens_says_where_it_looked():
    with pytest.raises(StepError, match="key='labels'"):
        count_tokens()(*batch())


def test_importing_and_building_touch_nothing_global():
    script = """
import logging, os, sys, warnings, optree, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def settings():
    return (dict(os.environ), list(warnings.filters), logging.root.handlers[:], torch.get_rng_state().tolist(),
            torch.get_num_threads(), dict(vars(torch.nn.Module)), dict(vars(torch.optim.SGD)), set(vars(optimizer)))
before = settings()
import stepfn
stepfn.make_train_step(model, optimizer, precision="bf16", compile=True)
assert settings() == before
assert not {"torch_xla", "poptorch", "stepfn.capture"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
