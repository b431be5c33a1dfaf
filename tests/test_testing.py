"""Each check in `stepfn.testing` passes on right code, and names what is wrong with a planted bug."""

import copy
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn
from stepfn import StepError, make_train_step
from stepfn.testing import (
    assert_accumulates,
    assert_agree,
    assert_no_recompile,
    assert_overfits,
    assert_updates,
    record_events,
)

from .conftest import UNAVAILABLE
from .harness import (
    Setup,
    adamw,
    assert_close,
    assert_identical,
    batch,
    batches,
    count_labels,
    cross_entropy,
    masked,
    mlp,
    poisoned,
    sgd,
    state_of,
    with_batch_norm,
    with_dropout,
)

EAGER = Setup("cpu", False)
needs_xla = pytest.mark.skipif(UNAVAILABLE["xla"] is not None, reason=UNAVAILABLE["xla"] or "")
expects_skips = pytest.mark.filterwarnings("ignore:stepfn skipped an update")


def eager_step(model, optimizer=sgd, **options):
    return EAGER.train_step(model, optimizer(model), **options)


def failure(check, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        check(*args, **kwargs)
    return str(caught.value)


def detaching_loss(model, x, y):
    return F.cross_entropy(model[2](model[:2](x).detach()), y)


def test_importing_needs_no_pytest():
    code = "import sys, stepfn; stepfn.testing.assert_updates; sys.exit('pytest' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_events_are_recorded_in_order(setup):
    hooks, events = record_events()
    model = mlp()
    step = setup.train_step(model, sgd(model), accumulate=2, hooks=hooks)
    for args in batches(4):
        step(*args)
    window = [("on_after_backward", 0), ("on_after_backward", 1)]
    window += [("on_before_optimizer_step", 1), ("on_after_optimizer_step", 1)]
    assert [(item.hook, item.event.micro_batch) for item in events] == window * 2
    assert [item.event.window for item in events] == [0] * 4 + [1] * 4


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_recorded_gradients_are_unscaled_and_outlive_clipping(precision):
    if precision == "fp16" and torch.__version__ < (2, 9):
        pytest.skip("this torch has no float16 autocast on the CPU")
    hooks, events = record_events("on_after_backward")
    model, args = mlp(), batch()
    (expected,) = torch.autograd.grad(cross_entropy(model, *args), model[0].weight)
    eager_step(model, hooks=hooks, clip_norm=1e-3, precision=precision)(*args)
    (only,) = events
    assert_close(only.grads["0.weight"], expected, 1e-3)


def test_recorded_events_show_a_hook_that_wipes_a_gradient():
    hooks, events = record_events("on_after_backward", "on_before_optimizer_step")
    wipe = stepfn.Hooks(on_before_optimizer_step=lambda event: event.model[2].bias.grad.zero_())
    eager_step(mlp(), hooks=[wipe, hooks])(*batch())
    assert [[name for name, grad in item.grads.items() if not grad.any()] for item in events] == [[], ["2.bias"]]


def test_updates_passes_with_frozen_layers_and_accumulation(setup):
    model = mlp()
    model[0].bias.requires_grad_(False)
    assert_updates(setup.train_step(model, adamw(model), accumulate=2), model, batch())


def test_updates_waits_for_a_warm_up_and_a_layer_that_starts_at_zero():
    model = mlp()
    nn.init.zeros_(model[2].weight)
    optimizer = sgd(model)
    step = EAGER.train_step(model, optimizer, scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 9))
    assert_updates(step, model, batch())
    assert "0.weight is trainable" in failure(assert_updates, step, model, batch(), updates=1)


def test_updates_names_a_layer_behind_a_detach(setup):
    model = mlp()
    message = failure(assert_updates, setup.train_step(model, adamw(model), loss_fn=detaching_loss), model, batch())
    assert "0.weight is trainable, but did not change: its gradient" in message
    assert "2.weight" not in message


def test_updates_names_a_head_that_the_optimizer_lacks():
    model = mlp()
    optimizer = sgd(model[0])
    step = EAGER.train_step(model, optimizer)
    assert "2.bias is trainable, but did not change: no optimizer" in failure(assert_updates, step, model, batch())
    assert_updates(step, model, batch(), frozen="2")


def test_updates_names_a_layer_that_was_not_really_frozen():
    model = mlp()
    model[0].requires_grad = False  # on a module, this does nothing
    assert "0.weight is frozen, but changed" in failure(assert_updates, eager_step(model), model, batch(), frozen=["0"])


