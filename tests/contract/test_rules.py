import copy
import random
import weakref
from functools import partial

import optree
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn
from stepfn import Hooks, StepError, global_norm, sam

from ..harness import (
    CAN_COMPILE,
    CAPTURES_OPTREE,
    assert_close,
    assert_identical,
    assert_wholly_compiled,
    batch,
    batches,
    compiles,
    count_labels,
    cross_entropy,
    masked,
    mlp,
    poisoned,
    seed,
    sgd,
    state_of,
    with_batch_norm,
    with_dropout,
)

pytestmark = pytest.mark.filterwarnings("ignore:stepfn skipped")


def again(params, grads, grad_at):
    return grad_at(params)


def sam_by_hand(model, optimizer, data, rho=0.05, clip_norm=None, loss_fn=cross_entropy):
    x, y = map(torch.cat, zip(*data))
    moved = copy.deepcopy(model)
    loss_fn(model, x, y).backward()
    pairs = [(p, q) for p, q in zip(model.parameters(), moved.parameters()) if p.grad is not None]
    norm = torch.cat([p.grad.flatten() for p, _ in pairs]).norm()
    for p, q in pairs:
        q.data += rho * p.grad / norm
    loss_fn(moved, x, y).backward()
    for p, q in pairs:
        p.grad = q.grad
    if clip_norm is not None:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.kernels
@pytest.mark.parametrize(("rho", "adaptive"), [(0.1, False), (1.0, True)])
def test_sam_matches_pytorch_optimizer(setup, rho, adaptive):
    library = pytest.importorskip("pytorch_optimizer", reason="pytorch_optimizer is not installed here")
    model = mlp()
    reference = copy.deepcopy(model)
    wrapper = library.SAM(reference.parameters(), torch.optim.SGD, rho=rho, adaptive=adaptive, lr=0.1, momentum=0.9)
    step = setup.train_step(model, sgd(model), grad_rule=sam(rho, adaptive))
    for args in batches(20):
        loss = cross_entropy(reference, *args)
        loss.backward()
        wrapper.first_step(zero_grad=True)
        cross_entropy(reference, *args).backward()
        wrapper.second_step(zero_grad=True)
        assert_close(step(*args).loss, loss.detach())
    assert_close(state_of(model), state_of(reference))
    if setup.compile:
        assert_wholly_compiled(step)
        assert len(compiles(step)) == 1


def test_the_whole_window_is_replayed_though_the_loader_reuses_its_buffers(setup):
    model = mlp()
    reference = copy.deepcopy(model)
    optimizer = sgd(reference)
    step = setup.train_step(model, sgd(model), 3, grad_rule=sam(0.5), count_fn=count_labels, clip_norm=0.3)
    x, y = batch()
    for counts in [(3, 8, 1), (0, 2, 5), (8, 4), (8, 8, 0), (1,)]:
        data = [masked(valid) for valid in counts]
        for fresh_x, fresh_y in data:
            step(x.copy_(fresh_x), y.copy_(fresh_y))
        x.zero_()
        step.flush()
        sam_by_hand(reference, optimizer, data, rho=0.5, clip_norm=0.3)
        assert_close(state_of(model), state_of(reference))


def run(setup, make_model, data, **options):
    seed(1)
    model = make_model()
    optimizer = sgd(model)
    step = setup.train_step(model, optimizer, **options)
    losses = [step(*copy.deepcopy(args)).loss for args in data]
    return step, (losses, state_of(model, optimizer), torch.rand(2), random.random())


def spectral():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)))


def unruly(model, x, y):
    """Edits its argument, and draws from everywhere."""
    logits = model(x.mul_(2) * random.random())
    return F.cross_entropy(logits, torch.multinomial(logits.softmax(-1), 1)[:, 0])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("model", "loss_fn"),
    [
        pytest.param(with_dropout, cross_entropy, id="dropout"),
        pytest.param(partial(with_batch_norm, momentum=None), cross_entropy, id="cumulative"),
        pytest.param(spectral, cross_entropy, id="spectral"),
        pytest.param(with_dropout, lambda m, x, y: cross_entropy(m, x.add_(torch.randn_like(x)), y), id="noise"),
        pytest.param(with_dropout, unruly, id="unruly"),
    ],
)
def test_a_pass_at_the_same_weights_equals_no_rule(setup, model, loss_fn, accumulate):
    data = batches(8)
    step, with_rule = run(setup, model, data, loss_fn=loss_fn, accumulate=accumulate, grad_rule=again)
    _, without = run(setup, model, data, loss_fn=loss_fn, accumulate=accumulate)
    (assert_identical if setup.on_cpu and not setup.compile else assert_close)(with_rule, without)
    if setup.compile and accumulate == 1 and model is with_dropout and loss_fn is not unruly:
        assert_wholly_compiled(step)


