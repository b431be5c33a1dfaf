import copy

import pytest
import torch

from stepfn import Hooks, StepError

from ..harness import Twins, assert_close, assert_identical, batch, batches, cross_entropy, mlp, poisoned, sgd, state_of


def test_hooks_fire_in_order_on_every_call(setup):
    log, model = [], mlp()

    def hooks(owner):
        def recorder(name):
            return lambda event: log.append((name, owner, event.window, event.micro_batch, event.pass_index))

        return Hooks(*map(recorder, ("backward", "before", "after")))

    step = setup.train_step(model, sgd(model), 2, hooks=[hooks("a"), hooks("b")])
    for args in batches(7):
        step(*args)
    step.flush()
    expected = []
    for window, size in enumerate((2, 2, 2, 1)):
        moments = [*(("backward", index) for index in range(size)), ("before", size - 1), ("after", size - 1)]
        expected += [(name, owner, window, index, 0) for name, index in moments for owner in "ab"]
    assert log == expected


def test_hooks_see_the_mean_gradient_so_far_unclipped(setup):
    seen, model = [], mlp()

    def record(event):
        seen.append(event.model[0].weight.grad / event.grad_scale)

    step = setup.train_step(model, sgd(model), 2, clip_norm=1e-3, hooks=Hooks(record, record))
    for _ in range(3):
        data, reference = [batch(3), batch(8)], copy.deepcopy(model).cpu()
        losses = [cross_entropy(reference, *args) for args in (data[0], map(torch.cat, zip(*data)))]
        first, both = (torch.autograd.grad(loss, reference[0].weight)[0] for loss in losses)
        seen.clear()
        for args in data:
            step(*args)
        assert_close(seen, [first, both, both])


@pytest.mark.kernels
def test_edits_before_the_update_count_and_only_split_the_graph(setup):
    def edit(model):
        model[0].weight.grad.mul_(3)
        model[0].bias.grad = torch.ones_like(model[0].bias)
        model[2].bias.grad = None

    twins = Twins(setup, hooks=Hooks(on_before_optimizer_step=lambda event: edit(event.model)))
    twins.hand.optimizer.register_step_pre_hook(lambda *_: edit(twins.hand.model))
    twins.train(batches(5))
    if setup.compile:
        text = twins.step.explain()
        assert "Compiled forward and backward" in text
        assert "Compiled the update" in text


def test_the_last_hook_sees_the_outcome_and_the_new_weights(setup):
    events, weights, model = [], [], mlp()
    optimizer = sgd(model)

    def record(event):
        events.append(event)
        weights.append(model[0].weight.detach().clone())

    step = setup.train_step(model, optimizer, hooks=Hooks(on_after_optimizer_step=record))
    for args in batches(4):
        output, event = step(*args), events[-1]
        assert (event.model, event.optimizer) == (model, optimizer)
        assert_close((event.loss, event.grad_norm, event.skipped), (output.loss, output.grad_norm, output.skipped))
        assert_close(weights[-1], model[0].weight.detach())
    with pytest.raises(AttributeError):
        event.loss = None


@pytest.mark.parametrize("name", ["on_after_backward", "on_before_optimizer_step"])
def test_a_hook_that_raises_undoes_only_its_call(setup, name):
    armed = []

    def hook(event):
        if armed:
            event.model[0].weight.grad.fill_(1e3)
            raise armed.pop()

    twins = Twins(setup, accumulate=2, hooks=Hooks(**{name: hook}))
    twins.train(batches(5))
    armed.append(KeyError("mine"))
    with pytest.raises(KeyError, match="mine"):
        twins.step(*batch())
    if name == "on_before_optimizer_step":
        armed.append(KeyError("mine"))
        with pytest.raises(KeyError, match="mine"):
            twins.step.flush()
    twins.train(batches(3))


def test_a_gradient_hook_cannot_reenter_its_step(setup):
    model = mlp()
    step = setup.train_step(model, sgd(model), 2, hooks=Hooks(on_after_backward=lambda event: step.flush()))
    with pytest.raises(StepError, match="own gradient hook"):
        step(*batch())


@pytest.mark.filterwarnings("ignore:stepfn skipped")
@pytest.mark.parametrize("name", ["on_after_backward", "on_before_optimizer_step"])
def test_a_hook_cannot_hide_an_overflow(setup, name):
    def hide(event):
        for param in event.model.parameters():
            param.grad = torch.where(param.grad.isfinite(), param.grad, 0.5)

    model = mlp()
    step = setup.train_step(model, sgd(model), 2, hooks=Hooks(**{name: hide}))
    assert not [step(*args) for args in batches(4)][-1].skipped
    before = state_of(model)
    step(*poisoned())
    assert step(*batch()).skipped
    assert_identical(state_of(model), before)
