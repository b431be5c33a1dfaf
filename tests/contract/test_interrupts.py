"""Ctrl-C at any moment."""

import itertools
import signal
import sys

import pytest
import torch

from stepfn import Hooks, make_manual_step, sam

from ..harness import Setup, adamw, assert_identical, batch, mlp, state_of


def interrupt_at_line(count):
    """A trace function that presses Ctrl-C once that many of stepfn's lines have run."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "stepfn" not in frame.f_globals.get("__name__", "") or frame.f_code.co_name.startswith("stepfn_"):
            return None
        if event == "line" and next(lines) == count:
            trace.pressed = True
            signal.raise_signal(signal.SIGINT)
        return trace

    trace.pressed = False
    return trace


@pytest.mark.parametrize("compile", [False, "auto"])
@pytest.mark.parametrize("options", [{}, {"grad_rule": sam(), "accumulate": 2}], ids=["plain", "sam"])
def test_an_interrupted_call_is_whole_or_not_begun(compile, options):
    model, args, handler = mlp(), batch(), signal.getsignal(signal.SIGINT)
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = Setup("cpu", compile).train_step(model, optimizer, scheduler=scheduler, **options)

    def progress():
        return state_of(model, optimizer), step.pending, scheduler.last_epoch, step.state_dict()["windows"]

    for _ in range(7):
        step(*args)
    start, before = step.state_dict(), progress()
    step(*args)
    after, outcomes = progress(), set()
    for count in itertools.count(0, 7):
        step.load_state_dict(start)
        trace, raised = interrupt_at_line(count), False
        sys.settrace(trace)
        try:
            step(*args)
        except KeyboardInterrupt:
            raised = True
        finally:
            sys.settrace(None)
        assert (raised, torch.is_grad_enabled()) == (trace.pressed, True)
        if not raised:
            break
        outcomes.add(whole := progress()[1:] == after[1:])
        assert_identical(progress(), after if whole else before)
    assert outcomes == {False, True}
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("where", ["loss", "on_after_backward", "on_after_optimizer_step"])
def test_the_users_own_code_is_interrupted_at_once(where):
    model, reached = mlp(), []

    def press(*_):
        signal.raise_signal(signal.SIGINT)
        reached.append(where)

    options = {"loss_fn": press} if where == "loss" else {"hooks": Hooks(**{where: press})}
    with pytest.raises(KeyboardInterrupt):
        Setup("cpu", False).train_step(model, adamw(model), **options)(*batch())
    assert not reached


def test_a_manual_steps_update_is_whole_even_after_another_signal(request):
    model = mlp()
    optimizer, before = adamw(model), state_of(model)
    harmless = signal.signal(signal.SIGTERM, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, harmless))
    optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))

    def update(ops, x, y):
        ops.backward(model(x).sum())
        ops.step(optimizer)

    with pytest.raises(KeyboardInterrupt):
        make_manual_step(update, model, optimizer)(*batch())
    assert not any(map(torch.equal, before["model"].values(), model.parameters()))