def test_a_replay_keeps_the_calls_mode_and_generator(setup):
    def loss_fn(model, x, y, generator):
        return cross_entropy(model, x + torch.randn(5, generator=generator).to(x.device), y)

    data, ends = batches(2), []
    for rule in (again, None):
        seed(1)
        model, generator = with_batch_norm(), torch.Generator().manual_seed(0)
        step = setup.train_step(model, sgd(model), 4, loss_fn=loss_fn, grad_rule=rule)
        for args in data:
            step(*args, generator)
        model.eval()
        step.flush()
        ends.append((state_of(model), generator.get_state(), model[1].training))
    assert_close(*ends)


def test_tied_frozen_and_unused_parameters(setup):
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    reference, keys = copy.deepcopy(model), []

    def loss_fn(model, x, y):
        return cross_entropy(model[:3], x, y)

    def rule(params, grads, grad_at):
        keys.append((list(params), list(grads)))
        return sam(0.5)(params, grads, grad_at)

    optimizer, ours = sgd(reference), sgd(model)
    step = setup.train_step(model, ours, loss_fn=loss_fn, grad_rule=rule)
    silent = setup.train_step(model, ours, loss_fn=loss_fn, grad_rule=sam(0.5))
    for args in batches(4):
        step(*args), silent(*args)
        for _ in range(2):
            sam_by_hand(reference, optimizer, [args], rho=0.5, loss_fn=loss_fn)
    assert_close(state_of(model), state_of(reference))
    assert keys == [(["0.weight", "0.bias"],) * 2] * 4


def test_a_users_rule_compiles_and_follows_its_python_state(setup):
    settings = {"rho": 0.0}

    def rule(params, grads, grad_at):
        scale = settings["rho"] / (global_norm(grads) + 1e-12)
        return grad_at(optree.tree_map(lambda p, g: p + scale * g, params, grads))

    model = mlp()
    reference = copy.deepcopy(model)
    optimizer, step = sgd(reference), setup.train_step(model, sgd(model), grad_rule=rule)
    for index, args in enumerate(batches(12)):
        settings["rho"] = 0.07 * index
        step(*args)
        sam_by_hand(reference, optimizer, [args], rho=settings["rho"])
    assert_close(state_of(model), state_of(reference))
    if setup.compile and CAPTURES_OPTREE:
        assert_wholly_compiled(step)
        assert len(compiles(step)) == (1 if setup.backend == "cuda" else 2)  # there a rule runs as Python


def test_a_loss_with_side_effects_is_called_for_every_pass(setup):
    def loss_fn(model, x, y):
        model.calls += 1
        return cross_entropy(model, x, y)

    model = mlp()
    model.calls = 0
    step = setup.train_step(model, sgd(model), loss_fn=loss_fn, grad_rule=sam())
    for args in batches(6):
        step(*args)
    assert model.calls == 12


def test_a_rule_may_return_the_weights_or_call_grad_at_often(setup):
    def rule(params, grads, grad_at):
        first, _, last = grad_at(params), grad_at({name: p * 0 for name, p in params.items()}), grad_at(params)
        return {name: params[name] if "bias" in name else first[name] - last[name] for name in params}

    model = mlp()
    before = copy.deepcopy(model)
    step = setup.train_step(model, torch.optim.SGD(model.parameters(), 0.5), grad_rule=rule, clip_norm=1e3)
    for args in batches(4):
        step(*args)
    assert_close((model[0].weight, model[0].bias), (before[0].weight, before[0].bias / 16))