def test_updates_names_a_frozen_parameter_that_a_hook_decays():
    model = mlp()
    model[0].weight.requires_grad_(False)
    decay = stepfn.Hooks(on_after_optimizer_step=lambda event: [p.data.mul_(0.9) for p in event.model.parameters()])
    message = failure(assert_updates, eager_step(model, hooks=decay), model, batch())
    assert message.splitlines()[1:] == ["  0.weight is frozen, but changed"]


def test_updates_knows_a_tied_weight_by_either_name():
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    model[1].weight = model[0].weight
    assert_updates(eager_step(model, lambda _: sgd(nn.ParameterList([model[0].bias]))), model, batch(), frozen="1")


@expects_skips
def test_updates_does_not_take_nan_for_progress():
    model = mlp()
    assert "3 were skipped" in failure(assert_updates, eager_step(model), model, poisoned())
    unguarded = eager_step(model, skip_nonfinite=False)
    assert "0.weight is no longer finite" in failure(assert_updates, unguarded, model, poisoned())


def test_overfits_passes(setup):
    model = mlp()
    assert_overfits(setup.train_step(model, torch.optim.Adam(model.parameters(), 0.1), accumulate=2), batch())


def test_overfits_catches_a_softmax_before_cross_entropy():
    step = eager_step(mlp(), loss_fn=lambda model, x, y: F.cross_entropy(model(x).softmax(1), y))
    assert "did not fall under below=0.2 in updates=200" in failure(assert_overfits, step, batch(), below=0.2)


def test_overfits_names_the_parameters_that_never_changed():
    message = failure(assert_overfits, eager_step(mlp(), loss_fn=detaching_loss), batch(64), updates=20)
    assert message.splitlines()[1:] == ["  0.weight never changed", "  0.bias never changed"]


def test_overfits_does_not_take_an_empty_window_for_a_loss_of_zero():
    step = eager_step(mlp(), count_fn=count_labels)
    assert "5 were skipped" in failure(assert_overfits, step, masked(0), below=0.1, updates=5)


def test_overfits_needs_a_goal_for_a_negative_loss():
    step = eager_step(mlp(), loss_fn=lambda model, x, y: cross_entropy(model, x, y) - 5)
    with pytest.raises(StepError, match="Pass below="):
        assert_overfits(step, batch())
    assert_overfits(step, batch(), below=-4.8)


@pytest.mark.parametrize("make_model", [mlp, with_dropout])
def test_accumulates_passes_with_the_right_count(backend, make_model):
    model = make_model().to(backend)
    assert_accumulates(model, masked(5), loss_fn=cross_entropy)
    assert_accumulates(model, masked(4), loss_fn=cross_entropy, count_fn=count_labels, grad_rule=stepfn.sam())


@pytest.mark.parametrize("count_fn", [lambda x, y: 1, lambda x, y: y.numel()], ids=["one", "unmasked"])
def test_accumulates_catches_a_wrong_count(count_fn):
    message = failure(assert_accumulates, mlp(), masked(5), loss_fn=cross_entropy, count_fn=count_fn)
    assert "count_fn must return" in message
    assert "the gradient of 0.weight differs" in message
    assert "count_fn is None" not in message


def test_accumulates_catches_a_sum():
    assert "count_fn is None" in failure(assert_accumulates, mlp(), batch(), loss_fn=lambda m, x, y: m(x).sum())


def test_accumulates_catches_a_forgotten_shift_in_keyword_batches():
    def loss_fn(model, tokens, labels):
        return F.cross_entropy(model(tokens)[:, :-1].transpose(1, 2), labels[:, 1:])

    def text(tokens):
        return {"tokens": tokens.clamp(min=0), "labels": tokens}

    model, tokens = nn.Embedding(7, 7), torch.randint(7, (2, 6))
    tokens[0, 2:] = -100
    options = {"loss_fn": loss_fn, "parts": [text(tokens[:1, :2]), text(tokens[1:])]}
    assert_accumulates(model, text(tokens), count_fn=stepfn.count_tokens(shift=True), **options)
    assert "the loss is" in failure(assert_accumulates, model, text(tokens), count_fn=stepfn.count_tokens(), **options)


def test_accumulates_catches_a_summed_loss_and_batch_statistics():
    def summed(model, x, y):
        return F.cross_entropy(model(x), y, reduction="sum")

    assert "2.bias" in failure(assert_accumulates, mlp(), batch(), loss_fn=summed)
    assert "1.weight" in failure(assert_accumulates, with_batch_norm(), batch(), loss_fn=cross_entropy, training=True)


@expects_skips
@pytest.mark.parametrize("make_batch", [poisoned, lambda: masked(0)], ids=["nan", "empty"])
def test_accumulates_does_not_pass_without_a_gradient(make_batch):
    message = failure(assert_accumulates, mlp(), make_batch(), loss_fn=cross_entropy, count_fn=count_labels)
    assert "no gradient to compare" in message


