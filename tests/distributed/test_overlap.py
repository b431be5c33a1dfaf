"""DDP's buckets are sent while backward runs. A tiny `bucket_cap_mb` makes a small model behave as a large one."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn
from stepfn import Hooks, make_train_step

from ..harness import (
    CAN_COMPILE,
    HandLoop,
    adamw,
    assert_close,
    assert_identical,
    batch,
    batches,
    cross_entropy,
    masked,
    sgd,
    state_of,
)
from .ranks import joined, mine, on_both, whole_state, wrap

if not CAN_COMPILE:
    pytest.skip("DDP and FSDP2 need torch 2.9", allow_module_level=True)

events = []


@torch.library.custom_op("overlap_tests::noted", mutates_args=())
def noted(x: torch.Tensor, what: str) -> torch.Tensor:
    """Unlike a hook, it runs inside compiled code too."""
    events.append(what)
    return x.clone()


noted.register_fake(lambda x, what: torch.empty_like(x))
noted.register_autograd(lambda _, grad: (noted(grad, "backward reaches the first layer"), None))


class Chain(nn.Module):
    """Declared out of order. The three smallest matrices share a bucket, and the others have one each."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4, 3)
        self.late = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 6), nn.Linear(6, 4))
        self.first = nn.Sequential(nn.Linear(5, 8), nn.Tanh())

    def forward(self, x):
        return self.last(self.late(noted(self.first(x), "forward")))


def in_buckets(bare):
    return wrap("ddp", bare, bucket_cap_mb=48 * 4 / 2**20 * 1.1)


def with_a_break(model, x, y):
    """The model is compiled as one module, which is not alone in giving the first weight a gradient."""
    logits, weight = model(x), getattr(model, "module", model).first[0].weight
    return F.cross_entropy(logits * 2 if logits.isnan().any() else logits, y) + weight.square().sum() / 10


def buckets_sent_early(step, args):
    def all_reduce(*arguments, **keywords):
        events.append("all-reduce")
        return original(*arguments, **keywords)

    original = dist.all_reduce
    events.clear()
    with mock.patch.object(dist, "all_reduce", all_reduce):
        step(*args)
    return events[: events.index("backward reaches the first layer")].count("all-reduce")


@pytest.mark.parametrize("route", ["eager", "modules", "graph", pytest.param("generated", marks=pytest.mark.kernels)])
def test_buckets_leave_during_backward_and_the_update_is_that_of_one_process(route):
    reference = Chain()
    model, loss_fn = in_buckets(copy.deepcopy(reference)), with_a_break if route == "modules" else cross_entropy
    step = make_train_step(model, sgd(model), accumulate=2, loss_fn=loss_fn, compile=route != "eager" and "auto")
    hand, sent = HandLoop(reference, sgd(reference), loss_fn), []
    for counts in [(3, 8, 0, 5), (7, 1, 2, 2), (8, 4, 0, 3), (5, 2, 6, 0)]:
        parts = list(map(masked, counts))
        step(*mine(parts[:2]))
        sent.append(buckets_sent_early(step, mine(parts[2:])))
        hand(*joined(*parts))
    assert sent[0] == 0 < sent[-1]
    assert f"loss={route.replace('generated', 'graph')}" in step.explain()
    assert_close(whole_state(model), state_of(reference))
    assert_identical(*on_both(whole_state(model)))


def test_ranks_on_different_routes_and_a_rule_equal_one_process():
    reference = Chain()
    model, options = in_buckets(copy.deepcopy(reference)), {"loss_fn": cross_entropy, "grad_rule": stepfn.sam(0.3)}
    step = make_train_step(model, sgd(model), compile=mine((False, "auto")), **options)
    alone = make_train_step(reference, sgd(reference), compile=False, **options)
    for pair in [(batch(2), batch(9)) for _ in range(5)]:
        step(*mine(pair)), alone(*joined(*pair))
    assert_close(whole_state(model), state_of(reference))


def test_a_resumed_step_which_does_not_overlap_yet_gives_the_same_bits():
    def build():
        model = in_buckets(Chain())
        return model, make_train_step(model, sgd(model), accumulate=2, loss_fn=cross_entropy, compile=False)

    (model, step), (other, resumed) = build(), build()
    *before, last = (mine((batch(3), batch(7))) for _ in range(6))
    for args in before:
        step(*args)
    resumed.load_state_dict(step.state_dict())
    step(*last), resumed(*last)
    assert_identical(whole_state(model), whole_state(other))


def edits_its_batch(model, x, y):
    return F.cross_entropy(model(F.dropout(x.mul_(2), 0.3)), y)


