"""A loss that cannot be one graph runs as Python, around compiled modules."""

import copy
import inspect
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn

from ..harness import (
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
    masked,
    mlp,
    state_of,
    with_dropout,
)
from .test_capture import branching
from .test_check import found, off
from .test_plan import plan

SHARES_CODE = torch.__version__ >= "2.13"  # torch 2.9 ties a graph to one module


def compiled_modules(step):
    return [line.split()[3] for line in compiles(step) if line.startswith("Compiled the module")]


def train_in_modules(setup, model, loss_fn, data, expected, **options):
    twins = Twins(setup, model, loss_fn=loss_fn, steps_down=True, **options)
    twins.train(data)
    compiled = compiled_modules(twins.step)
    assert compiled == expected if SHARES_CODE else set(compiled) >= set(expected)
    assert "check found" not in twins.step.explain()
    assert "loss=modules" in plan(twins.step)
    assert not any("forward" in vars(module) for module in twins.model.modules())
    return twins


def printing(model, x, y):
    loss = cross_entropy(model, x, y)
    print(f"{loss.item():.2f}")
    return loss


def mixing(model, x, y):
    share = np.random.default_rng(int(y.sum())).beta(0.4, 0.4)
    return cross_entropy(model, share * x + (1 - share) * x.flip(0), y)


def with_a_generator(model, x, y):
    return cross_entropy(model, x + torch.randn(x.shape, generator=torch.Generator().manual_seed(int(y[0]))), y)


def connectionist(model, x, y):
    scores = model(x).view(4, 2, 3).log_softmax(2)
    return F.ctc_loss(scores, y[:2, None] % 2 + 1, torch.tensor([4, 4]), (y[:2] >= 0).long())


def editing_the_output(model, x, y):
    return branching(lambda x: model(x).relu_().mul(2), x, y)


def calling_twice(model, x, y):
    return branching(model, x, y) + branching(model, x * 2, y)


def hooking_a_tensor(model, x, y):
    logits = model(x)
    logits.register_hook(lambda grad: grad * float(grad.abs().max() > 0))
    return F.cross_entropy(logits, y)


BREAKS = [branching, printing, mixing, with_a_generator, editing_the_output, calling_twice, hooking_a_tensor]


@pytest.mark.parametrize("loss_fn", [*BREAKS[1:], pytest.param(branching, marks=pytest.mark.kernels)])
def test_a_graph_break_leaves_the_model_compiled(cpu, loss_fn):
    train_in_modules(cpu, with_dropout, loss_fn, batches(6), ["Sequential"])


def test_ctc(cpu):
    train_in_modules(cpu, mlp, connectionist, batches(5), ["Sequential"])


def test_side_effects_happen_once(cpu, capsys):
    model, log = mlp(), []

    def loss_fn(model, x, y):
        log.append(printing(model, x, y))
        return log[-1]

    step = cpu.train_step(model, adamw(model), loss_fn=loss_fn)
    losses = [step(*args).loss for args in batches(6)]
    assert_identical(log, losses)
    assert len(capsys.readouterr().out.splitlines()) == 6


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 2}, {"precision": "bf16", "tolerance": 2e-3}, {"precision": "fp16", "tolerance": 2e-3}],
    ids=str,
)
def test_counts_and_autocast(cpu, options):
    data = [masked(valid) for valid in (8, 3, 5, 2, 7, 1, 8, 4)]
    twins = train_in_modules(cpu, mlp, branching, data, ["Sequential"], **options, count_fn=count_labels)
    if "accumulate" in options:
        model = copy.deepcopy(twins.model)
        step = cpu.train_step(model, torch.optim.SGD(model.parameters(), 0.0), 2, loss_fn=branching)
        joined = sum(branching(model, *args) * count_labels(*args) for args in data[-2:]) / 12
        assert_close([step(*args) for args in data][-1].window_loss, joined)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 32))

    def forward(self, x):
        return x + self.body(x)


def repeated(block, x):
    return block(block(block(x)))