def test_accumulates_compares_sparse_gradients():
    model, tokens = nn.Embedding(7, 3, sparse=True), torch.randint(7, (9,))
    assert_accumulates(model, tokens, loss_fn=lambda model, tokens: model(tokens).square().mean())


def test_eager_and_compiled_agree_on_one_model(compiled):
    model = with_dropout() if compiled.on_cpu else with_batch_norm()
    optimizer = sgd(model)
    eager, fast = (item.train_step(model, optimizer, 2) for item in (compiled._replace(compile=False), compiled))
    assert_agree(eager, fast, [batch()])
    assert ("Compiled forward" if compiled.backend == "cuda" else "Compiled the whole step") in fast.explain()


def test_agree_catches_a_loss_that_differs_once_compiled(compiled):
    def loss_fn(model, x, y):
        return cross_entropy(model, x, y) + (model[2].bias.square().sum() if torch.compiler.is_compiling() else 0)

    model = mlp()
    fast = compiled.train_step(model, sgd(model), loss_fn=loss_fn)
    message = failure(assert_agree, eager_step(mlp(), loss_fn=loss_fn), fast, [batch()])
    assert "the loss differs from the eager one" in message


def test_agree_names_the_one_parameter_with_another_learning_rate():
    def uneven(model):
        groups = [{"params": [*model[0].parameters(), model[2].weight]}, {"params": [model[2].bias], "lr": 0.2}]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    _, fault = failure(assert_agree, eager_step(mlp()), eager_step(mlp(), uneven), [batch()], updates=1).splitlines()
    assert fault.startswith("  2.bias differs by up to")


def test_agree_compares_buffers_and_windows():
    slow, quick = (eager_step(with_batch_norm(momentum=momentum)) for momentum in (0.1, 0.2))
    assert "1.running_mean differs" in failure(assert_agree, slow, quick, batches(2))
    assert "closed_window" in failure(assert_agree, eager_step(mlp()), eager_step(mlp(), accumulate=2), [batch()])


def test_agree_uses_every_batch_and_gives_each_step_its_own_copy():
    def in_place(model, x, y):
        return cross_entropy(model, x.mul_(2), y)

    assert_agree(eager_step(mlp(), loss_fn=in_place), eager_step(mlp(), loss_fn=in_place), iter(batches(2)))
    clamped = eager_step(mlp(), loss_fn=lambda model, x, y: cross_entropy(model, x.clamp(max=9), y))
    outlier = (torch.full((8, 5), 1.0).index_fill(1, torch.tensor(0), 10.0), batch()[1])
    assert "at call 7, " in failure(assert_agree, eager_step(mlp()), clamped, [*batches(6), outlier])


@expects_skips
def test_agree_does_not_pass_on_two_steps_that_skip_everything():
    assert "every update was skipped" in failure(assert_agree, eager_step(mlp()), eager_step(mlp()), [poisoned()])


@needs_xla
@pytest.mark.parametrize("compile", [False, "auto"])
def test_cpu_and_xla_agree_unless_the_loss_depends_on_the_device(compile):
    def half_ported(model, x, y):
        return F.cross_entropy(model(x), y, label_smoothing=0.1 if x.device.type == "cpu" else 0.0)

    def steps(loss_fn):
        model = with_batch_norm()
        return eager_step(with_batch_norm(), loss_fn=loss_fn), Setup("xla", compile).train_step(
            model, sgd(model), loss_fn=loss_fn
        )

    on_cpu, on_xla = steps(cross_entropy)
    assert_agree(on_cpu, on_xla, batches(2))
    assert_agree(on_xla, on_cpu, batches(2))
    message = failure(assert_agree, *steps(half_ported), batches(2))
    assert "at call 1, loss is" in message
    assert "3.weight differs" in message


def test_no_recompile_allows_first_compiles_and_a_new_learning_rate(compiled):
    model = mlp()
    optimizer = adamw(model)
    step, evaluate = compiled.train_step(model, optimizer, 2), compiled.eval_step(model)
    with assert_no_recompile(step), assert_no_recompile(evaluate):
        for args in batches(8):
            step(*args)
            evaluate(*args)
            optimizer.param_groups[0]["lr"] *= 0.9


def test_no_recompile_names_the_argument_that_changed(compiled):
    def loss_fn(model, x, y, reduction):
        return F.cross_entropy(model(x), y, reduction=reduction)

    model = mlp()
    step = compiled.train_step(model, sgd(model), loss_fn=loss_fn)
    for args in batches(3):
        step(*args, reduction="mean")
    with pytest.raises(AssertionError, match=r"recompiled because .*reduction"), assert_no_recompile(step):
        step(*batch(), reduction="sum")
    with assert_no_recompile(step):  # an earlier recompile is not this block's
        step(*batch(), reduction="sum")


