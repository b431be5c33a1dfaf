"""Chained and stateful rules, the average, a window's length, prediction and lean states, against hand loops."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn
from stepfn import StepError, chain, clip_adaptively, clip_by_norm, clip_by_value, ema, only, sam, stateful

from ..harness import (
    CAN_COMPILE,
    CAPTURES_GRADIENTS,
    CAPTURES_OPTREE,
    HandLoop,
    Setup,
    Twins,
    adamw,
    assert_close,
    assert_identical,
    assert_wholly_compiled,
    batch,
    batches,
    compiles,
    count_labels,
    cross_entropy,
    deep_mlp,
    masked,
    mlp,
    on_host,
    poisoned,
    sgd,
    state_of,
    with_batch_norm,
)
from .test_capture import branching

pytestmark = pytest.mark.filterwarnings("ignore:stepfn skipped")
HALF = "fp16" if CAN_COMPILE else "bf16"  # older versions of torch have no fp16 on the CPU


def no_memory(params):
    return {"calls": 0, "slow": {name: torch.zeros_like(param) for name, param in params.items()}}


def amplify_slow(params, grads, grad_at, state):
    """It edits one part of its state in place."""
    slow = {name: 0.9 * state["slow"][name] + 0.1 * grad for name, grad in grads.items()}
    calls = state["calls"].add_(1)
    return {name: grad + slow[name] / calls for name, grad in grads.items()}, {"calls": calls, "slow": slow}


def is_a_weight(name):
    return name.endswith("weight")


def composed():
    return chain(clip_by_value(0.1), chain(stateful(no_memory, amplify_slow), only(is_a_weight, clip_by_norm(0.2))))


class ByHand:
    """`composed`, and an average whose decay is n / (n + 2), around a plain optimizer."""

    def __init__(self, model, accumulate=1):
        self.model, self.target = copy.deepcopy(model), copy.deepcopy(model)
        self.loop = HandLoop(self.model, sgd(self.model), cross_entropy, accumulate=accumulate)
        self.loop.optimizer.register_step_pre_hook(self.before)
        self.loop.optimizer.register_step_post_hook(self.after)
        self.updates, self.slow = 0, [torch.zeros_like(param) for param in model.parameters()]

    def before(self, *_):
        nn.utils.clip_grad_value_(self.model.parameters(), 0.1)
        for param, slow in zip(self.model.parameters(), self.slow):
            param.grad += slow.mul_(0.9).add_(param.grad, alpha=0.1) / (self.updates + 1)
        nn.utils.clip_grad_norm_([param for name, param in self.model.named_parameters() if is_a_weight(name)], 0.2)

    def after(self, *_):
        decay, self.updates = self.updates / (self.updates + 2), self.updates + 1
        for own, new in zip(self.target.parameters(), self.model.parameters()):
            own.data = decay * own.data + (1 - decay) * new.data
        for own, new in zip(self.target.buffers(), self.model.buffers()):
            own.copy_(new)


def growing(updates):
    return updates / (updates + 2)


def build(setup, model, **options):
    target = copy.deepcopy(model)
    return setup.train_step(model, sgd(model), grad_rule=composed(), average=ema(target, growing), **options), target


@pytest.mark.parametrize(
    ("make", "accumulate", "precision"),
    [(with_batch_norm, 1, "fp32"), (deep_mlp, 2, "fp32"), (mlp, 1, HALF)],
    ids=["joined", "accumulating", "fp16"],
)
def test_a_chain_with_memory_and_an_average_through_a_skipped_window(setup, make, accumulate, precision):
    model = make()
    hand = ByHand(model, accumulate)
    step, target = build(setup, model, accumulate=accumulate, precision=precision)
    for window in range(7):
        for _ in range(accumulate):
            args = poisoned() if window == 4 else batch()
            step(*args)
            window == 4 or hand.loop(*args)
    tolerance = 1e-5 if precision == "fp32" else {"fp16": 1e-3, "bf16": 1e-2}[precision]
    assert_close([state_of(model), state_of(target)], [state_of(hand.model), state_of(hand.target)], tolerance)
    assert_close(step.state_dict()["rule"]["(1, 0, 'calls')"], torch.tensor(6))
    if setup.compile and accumulate == 1 and CAPTURES_OPTREE:
        assert_wholly_compiled(step)


def all_but_the_last(model, x, y, uses_all):
    return F.cross_entropy((model if uses_all else model[:-1])(x), y)


def taught(target, model, x, y, uses_all):
    return cross_entropy(model, x, y) + F.mse_loss(model(x), target(x).detach())


def anchored(weight, model, x, y, uses_all):
    return cross_entropy(model, x, y) + F.mse_loss(model[0].weight, weight)


def flattened(target):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(target.parameters()), target.parameters())
    return all_but_the_last


@pytest.mark.parametrize(
    ("make", "loss_of", "decay"),
    [
        pytest.param(deep_mlp, None, 0.9999, marks=pytest.mark.kernels, id="tensorwise"),
        pytest.param(mlp, None, 0.9, marks=pytest.mark.kernels, id="joined"),
        pytest.param(mlp, lambda target: partial(taught, target), 0.0, id="teacher"),
        pytest.param(mlp, lambda target: partial(anchored, target[0].weight.detach()), 0.9, id="alias"),
        pytest.param(mlp, flattened, 0.9, id="flat"),
    ],
)
def test_the_compiled_update_moves_the_average_once(compiled, monkeypatch, make, loss_of, decay):
    if loss_of and decay and not compiled.on_cpu:
        pytest.skip("moving the target to another device ends the sharing")
    model = make()
    model[0].bias.requires_grad_(False)
    target, expected = copy.deepcopy(model), copy.deepcopy(model)
    for param in (*target.parameters(), *expected.parameters()):
        param.data += 1
    loss_fn = loss_of(target) if loss_of else all_but_the_last
    step = compiled.train_step(model, adamw(model), loss_fn=loss_fn, average=ema(target, decay))
    afterwards, lerp = [], torch._foreach_lerp_
    monkeypatch.setattr(torch, "_foreach_lerp_", lambda *args: (afterwards.append(len(args[0])), lerp(*args)))
    for window in range(8):
        step(*(poisoned() if window == 4 else batch()), window not in (5, 6))
        for own, new in zip(expected.parameters(), on_host(list(model.parameters()))) if window != 4 else ():
            own.data = decay * own.data + (1 - decay) * new
    assert_close(state_of(target), state_of(expected), 1e-6)
    assert "Not compiled" not in step.explain()
    if compiled.on_cpu and not loss_of:
        assert afterwards[-1] == 1  # only the frozen one


@pytest.mark.parametrize("rule", [clip_by_value(0.1), chain(clip_by_value(0.1), clip_adaptively(0.1))])
def test_a_hook_after_clipping_hides_no_overflow(setup, rule):
    def mend(event):
        for param in event.model.parameters():
            param.grad.nan_to_num_()

    model = mlp()
    step = setup.train_step(model, sgd(model), grad_rule=rule, hooks=stepfn.Hooks(on_before_optimizer_step=mend))
    skips = [step(*(poisoned() if bad else batch())).skipped for bad in (False, True, False) * 2]
    assert_identical(skips, [torch.tensor(skipped) for skipped in (False, True, False) * 2])


def test_a_hook_after_a_limit_that_never_binds_hides_no_overflow_of_the_norm():
    model = mlp()
    hooks = stepfn.Hooks(on_before_optimizer_step=lambda _: nn.utils.clip_grad_value_(model.parameters(), 0.1))
    options = {"loss_fn": lambda model, x, y: model(x).sum() * 1e25, "grad_rule": clip_by_value(1e30), "hooks": hooks}
    output = Setup("cpu", False).train_step(model, sgd(model), **options)(*batch())
    assert output.skipped
    assert output.grad_norm.isnan()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), len(file.getvalue())


def test_the_memory_the_average_and_a_changed_length_resume(setup):
    models, data = [with_batch_norm(), with_batch_norm()], batches(14)
    (step, target), (resumed, its_target) = (build(setup, model, accumulate=2, precision=HALF) for model in models)
    for index, args in enumerate(data[:8]):
        step(*args)
        step.accumulate = 3 if index >= 3 else 2
    resumed.load_state_dict(through_a_file(step.state_dict())[0])
    assert (resumed.accumulate, resumed.pending) == (3, 1)
    for args in data[8:]:
        step(*args), resumed(*args)
    assert_close([state_of(models[1]), state_of(its_target)], [state_of(models[0]), state_of(target)], 1e-6)


def test_a_step_can_gain_a_rule_and_an_average_but_not_drop_them():
    setup, trained, model = Setup("cpu", False), Twins(Setup("cpu", False)), mlp()
    trained.train(batches(2))
    step, target = build(setup, model)
    step.load_state_dict({**trained.step.state_dict(), "format": 1})
    assert_identical(state_of(target), state_of(trained.model))
    assert step.state_dict()["average"]["updates"] == 0
    with pytest.raises(StepError, match="and this step has none"):
        trained.step.load_state_dict(step.state_dict())


def test_rules_work_without_a_model():
    params = {"a.weight": torch.tensor([[3.0, 4.0], [0.0, 0.0]]), "a.bias": torch.tensor([1.0])}
    grads = {"a.weight": torch.tensor([[6.0, 8.0], [0.0, 2.0]]), "a.bias": torch.tensor([-0.05])}
    before = copy.deepcopy(grads)
    clipped = clip_adaptively(0.1)(params, grads, None)
    assert_close(clipped, {"a.weight": torch.tensor([[0.3, 0.4], [0.0, 1e-4]]), "a.bias": grads["a.bias"]}, 1e-7)
    # On the loss w²/2 the gradient is the weight. SAM's direction is the clipped one, and the bias stays where it is.
    looked = chain(clip_by_value(1.0), only(is_a_weight, sam(3**0.5)))(params, grads, lambda other: other)
    assert_close(looked, {"a.weight": torch.tensor([[4.0, 5.0], [0.0, 1.0]]), "a.bias": grads["a.bias"]})
    rule = stateful(lambda params: torch.zeros(()), lambda params, grads, _, count: (grads, count + 1))
    assert rule.update(params, grads, None, rule.init(params))[1] == 1
    with pytest.raises(StepError, match="has a state"):
        chain(rule)(params, grads, None)
    assert_identical(grads, before)


@pytest.mark.parametrize(
    "clip", [pytest.param(clip_by_value, marks=pytest.mark.kernels), clip_by_norm, clip_adaptively]
)
def test_clipping_hides_no_overflow(setup, clip):
    def loss_fn(model, x, y, factor):
        return cross_entropy(model, x, y) + (model[0].bias[0] * factor).nan_to_num() * 1e30

    model = mlp()
    step = setup.train_step(model, sgd(model), loss_fn=loss_fn, grad_rule=clip(0.1))
    skips = [step(*batch(), torch.tensor(factor)).skipped for factor in (0.0, 1e30, 0.0, 0.0, 1e30, 0.0)]
    assert_identical(skips, [torch.tensor(skipped) for skipped in (False, True, False) * 2])
    weights = {"w": torch.ones(2)}
    assert not clip(0.1)(weights, {"w": torch.tensor([1.0, torch.inf])}, None)["w"].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("values", [[], [0.05, -0.1], [0.05, -0.3], [0.3, 0.0], [0.05, torch.nan], [-torch.inf, 0.3]])
def test_clipping_by_value_is_a_clamp_that_leaves_its_argument_alone(dtype, values):
    grad, before = (torch.tensor(values, dtype=dtype) for _ in range(2))
    clipped = clip_by_value(0.1)({"w": torch.zeros_like(grad)}, {"w": grad}, None)["w"]
    finite = before.isfinite()
    assert clipped[finite].tolist() == before.float().clamp(-0.1, 0.1).to(dtype)[finite].tolist()
    assert clipped[~finite].isnan().all()
    assert grad.float().nan_to_num().equal(before.float().nan_to_num())


def test_a_limit_beyond_the_dtypes_range_hides_no_overflow():
    grads = {"w": torch.tensor([1.0, torch.inf])}
    assert clip_by_value(1e39)(grads, grads, None)["w"].isnan().tolist() == [False, True]


def test_the_norm_of_a_long_gradient_keeps_its_digits():
    matrix = torch.randn(2**12, 2**12 + 1)
    assert stepfn.global_norm([matrix]).item() == pytest.approx(matrix.double().norm().item(), rel=1e-4)


def test_clipping_a_sparse_gradient_by_value():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    options = {"loss_fn": lambda model, rows: model(rows).sum(), "grad_rule": clip_by_value(1.5)}
    stepfn.make_train_step(model, torch.optim.SGD(model.parameters(), 1.0), **options)(torch.tensor([0, 0, 2]))
    assert model.weight.flatten().tolist() == [-1.5, 0, -1]


def test_a_rule_with_memory_meets_unused_and_unfrozen_parameters(setup):
    def loss_fn(model, x, y):
        return cross_entropy(model[0], x, y)

    model = nn.ModuleList([mlp(), nn.Linear(1, 1)])
    model[0][0].requires_grad_(False)
    unused = on_host(model[1].weight)
    step = setup.train_step(model, adamw(model), loss_fn=loss_fn, grad_rule=stateful(no_memory, amplify_slow))
    for index, args in enumerate(batches(5)):
        model[0][0].requires_grad_(index > 2)
        step(*args)
    state = step.state_dict()["rule"]
    assert_identical([model[1].weight, state["('calls',)"]], [unused, torch.tensor(5)])
    assert "('slow', '0.0.weight')" in state


class Halving:
    def __call__(self, params, grads, grad_at):
        del grad_at
        return {name: grad / 2 for name, grad in grads.items()}


@pytest.mark.parametrize(
    ("rule", "keeps_batches"),
    [
        (composed(), False),
        (Halving(), False),
        (torch.no_grad()(lambda params, grads, grad_at: grads), False),
        (lambda params, grads, *_: grads, False),
        (partial(lambda unused, params, grads, grad_at: grads, 1), False),
        (lambda *arguments: arguments[2](arguments[0]), True),
        (lambda params, grads, grad_at: next(grad_at(params) for _ in "a"), True),
        (chain(clip_by_value(1.0), only(is_a_weight, sam())), True),
    ],
)
def test_only_a_rule_that_can_call_grad_at_keeps_batches(rule, keeps_batches):
    model = mlp()
    step = stepfn.make_train_step(model, sgd(model), accumulate=2, loss_fn=cross_entropy, grad_rule=rule, compile=False)
    step(*batch())
    assert bool(step.state_dict()["window"]["recorded"]) == keeps_batches
    assert not step(*batch()).skipped


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: {"grad_rule": clip_by_value}, r"call it, as in `grad_rule=clip_by_value\("),
        (lambda model: {"grad_rule": [sam()]}, "stepfn.chain"),
        (lambda model: {"grad_rule": chain(lambda grads: grads)}, r"a function of `\(params, grads, grad_at\)`"),
        (lambda model: {"grad_rule": only("head", sam())}, "a function of a name"),
        (lambda model: {"grad_rule": chain(lambda *_: {}, sam())}, "in a chain returned lacks the key"),
        (lambda model: {"grad_rule": stateful(no_memory, lambda p, g, a, s: g)}, r"Return the pair"),
        (lambda model: {"grad_rule": stateful(no_memory, lambda p, g, a, s: (g, s["slow"]))}, "next state is a"),
        (
            lambda model: {"grad_rule": stateful(len, lambda p, g, a, s: (g, s / 2))},
            "float32 .* in place of torch.int64",
        ),
        (lambda model: {"grad_rule": only(str.isupper, sam())}, "accepts no parameter"),
        (lambda model: {"average": ema(mlp().bfloat16(), 0.999)}, "rounded away"),
        (lambda model: {"average": ema(model, 0.9)}, "shares the trained parameter"),
        (lambda model: {"average": ema(with_batch_norm(), 0.9)}, "Only one of the model and"),
        (lambda model: {"average": ema(mlp(), 1.5)}, "from 0 to 1"),
        (lambda model: {"average": mlp()}, "stepfn.ema"),
    ],
)
def test_bad_parts_are_named_and_change_nothing(make, message):
    model = mlp()
    before = state_of(model)
    with pytest.raises(StepError, match=message):
        stepfn.make_train_step(model, sgd(model), loss_fn=cross_entropy, **make(model))(*batch())
    assert_identical(state_of(model), before)


@pytest.mark.parametrize(
    ("lengths", "model", "loss_fn"),
    [((2, 2, 2, 3, 5, 2), mlp, cross_entropy), ((1, 1, 1, 1, 3, 1), deep_mlp, cross_entropy)],
    ids=["ramp", "from one"],
)
def test_the_windows_length_changes_between_windows(setup, lengths, model, loss_fn):
    twins = Twins(setup, model, loss_fn=loss_fn, accumulate=lengths[0])
    twins.hand.count_fn = count_labels
    for index, length in enumerate(lengths):
        if index == 3:
            compiled_before = compiles(twins.step)
        twins.step.accumulate = twins.hand.accumulate = length
        assert twins.train([masked(2 + place) for place in range(length)])[-1].closed_window
    assert lengths[0] == 1 or compiles(twins.step) == compiled_before
    assert f"accumulate={lengths[-1]}" in repr(twins.step)


def test_a_module_that_hides_its_count_is_dropped_when_the_window_grows(cpu):
    class WithItsLoss(nn.Sequential):
        def forward(self, x, y):
            return F.cross_entropy(self[2](self[1](self[0](x))), y)

    def loss_fn(model, x, y):
        branching(nn.Identity(), x[:, :3], y.clamp(min=0))
        return model(x, y)

    twins = Twins(cpu, lambda: WithItsLoss(*mlp()), loss_fn=loss_fn, steps_down=True)
    twins.train(batches(4))
    twins.step.accumulate, twins.hand.accumulate, twins.hand.count_fn = 2, 2, count_labels
    twins.train([masked(valid) for valid in (2, 8, 7, 1)])


def test_a_setting_that_cannot_take_effect_raises():
    step = Twins(Setup("cpu", False), accumulate=2).step
    step(*batch())
    with pytest.raises(StepError, match="inside a window"):
        step.accumulate = 3
    with pytest.raises(StepError, match="no setting 'acumulate'"):
        step.acumulate = 3
    with pytest.raises(StepError, match="whole number"):
        step.accumulate = 0
    assert step(*batch()).closed_window


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"count_fn": count_labels}], ids=["divisor", "count_fn"])
def test_the_mean_loss_of_a_train_steps_outputs(setup, options):
    model, data = mlp(), [masked(valid) for valid in (8, 1, 3, 6, 2, 7, 4)]
    expected = cross_entropy(model, *map(torch.cat, zip(*data)))
    step = setup.train_step(model, torch.optim.SGD(model.parameters(), 0.0), **options)
    assert_close(stepfn.mean_loss([*(step(*args) for args in data), step.flush(), step.flush()]), expected)


@pytest.mark.parametrize("over", ["elements", "classes"])
def test_the_mean_loss_across_windows_of_other_lengths_and_sizes(over):
    def loss_fn(model, x, y):
        return model(x).square().mean() if over == "elements" else model(x).mT.cummax(1).values[:, -1].mean()

    model, data = mlp(), [batch(rows) for rows in (4, 4, 8, 8, 2, 16)]
    step = stepfn.make_train_step(model, torch.optim.SGD(model.parameters(), 0.0), loss_fn=loss_fn, compile=False)
    outputs = [step(*args) for args in data[:2]]
    step.accumulate = 2
    outputs += [step(*args) for args in data[2:]]
    assert_close(stepfn.mean_loss(outputs), sum(loss_fn(model, *args) * len(args[0]) for args in data) / 42)


def test_prediction(any_setup):
    model, (x, _) = with_batch_norm(), batch()
    expected = copy.deepcopy(model).eval()(x).detach()
    options = {"backend": any_setup.backend, "compile": any_setup.compile}
    plain = stepfn.make_predict_step(model, **options)
    named = stepfn.make_predict_step(model, fn=lambda model, x, k: {"top": (model(x).topk(k).values, k)}, **options)
    for _ in range(4):
        results = plain(x), named(x, k=2)
        assert_close(results, (expected, {"top": (expected.topk(2).values, 2)}))
    assert model.training
    assert not results[0].requires_grad
    assert repr(plain).startswith("PredictStep(")
    assert not any_setup.compile or repr(named).endswith(": compiled")


def test_an_eval_loss_that_takes_gradients(any_setup):
    if any_setup.compile is True and not CAPTURES_GRADIENTS:
        pytest.skip("torch 2.9 does not capture gradients inside a loss")

    def loss_fn(model, x):
        x = (x + torch.rand(x.shape).to(x.device)).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    model = mlp()
    twin, evaluate = copy.deepcopy(model), any_setup.eval_step(model, loss_fn=loss_fn)
    for x, _ in batches(4):
        with torch.random.fork_rng(devices=[]):
            expected = loss_fn(twin, x)
        with torch.no_grad():
            loss = evaluate(x).loss
        assert_close(loss, expected)
    assert not loss.requires_grad
    assert not (any_setup.compile and any_setup.on_cpu and CAPTURES_GRADIENTS) or repr(evaluate).endswith(": compiled")


def test_an_eval_loss_that_calls_backward_leaves_no_gradients(setup):
    def loss_fn(model, x):
        x = x.clone().requires_grad_()
        model(x).sum().backward()
        return x.grad.square().mean()

    model, (x, _) = mlp(), batch()
    expected, evaluate = loss_fn(copy.deepcopy(model), x), setup.eval_step(model, loss_fn=loss_fn)
    for _ in range(4):
        assert_close(evaluate(x).loss, expected)
        assert all(param.grad is None for param in model.parameters())


def tied_and_frozen():
    model = nn.Sequential(nn.Linear(5, 100), nn.Linear(100, 100), nn.Linear(100, 100), nn.Linear(100, 3))
    model[2].weight = model[1].weight
    model[:3].requires_grad_(False)
    return model


def test_a_lean_state_loads_only_onto_the_same_frozen_weights(backend):
    def step_of(model):
        average = ema(copy.deepcopy(model), 0.5)
        return stepfn.make_train_step(
            model, sgd(model), backend, loss_fn=cross_entropy, average=average
        ), average.target

    model = tied_and_frozen()
    same, other = copy.deepcopy(model), copy.deepcopy(model)
    other[1].weight.data[7, 7] += 1e-6
    step, target = step_of(model)
    step(*batch())
    (lean, lean_bytes), (_, whole_bytes) = (through_a_file(step.state_dict(frozen=frozen)) for frozen in (False, True))
    assert lean_bytes < 40_000 < 2 * 40_000 < whole_bytes < 3 * 40_000  # the tied matrix, once in each model
    resumed, its_target = step_of(same)
    resumed.load_state_dict(lean)
    assert_identical([state_of(same), state_of(its_target)], [state_of(model), state_of(target)])
    before = state_of(other)
    with pytest.raises(StepError, match=r"leaves out the frozen '1\.weight'"):
        step_of(other)[0].load_state_dict(lean)
    assert_identical(state_of(other), before)


def test_a_lean_state_keeps_what_was_trained_before_it_was_frozen():
    twins = Twins(Setup("cpu", False))
    twins.train(batches(1))
    resumed = Twins(Setup("cpu", False))
    for model in (twins.model, resumed.model):
        model[0].requires_grad_(False)
    resumed.step.load_state_dict(twins.step.state_dict())
    assert all("0.weight" in step.state_dict(frozen=False)["model"] for step in (twins.step, resumed.step))


def test_explain_says_what_changed_for_each_recompile(cpu):
    twins = Twins(cpu)
    twins.train(batches(3))
    twins.edit(lambda model, optimizer: optimizer.param_groups[0].update(nesterov=True))
    twins.train(batches(1))
    twins.step.accumulate = twins.hand.accumulate = 2
    twins.train(batches(2))
    assert [line.partition("recompiled because ")[2] for line in compiles(twins.step)] == [
        "",
        "the optimizer's settings or state changed",
        "",
        "the window's earlier micro-batches or their count changed",
    ]


def test_clipping_by_value_applies_a_finite_gradient_whose_norm_would_overflow(setup):
    model = nn.Linear(5, 3)
    expected = model.bias.detach() - 0.1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.025)
    step = setup.train_step(
        model, optimizer, loss_fn=lambda model: 1e20 * model.bias.sin().sum(), grad_rule=stepfn.clip_by_value(1.0)
    )
    assert not any(step().skipped for _ in range(4))
    assert_close(model.bias, expected)


@pytest.mark.parametrize("rule", [None, stepfn.clip_by_value(1.0)], ids=["alone", "after a rule"])
def test_gradients_that_are_views_of_one_are_each_clipped_once(setup, rule):
    def loss_fn(model, x):
        return ((model[0].view(2, 3) + model[1].view(2, 3)) * x).sum()

    model = nn.ParameterList(nn.Parameter(torch.zeros(6)) for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = setup.train_step(model, optimizer, loss_fn=loss_fn, grad_rule=rule, clip_norm=0.1)
    for _ in range(4):
        step(torch.full((2, 3), 2.0))
    assert_close(list(model), [torch.full((6,), -0.4 / 12**0.5)] * 2)