class Checkpointing(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.blocks, self.head = reentrant, nn.ModuleList(Block() for _ in range(8)), nn.Linear(32, 3)

    def forward(self, x):
        x = F.pad(x, (0, 27)).requires_grad_() / 4
        for block in self.blocks:
            thrice = partial(repeated, block)
            x = thrice(x) if self.reentrant is None else checkpoint(thrice, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.kernels
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_share_their_code_and_still_drop_their_activations(cpu, reentrant):
    def peak_of(step):
        args = batch(2048)
        step(*args)
        with torch.profiler.profile(profile_memory=True) as profiler:
            step(*args)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()

    expected = ["Block"] * (1 + 2 * reentrant)  # its first pass takes no gradient
    twins = train_in_modules(
        cpu, lambda: Checkpointing(reentrant), cross_entropy, batches(4, 2048), expected, tolerance=1e-4
    )
    eager = cpu._replace(compile=False).train_step(twins.hand.model, twins.hand.optimizer)
    ours, checkpointed, twins.hand.model.reentrant = peak_of(twins.step), peak_of(eager), None
    assert ours <= 1.1 * checkpointed < 0.6 * peak_of(eager)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.other = with_dropout(), nn.Linear(3, 3)

    def forward(self, x):
        logits = self.body(x)
        return {"logits": logits, "again": logits, "given": x, "unused": self.other(x[:, :3]).relu().sqrt()}


def test_a_weight_that_feeds_only_an_unused_output_gets_no_gradient(cpu):
    def loss_fn(model, x, y):
        return branching(lambda x: model(x)["again"], x, y)

    twins = train_in_modules(cpu, TwoHeads, loss_fn, batches(6), ["TwoHeads"] * 2, optimizer=adamw)
    assert twins.model.other.weight not in twins.optimizer.state


def penalised(model, x, y):
    x = x.clone().requires_grad_()
    logits = model(x)
    (slope,) = torch.autograd.grad(logits.square().sum(), x, create_graph=True)
    return F.cross_entropy(logits, y) + (slope.norm(dim=1) - 1).square().mean() / 10


def test_a_compiled_module_can_be_differentiated_twice(cpu):
    def loss_fn(model, x, y):
        return penalised(model, x, y) if y.sum() % 2 else cross_entropy(model, x, y)

    train_in_modules(cpu, with_dropout, loss_fn, batches(9), ["Sequential"] * 2, tolerance=1e-4)


def physics(model, x, y):
    x.requires_grad_(True)
    height = model(x)[:, 0]
    slope = torch.autograd.grad(height, x, torch.ones_like(height), create_graph=True)[0]
    curvature = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0][:, 0]
    return (slope[:, 1] + height * slope[:, 0] - 0.1 * curvature).square().mean()


def meta_learning(model, x, y):
    params = dict(model.named_parameters())
    grads = torch.autograd.grad(cross_entropy(model, x[:4], y[:4]), list(params.values()), create_graph=True)
    adapted = {name: param - 0.1 * grad for (name, param), grad in zip(params.items(), grads)}
    return F.cross_entropy(torch.func.functional_call(model, adapted, x[4:]), y[4:])


@pytest.mark.skipif(torch.__version__ < "2.11", reason="Dynamo does not enter torch.autograd.grad before torch 2.11")
@pytest.mark.parametrize("loss_fn", [penalised, pytest.param(physics, marks=pytest.mark.kernels), meta_learning])
def test_gradients_inside_a_loss_are_one_graph(cpu, loss_fn):
    twins = Twins(cpu, with_dropout if loss_fn is penalised else mlp, loss_fn=loss_fn, tolerance=1e-4)
    for x, y in batches(6):
        with torch.random.fork_rng():
            expected = twins.hand(x.clone(), y)
        assert_close(twins.step(x, y).loss, expected, 1e-4)
    twins.check()
    assert_wholly_compiled(twins.step)


@pytest.mark.parametrize("how", ["model", "in place", "loss"])
def test_what_the_user_has_compiled_is_compiled_once_and_draws_as_the_plain_loop(cpu, how):
    graphs, twins = [], Twins(cpu, with_dropout)
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    model = torch.compile(twins.model, **options) if how == "model" else twins.model
    if how == "in place":
        model.compile(**options)
    twins.step = cpu.train_step(
        model, twins.optimizer, loss_fn=torch.compile(cross_entropy, **options) if how == "loss" else cross_entropy
    )
    twins.train([*batches(4), batch(3)])
    assert_wholly_compiled(twins.step)
    assert graphs == []


class Wrong(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * off()


def test_a_module_that_differs_when_compiled_is_left_to_its_python(cpu, caplog):
    twins = Twins(cpu, lambda: Wrong(mlp()), loss_fn=branching, steps_down=True)
    twins.train(batches(6))
    (warning,) = found(caplog)
    assert "output 0 differs from the eager one by 2%, in Wrong" in warning


def test_sizes_sam_evaluation_and_resuming(cpu):
    def make():
        model = with_dropout()
        return model, cpu.train_step(model, adamw(model), loss_fn=branching, grad_rule=stepfn.sam())

    (model, step), (other, resumed), data = make(), make(), batches(3)
    [step(*args) for args in batches(4)]
    state = step.state_dict()
    [step(*args) for args in data]
    resumed.load_state_dict(state)
    [resumed(*args) for args in data]
    assert_identical(state_of(other), state_of(model))
    evaluate, reference = cpu.eval_step(model, loss_fn=branching), copy.deepcopy(model).eval()
    for args in (batch(size) for size in (8, 8, 8, 4, 5, 6, 7, 9)):
        assert_close(evaluate(*args).loss, branching(reference, *args))
    assert compiled_modules(evaluate) == ["Sequential"] * 2


def test_a_copy_made_inside_the_loss_is_a_model_of_its_own(cpu):
    copies = []

    def loss_fn(model, x, y):
        copies.append(pickle.loads(pickle.dumps(copy.deepcopy(model))))
        return branching(model, x, y)

    model, x = mlp(), batch()[0]
    step = cpu.train_step(model, adamw(model), loss_fn=loss_fn)
    [step(*args) for args in batches(3)]
    expected = model(x)
    step(*batch())
    assert_identical(copies[-1](x), expected)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, grad):
        return 3 * context.saved_tensors[0] ** 2 * grad


class Giving(nn.Module):
    def __init__(self, give):
        super().__init__()
        self.give, self.body, self.head = give, nn.Sequential(nn.Linear(5, 6), nn.Tanh()), nn.Linear(6, 3)
        self.register_buffer("memory", torch.ones(2, 3))

    def forward(self, x, scale=1.0):
        features = self.body(x * scale)
        return self.give(self, self.head(features), features)


def reversing_the_features_gradient(model, x):
    logits, features = model(x)
    features.register_hook(torch.neg)
    return logits


def editing_one_of_two_views(model, x):
    logits, column = model(x)
    return logits.mul_(2) + column


def editing_a_buffers_view(model, x):
    logits, row = model(x)
    return logits * row.mul_(0.9).clone()


def editing_a_buffer(model, x):
    logits = model(x)[0]
    model.memory.mul_(0.9)
    return logits


def editing_the_argument(model, x):
    given = x * model.head.weight.sum()
    logits = model(given)
    given += 1
    return logits + given[:, :3]


def with_a_penalty(model, x):
    x = x.clone().requires_grad_()
    logits = model(x)
    return logits + torch.autograd.grad(logits.sum(), x, create_graph=True)[0][:, :3]


def with_a_jacobian(model, x):
    return model(x) * torch.autograd.functional.jacobian(model, x, vectorize=True).norm()


def by_signature(model, x):
    return model(x, **{name: 0.5 for name in inspect.signature(model.forward).parameters if name == "scale"})


def selectively_checkpointed(model, x):
    contexts = partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(model, x, use_reentrant=False, context_fn=contexts)


USES = {
    reversing_the_features_gradient: lambda model, logits, features: (logits, features),
    editing_one_of_two_views: lambda model, logits, features: (logits, logits[:, :1]),
    editing_a_buffers_view: lambda model, logits, features: (logits, model.memory[0]),
    editing_a_buffer: lambda model, logits, features: (logits * (model.memory[0] + 1), features * 2),
    editing_the_argument: lambda model, logits, features: logits,
    with_a_penalty: lambda model, logits, features: Cubed.apply(logits),
    with_a_jacobian: lambda model, logits, features: logits,
    by_signature: lambda model, logits, features: logits,
    selectively_checkpointed: lambda model, logits, features: logits,
}


@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
def test_python_cannot_tell_a_compiled_module_from_its_own(cpu, use):
    def loss_fn(model, x, y):
        return branching(lambda x: use(model, x), x, y)

    Twins(cpu, lambda: Giving(USES[use]), loss_fn=loss_fn, steps_down=True, tolerance=1e-4).train(batches(6))


@pytest.mark.kernels
def test_varying_sizes_and_a_convolution(cpu):
    def model():
        images = nn.Unflatten(1, (1, 5, 1)), nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
        return nn.Sequential(*images, nn.Conv2d(4, 3, (5, 1)), nn.Flatten())

    def loss_fn(model, x, y):
        return branching(model, x * model[1].bias.sum().cos(), y)

    train_in_modules(
        cpu, model, loss_fn, [batch(size) for size in (8, 8, 8, 4, 5, 6, 7, 9)], ["Sequential"] * 2, tolerance=1e-4
    )