def test_no_recompile_catches_unpadded_batches(compiled):
    evaluate = compiled.eval_step(mlp())
    with pytest.raises(AssertionError, match="the shapes changed"), assert_no_recompile(evaluate):
        stepfn.mean_loss(evaluate(*batch(size)) for size in range(2, 9))


def test_no_recompile_catches_a_loss_that_stops_compiling(compiled):
    def loss_fn(model, x, y, verbose=False):
        if verbose:
            print(len(x))
        return cross_entropy(model, x, y)

    evaluate = compiled.eval_step(mlp(), loss_fn=loss_fn)
    for args in batches(3):
        evaluate(*args)
    with pytest.raises(AssertionError, match="Not compiled: the loss"), assert_no_recompile(evaluate):
        evaluate(*batch(), verbose=True)


@pytest.mark.parametrize("compile", [False, "auto"])
def test_no_recompile_does_not_pass_on_eager_calls(compile):
    model = mlp()
    step = make_train_step(model, sgd(model), loss_fn=cross_entropy, compile=compile)
    with pytest.raises(AssertionError, match="compiled nothing"), assert_no_recompile(step):
        step(*batch())


CHECKS = {
    "updates": lambda step, model, args, other: assert_updates(step, model, args),
    "updates failing": lambda step, model, args, other: failure(assert_updates, step, model, args, frozen="0"),
    "overfits": lambda step, model, args, other: failure(assert_overfits, step, args, below=0, updates=3),
    "accumulates": lambda step, model, args, other: assert_accumulates(model, args, loss_fn=cross_entropy),
    "agree": lambda step, model, args, other: failure(assert_agree, other, step, [args]),
}


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_leaves_no_trace_on_the_run(setup, check):
    model = with_dropout()
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    draws = stepfn.Hooks(on_after_optimizer_step=lambda event: random.random())
    step = setup.train_step(model, optimizer, 2, scheduler=scheduler, hooks=draws)
    data = batches(6)

    def finish():
        for args in data[3:]:
            step(*args)
        return state_of(model, optimizer), scheduler.get_last_lr(), torch.rand(()), random.random()

    for args in data[:3]:
        step(*args)
    other = eager_step(with_dropout())
    in_mid_window = step.state_dict()
    expected = finish()
    step.load_state_dict(in_mid_window)
    CHECKS[check](step, model, data[0], other)
    assert_identical(finish(), expected)


def test_accumulates_keeps_gradients_modes_and_unsaved_buffers():
    def loss_fn(model, x, y):
        model.calls += 1
        return cross_entropy(model, x, y)

    model = with_dropout()
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    model[1].eval()
    cross_entropy(model, *batch()).backward()
    before = copy.deepcopy([[param.grad for param in model.parameters()], [item.training for item in model]])
    assert_accumulates(model, batch(), loss_fn=loss_fn)
    assert_identical([[param.grad for param in model.parameters()], [item.training for item in model]], before)
    assert model.calls == 0


MISUSES = {
    "names='after_backward'": lambda step, model: record_events("after_backward"),
    "frozen='body'": lambda step, model: assert_updates(step, model, batch(), frozen="body"),
    "lazy parameters": lambda step, model: assert_updates(step, nn.LazyLinear(3), batch()),
    "updates=0": lambda step, model: assert_updates(step, model, batch(), updates=0),
    "model=": lambda step, model: assert_updates(step, batch(), model),
    "step=.*make_train_step": lambda step, model: assert_overfits(EAGER.eval_step(model), batch()),
    "below='low'": lambda step, model: assert_overfits(step, batch(), below="low"),
    "at least 3": lambda step, model: assert_accumulates(model, batch(2), loss_fn=cross_entropy),
    "cannot be cut": lambda step, model: assert_accumulates(model, nn.utils.rnn.pack_sequence([torch.ones(2)] * 3)),
    "parts=": lambda step, model: assert_accumulates(model, batch(), loss_fn=cross_entropy, parts=[batch()]),
    "no parameter with": lambda step, model: assert_accumulates(model.requires_grad_(False), batch()),
    "batches=": lambda step, model: assert_agree(step, step, batch()),
    "rtol=-1": lambda step, model: assert_agree(step, step, [batch()], rtol=-1),
    "(?s)step=.*eval step": lambda step, model: assert_no_recompile(model).__enter__(),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_an_error_not_a_failed_check(message):
    model = mlp()
    with pytest.raises(StepError, match=message):
        MISUSES[message](eager_step(model), model)
