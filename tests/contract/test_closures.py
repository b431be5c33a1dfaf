import copy

import pytest
import torch
from torch import optim

from stepfn import Hooks, StepError, make_train_step, sam

from ..harness import (
    assert_close,
    assert_identical,
    batch,
    batches,
    cross_entropy,
    mlp,
    poisoned,
    seed,
    sgd,
    state_of,
    with_batch_norm,
    with_dropout,
)

pytestmark = pytest.mark.filterwarnings("ignore:stepfn skipped")


def counted(model, x, y):
    model.forwards += 1
    return cross_entropy(model, x, y)


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_lbfgs_matches_its_plain_loop(setup, line_search, accumulate):
    if setup.backend == "mps":
        pytest.skip("MPS has no float64")
    if setup.backend == "xla":
        pytest.skip("LBFGS reads back so often that XLA compiles for minutes")
    model = mlp().double()
    model.forwards = 0
    reference = copy.deepcopy(model)
    ours, theirs = (optim.LBFGS(m.parameters(), 0.3, 4, line_search_fn=line_search) for m in (model, reference))
    step = setup.train_step(model, ours, accumulate, loss_fn=counted)
    for x, y in batches(4, size=32):

        def closure(x=x, y=y):
            theirs.zero_grad()
            loss = counted(reference, x.double(), y)
            loss.backward()
            return loss

        outputs = [step(*args) for args in zip(x.double().chunk(accumulate), y.chunk(accumulate))]
        assert_close(outputs[-1].window_loss, theirs.step(closure).detach(), 1e-9)
    assert_close(state_of(model), state_of(reference), 1e-9)
    assert model.forwards == accumulate * reference.forwards


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_sam_wrapper_equals_the_rule(setup, accumulate):
    library = pytest.importorskip("pytorch_optimizer", reason="pytorch_optimizer is not installed here")
    data, ends = batches(8), []
    for wrapped in (True, False):
        seed(1)
        model = with_dropout()
        optimizer = library.SAM(model.parameters(), optim.SGD, rho=0.3, lr=0.1, momentum=0.9) if wrapped else sgd(model)
        step = setup.train_step(model, optimizer, accumulate, grad_rule=None if wrapped else sam(0.3), clip_norm=0.5)
        for args in data:
            step(*args)
        ends.append(state_of(model))
    assert_close(*ends)


def test_a_wrapper_that_switches_batch_norm_off_does_not_freeze_it():
    library = pytest.importorskip("pytorch_optimizer", reason="pytorch_optimizer is not installed here")
    model = with_batch_norm()
    step = make_train_step(model, library.WSAM(model, model.parameters(), optim.SGD, lr=0.01), loss_fn=cross_entropy)
    for x, y in batches(2):
        expected = model[1].running_mean.lerp(model[0](x).mean(0), 0.1)
        step(x, y)
        assert_close(model[1].running_mean, expected)


class Descent(optim.Optimizer):
    """Moves its weights by `jump` behind autograd's back, evaluates there, and comes back to descend."""

    def __init__(self, params, jump=0.0):
        super().__init__(params, {"jump": jump})

    def step(self, closure=None):
        (group,) = self.param_groups
        originals = [param.detach().clone() for param in group["params"]]
        for param in group["params"]:
            param.data += group["jump"]
            self.state[param]["steps"] = self.state[param].get("steps", 0) + 1
        closure()
        for param, original in zip(group["params"], originals):
            param.data = original - 0.1 * param.grad


@pytest.mark.parametrize(("jump", "forwards"), [(0.0, 4), (0.2, 8)])
def test_the_closure_runs_the_model_only_if_the_weights_moved(setup, jump, forwards):
    model = mlp()
    model.forwards = 0
    reference = copy.deepcopy(model)
    step, theirs = (
        setup.train_step(model, Descent(model.parameters(), jump), loss_fn=counted),
        Descent(reference.parameters(), jump),
    )
    for args in batches(4):
        step(*args)
        theirs.step(lambda args=args: (theirs.zero_grad(), cross_entropy(reference, *args).backward()))
    assert_close(state_of(model), state_of(reference))
    assert model.forwards == forwards


def test_a_non_finite_evaluation_undoes_the_optimizers_step(setup):
    model = with_batch_norm()
    optimizer = Descent(model.parameters(), 0.1)
    step = setup.train_step(model, optimizer)
    for args in batches(3):
        step(*args)
    before = state_of(model, optimizer)
    assert step(*poisoned()).skipped
    optimizer.param_groups[0]["jump"] = torch.inf
    assert step(*batch()).skipped
    assert_identical(state_of(model, optimizer), before)


def test_an_edit_that_a_closure_would_lose_is_refused(setup):
    model = mlp()
    hooks = Hooks(on_before_optimizer_step=lambda event: model[0].weight.grad.data.zero_())
    step = setup.train_step(model, optim.LBFGS(model.parameters()), hooks=hooks)
    before = state_of(model)
    with pytest.raises(StepError, match="lose the edit"):
        step(*batch())
    assert_identical(state_of(model), before)


class NeedsLoss(optim.SGD):
    def step(self, loss):
        raise AssertionError


class TwoCalls(optim.SGD):
    def first_step(self):
        raise AssertionError

    def step(self):
        raise AssertionError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda m: {"optimizer": NeedsLoss(m.parameters(), 0.1)}, "needs 'loss'"),
        (lambda m: {"optimizer": TwoCalls(m.parameters(), 0.1)}, "takes no closure"),
        (lambda m: {"optimizer": optim.LBFGS(m.parameters()), "grad_rule": sam()}, "grad_rule"),
        (lambda m: {"optimizer": [sgd(m[0]), optim.LBFGS(m[2].parameters())]}, "another optimizer"),
    ],
)
def test_an_optimizer_that_cannot_be_driven_is_refused(setup, arguments, message):
    model = mlp()
    with pytest.raises(StepError, match=f"{message}.*make_manual_step"):
        setup.train_step(model, **arguments(model))