def test_hooks_see_every_pass_and_the_rules_result(setup):
    passes, seen = [], []
    hooks = Hooks(
        on_after_backward=lambda event: passes.append((event.window, event.pass_index, event.micro_batch)),
        on_before_optimizer_step=lambda event: seen.append(event.model[0].bias.grad.clone()),
    )

    def rule(params, grads, grad_at):
        return {name: torch.ones_like(grad) for name, grad in grad_at(grad_at(params)).items()}

    model = mlp()
    step = setup.train_step(model, sgd(model), 2, grad_rule=rule, hooks=hooks)
    for args in batches(4):
        step(*args)
    assert passes == [(window, index, place) for window in range(2) for index in range(3) for place in range(2)]
    assert_identical(seen, [torch.ones(6)] * 2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_sam_in_half_precision(setup, precision, accumulate):
    if precision == "fp16" and not CAN_COMPILE:
        pytest.skip("torch 2.0 has no fp16 on the CPU")
    model = mlp()
    reference = copy.deepcopy(model)
    optimizer = sgd(reference)
    step = setup.train_step(model, sgd(model), accumulate, grad_rule=sam(0.5), precision=precision, clip_norm=0.5)
    for _ in range(5):
        data = batches(accumulate)
        assert not [step(*args) for args in data][-1].skipped
        sam_by_hand(reference, optimizer, data, rho=0.5, clip_norm=0.5)
    assert_close(state_of(model), state_of(reference), 5e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("bad_pass", [0, 1])
def test_overflow_in_any_pass_is_one_skip_even_if_the_rule_hides_it(setup, precision, bad_pass):
    if precision == "fp16" and not CAN_COMPILE:
        pytest.skip("torch 2.0 has no fp16 on the CPU")
    factor = torch.ones((), device=setup.backend)

    def rule(params, grads, grad_at):
        second = grad_at({name: param * factor + grads[name] * 0 for name, param in params.items()})
        return {name: grad.nan_to_num(0, 0, 0) for name, grad in second.items()}

    model = with_batch_norm()
    optimizer = sgd(model)
    step = setup.train_step(model, optimizer, grad_rule=rule, precision=precision)
    assert not any(step(*args).skipped for args in batches(4))
    before = state_of(model, optimizer)
    factor.fill_(torch.inf if bad_pass else 1)
    assert step(*(batch() if bad_pass else poisoned())).skipped
    assert_identical(state_of(model, optimizer), before)
    if precision == "fp16":
        assert step._health.scale.value == 2**15
    factor.fill_(1)
    assert not step(*batch()).skipped


def raises(params, grads, grad_at):
    grad_at({name: param + 1 for name, param in params.items()})
    raise KeyError("mine")


BROKEN_RULES = {
    "raises": (raises, KeyError, "mine"),
    "missing": (lambda p, g, at: {k: v for k, v in at(p).items() if k != "3.bias"}, StepError, "lacks.*'3.bias'"),
    "extra": (lambda p, g, at: {**g, "more": g["3.bias"]}, StepError, "unknown key 'more'"),
    "shape": (lambda p, g, at: {**g, "3.bias": g["3.bias"][:1]}, StepError, r"shape \(1,\).*'3.bias'"),
    "none": (lambda p, g, at: None, StepError, "NoneType"),
    "bad weights": (lambda p, g, at: at({**p, "0.weight": p["3.bias"]}), StepError, "grad_at.*'0.weight'"),
}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", BROKEN_RULES)
def test_a_broken_rule_changes_nothing(setup, kind, accumulate):
    broken, error, message = BROKEN_RULES[kind]
    rules, model = [again], with_batch_norm()
    optimizer = sgd(model)
    step = setup.train_step(model, optimizer, accumulate, grad_rule=lambda *args: rules[0](*args))
    for args in batches(5):
        step(*args)
    before = state_of(model, optimizer)
    rules[0] = broken
    with pytest.raises(error, match=message):
        step(*batch())
    assert_identical(state_of(model, optimizer), before)
    rules[0] = again
    assert step(*batch()).closed_window


def test_a_rule_can_be_tested_without_a_model():
    params, grads = {"w": torch.tensor([1.0, 2.0])}, {"w": torch.tensor([3.0, 4.0])}
    assert_close(sam(0.5)(params, grads, lambda other: other), {"w": torch.tensor([1.3, 2.4])})
    assert global_norm([grads, {"more": torch.tensor(12.0, dtype=torch.float16)}]) == 13


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: sam(-1), "rho"),
        (lambda: sam(adaptive="yes"), "adaptive"),
        (lambda: sam, "grad_rule"),
        (str, "grad_rule"),
    ],
)
def test_bad_rule_arguments(build, name):
    model = mlp()
    with pytest.raises(StepError, match=f"^{name}="):
        stepfn.make_train_step(model, sgd(model), grad_rule=build())


def clears_its_gradients(params, grads, grad_at):
    grads.clear()
    return grad_at(params)


@pytest.mark.parametrize("rule", [sam(), clears_its_gradients])
def test_a_rule_can_let_go_of_the_first_gradient_before_its_second_pass(rule):
    model, first, alive = mlp(), [], []

    def watch(event):
        if event.pass_index == 0:
            first[:] = [weakref.ref(param.grad) for param in model.parameters()]
        else:
            alive.extend(grad() is not None for grad in first)

    hooks = Hooks(on_after_backward=watch)
    stepfn.make_train_step(model, sgd(model), loss_fn=cross_entropy, grad_rule=rule, hooks=hooks)(*batch())
    assert alive == [False] * 4


@pytest.mark.parametrize("passes", [0, 1])
def test_a_rule_that_edits_the_weights_is_refused(any_setup, passes):
    def rule(params, grads, grad_at):
        params["0.bias"].add_(1)
        return grad_at(params) if passes else grads

    model = mlp()
    with pytest.raises(StepError, match=r"edited params\['0.bias'\] in place"):
        any_setup.train_step(model, sgd(model), grad_rule=rule)(*batch())