@pytest.mark.parametrize("failing", [[1], [0, 1]], ids=["one rank", "both"])
@pytest.mark.parametrize("compile", [False, "auto"])
def test_a_backward_that_raises_after_sending_leaves_no_trace(compile, failing):
    def run(fails):
        bare = copy.deepcopy(start)
        model = in_buckets(bare)
        step = make_train_step(model, sgd(model), accumulate=2, loss_fn=edits_its_batch, compile=compile)
        torch.manual_seed(1)
        for index, (x, y) in enumerate(data):
            if fails and index == 7 and dist.get_rank() in failing:
                hook = bare.first[0].weight.register_hook(lambda _: 1 / 0)
                with hook, torch.random.fork_rng([]), pytest.raises(ZeroDivisionError):
                    step(*batch())
            if index == 7 and len(failing) == 2:
                dist.barrier()  # no collective is left open
            step(x.clone(), y)
        return whole_state(model), torch.get_rng_state()

    start, data = Chain(), [mine((batch(3), batch(7))) for _ in range(10)]
    assert_close(run(fails=True), run(fails=False))


def test_a_program_that_raises_after_sending_gives_way_to_the_eager_pass():
    reference = Chain()
    model = in_buckets(copy.deepcopy(reference))
    step, hand = (
        make_train_step(model, sgd(model), loss_fn=cross_entropy),
        HandLoop(reference, sgd(reference), cross_entropy),
    )
    offer = stepfn.distributed.rounds.OverlappingRound.offer

    def fail_once(round, *arguments):
        offer(round, *arguments)
        if round.sent and not failed:
            failed.append(True)
            raise RuntimeError("a fault in generated code")

    failed = []
    for index, pair in enumerate((batch(2), batch(9)) for _ in range(6)):
        faulty = mock.patch("stepfn.distributed.rounds.OverlappingRound.offer", fail_once)
        with faulty if (index, dist.get_rank()) == (4, 1) else contextlib.nullcontext():
            step(*mine(pair)), hand(*joined(*pair))
    assert on_both(failed) == [[], [True]]
    assert_close(whole_state(model), state_of(reference))


@pytest.mark.parametrize("first", [0, 2], ids=["from the start", "later"])
def test_a_gradient_that_arrives_twice_is_sent_whole(first):
    def loss_fn(model, x, y, twice):
        parts = getattr(model, "module", model)
        hidden = parts.first(x)
        for _ in range(1 + twice):
            hidden = checkpoint(parts.late[:2], hidden, use_reentrant=True)
        return F.cross_entropy(parts.last(parts.late[2:](hidden)), y)

    reference = Chain()
    model = in_buckets(copy.deepcopy(reference))
    step, hand = (
        make_train_step(model, sgd(model), loss_fn=loss_fn, compile=False),
        HandLoop(reference, sgd(reference), loss_fn),
    )
    for index, pair in enumerate(batches(2) for _ in range(4)):
        step(*mine(pair), index >= first), hand(*joined(*pair), index >= first)
    assert_close(whole_state(model), state_of(reference))


class Ignoring(torch.autograd.Function):
    forward = staticmethod(lambda context, x, weight: x.clone())
    backward = staticmethod(lambda context, grad: (grad, None))


def test_a_weight_that_backward_reaches_with_no_gradient_gets_none():
    model = in_buckets(Chain())
    parts, before = model.module, model.module.first[0].weight.clone()

    def loss_fn(model, x, y):
        return F.cross_entropy(parts.last(parts.late(Ignoring.apply(F.pad(x, (0, 3)), parts.first[0].weight))), y)

    step = make_train_step(model, adamw(model), loss_fn=loss_fn, compile=False)
    for args in batches(3):
        step(*args)
    assert_identical(parts.first[0].weight, before)


@pytest.mark.parametrize("obstacle", ["a hook on one rank", "a collective in backward"])
def test_nothing_leaves_early_if_the_ranks_might_not_agree(obstacle):
    model = in_buckets(Chain())
    hooks = Hooks(on_after_backward=lambda _: None) if (obstacle, dist.get_rank()) == ("a hook on one rank", 0) else ()
    if obstacle == "a collective in backward":
        model.module.first[0].weight.register_hook(lambda _: dist.barrier())
    step = make_train_step(model, sgd(model), loss_fn=cross_entropy, hooks=hooks, compile=False)
    assert [buckets_sent_early(step, batch()) for _ in range(3)] == [0, 0, 0]


@pytest.mark.parametrize("compile", [False, "auto"])
def test_reducing_holds_no_further_copy_of_the_gradients(compile):
    model = wrap("ddp", nn.Sequential(nn.Linear(5, 128), *(nn.Linear(128, 128) for _ in range(32))))
    step = make_train_step(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn=cross_entropy, compile=compile)
    for args in batches(4, size=1):
        step(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(*batch(1))
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    assert peak < 1.3 * sum(param.nbytes for param in model.parameters())
