import contextlib
import copy
import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

import stepfn
from stepfn import EarlyStopping, Hooks, StepError, make_eval_step, make_manual_step, make_train_step, mean_loss

from ..harness import (
    HandLoop,
    adamw,
    assert_close,
    assert_identical,
    batch,
    batches,
    count_labels,
    cross_entropy,
    deep_mlp,
    masked,
    mlp,
    poisoned,
    sgd,
    state_of,
    with_batch_norm,
)
from .ranks import both_modes, both_wrappers, joined, mine, on_both, whole, whole_state, wrap


def masked_mean(model, x, y):
    """Unlike cross_entropy's, its gradient is NaN when nothing counts."""
    return (F.cross_entropy(model(x), y.clamp(min=0), reduction="none") * (y >= 0)).sum() / (y >= 0).sum()


def unequal_pairs(count):
    valid = [(3, 8), (0, 5), (7, 1), (2, 0), (8, 4)]
    return [tuple(map(masked, valid[index % 5])) for index in range(count)]


def train_both(model, reference, pairs, accumulate=1, optimizer=adamw, loss_fn=cross_entropy, **options):
    """Train `model` on this rank's batches and `reference` by hand on each window joined, then compare them."""
    ours, theirs = optimizer(model), optimizer(reference)
    step = make_train_step(model, ours, accumulate=accumulate, loss_fn=loss_fn, count_fn=count_labels, **options)
    hand = HandLoop(reference, theirs, cross_entropy, **options)
    for start in range(0, len(pairs), accumulate):
        window = pairs[start : start + accumulate]
        outputs = [step(*mine(pair)) for pair in window]
        output = step.flush() or outputs[-1]
        assert_close(output.window_loss, hand(*joined(*(part for pair in window for part in pair))), 1e-4)
    assert_close(whole_state(model, ours), state_of(reference, theirs), 1e-4)
    assert_identical(*on_both(whole_state(model, ours)))
    return step


@both_wrappers
@pytest.mark.parametrize("compile", [False, pytest.param("auto", marks=pytest.mark.kernels)])
def test_unequal_counts_and_a_flush_equal_one_process(kind, compile):
    reference = mlp()
    model = wrap(kind, copy.deepcopy(reference))
    step = train_both(model, reference, unequal_pairs(14), 4, loss_fn=masked_mean, clip_norm=0.1, compile=compile)
    text = step.explain()
    assert "ranks=2" in text
    assert ("Compiled the update" in text) == bool(compile)
    assert ("Compiled forward and backward" in text) == (bool(compile) and kind == "ddp")


def test_fsdps_blocks_are_compiled():
    from torch.distributed.fsdp import fully_shard

    reference = nn.Sequential(
        nn.Linear(5, 8), *(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in "ab")
    )
    model = copy.deepcopy(reference)
    for block in (*model[1:], model):
        fully_shard(block, mesh=dist.init_device_mesh("cpu", (2,)))
    step = train_both(model, reference, [batches(2) for _ in range(5)], optimizer=sgd)
    assert "Compiled the module" in step.explain(), step.explain()


@both_wrappers
@both_modes
@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_equals_one_process(kind, compile, adaptive):
    from pytorch_optimizer import SAM

    reference = mlp()
    model = wrap(kind, copy.deepcopy(reference))
    theirs = SAM(reference.parameters(), torch.optim.SGD, rho=0.3, adaptive=adaptive, lr=0.1, momentum=0.9)
    rule = stepfn.sam(0.3, adaptive)
    options = {"loss_fn": masked_mean, "count_fn": count_labels, "grad_rule": rule, "compile": compile}
    step = make_train_step(model, sgd(model), accumulate=2, **options)
    pairs = unequal_pairs(10)
    for first, second in zip(pairs[::2], pairs[1::2]):
        step(*mine(first)), step(*mine(second))
        for move in (theirs.first_step, theirs.second_step):
            cross_entropy(reference, *joined(*first, *second)).backward()
            move(zero_grad=True)
    assert_close(whole_state(model), state_of(reference))


class Wide(nn.Module):
    """Matrices of over a million elements. One serves only batches with an even number of rows, and one none."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 1100), nn.Linear(1000, 3)
        self.middle, self.optional, self.unused = (nn.Linear(1100, 1000) for _ in range(3))

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(self.middle(hidden) + (0 if len(x) % 2 else self.optional(hidden)))


def test_large_gradients_that_some_ranks_lack_equal_one_process():
    reference = Wide()
    model = wrap("ddp", copy.deepcopy(reference))
    ours, theirs = (torch.optim.SGD(item.parameters(), 0.1, weight_decay=0.1) for item in (model, reference))
    step = make_train_step(model, ours, accumulate=2, loss_fn=cross_entropy, clip_norm=0.5, compile=False)
    hand = HandLoop(reference, theirs, cross_entropy, accumulate=4, clip_norm=0.5)
    for sizes in [(3, 8), (5, 1), (7, 3), (1, 9), (2, 4)]:
        pair = tuple(map(batch, sizes))
        step(*mine(pair)), hand(*pair[0]), hand(*pair[1])
    step.flush(), hand.flush()
    assert_close(whole_state(model), state_of(reference))
    assert_identical(*on_both(whole_state(model)))


def test_a_mesh_that_replicates_and_shards():
    reference = mlp()
    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    train_both(wrap("fsdp", copy.deepcopy(reference), mesh=mesh), reference, unequal_pairs(6), 2, clip_norm=0.1)


def test_lbfgs_under_ddp():
    reference, pair = mlp(), (batch(3), batch(9))
    model = wrap("ddp", copy.deepcopy(reference))
    ours, theirs = (torch.optim.LBFGS(item.parameters(), max_iter=3) for item in (model, reference))

    def closure():
        theirs.zero_grad()
        loss = cross_entropy(reference, *joined(*pair))
        loss.backward()
        return loss

    make_train_step(model, ours, loss_fn=cross_entropy)(*mine(pair))
    theirs.step(closure)
    assert_close(whole_state(model), state_of(reference), 1e-4)


@both_modes
@pytest.mark.parametrize("passes", [1, 2])
def test_a_comm_hook_sees_one_reduction_for_each_window_and_pass(compile, passes):
    model, reductions, seen = wrap("ddp", mlp()), [], []
    model.register_comm_hook(None, lambda _, bucket: reductions.append(1) or default_hooks.allreduce_hook(None, bucket))
    rule = stepfn.sam() if passes == 2 else None
    step = make_train_step(model, sgd(model), accumulate=3, loss_fn=cross_entropy, grad_rule=rule, compile=compile)
    for args in batches(7):
        step(*args)
        seen.append(len(reductions) / passes)
    step.flush()
    assert [*seen, len(reductions) / passes] == [0, 0, 1, 1, 1, 2, 2, 3]


def test_a_compressing_hook_is_weighted_by_counts_that_would_overflow_it():
    reference = mlp()
    model = wrap("ddp", copy.deepcopy(reference))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    step = make_train_step(model, sgd(model), loss_fn=cross_entropy, count_fn=lambda x, y: len(x) * 10**6)
    pair = batch(2), batch(9)
    step(*mine(pair))
    HandLoop(reference, sgd(reference), cross_entropy)(*joined(*pair))
    assert_close(whole_state(model), state_of(reference), 1e-4)
    assert not torch.equal(model.module[0].weight, reference[0].weight)


def test_a_window_costs_one_collective_and_evaluation_none():
    model = wrap("ddp", mlp())
    step = make_train_step(model, sgd(model), accumulate=2, loss_fn=cross_entropy)
    evaluate = make_eval_step(wrap("ddp", with_batch_norm()), loss_fn=cross_entropy)
    numbers = [dist.group.WORLD._get_sequence_number_for_group()]
    for args in batches(8):
        step(*args), evaluate(*args), step.state_dict()
        numbers.append(dist.group.WORLD._get_sequence_number_for_group())
    # After compiling the update, the ranks tell each other that it has worked, and then that it has passed its check.
    assert torch.tensor(numbers).diff().tolist() == [0, 1, 0, 3, 0, 1, 0, 1]


@pytest.mark.parametrize(("kind", "model"), [("ddp", deep_mlp), ("fsdp", mlp)])
@pytest.mark.parametrize("fault", ["no compiler", "no tuning", "failed build", "late hook", "eager"])
def test_ranks_update_alike_whatever_one_cannot_compile(kind, model, fault):
    faults = {
        "no compiler": "stepfn.backends.native.Native.graph_compiler",
        "no tuning": "stepfn.backends.native.Native.tuned_compiler",
        "failed build": "stepfn.compiler.updates.Updates._compile",
    }
    mesh = {"mesh": dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))}
    model = wrap(kind, model(), **(mesh if kind == "fsdp" else {}))
    optimizer, odd = adamw(model), dist.get_rank() == 1
    step = make_train_step(
        model, optimizer, loss_fn=cross_entropy, compile=False if odd and fault == "eager" else "auto"
    )
    eager_updates = mock.patch("stepfn.steps.train.step_eagerly", wraps=stepfn.steps.train.step_eagerly)
    failing = mock.patch(faults[fault], side_effect=OSError) if odd and fault in faults else contextlib.nullcontext()
    with eager_updates as counted, failing:
        for index, pair in enumerate(batches(2) for _ in range(7)):
            if odd and fault == "late hook" and index == 4:
                optimizer.register_step_post_hook(lambda *_: None)
            step(*mine(pair))
    assert on_both(counted.call_count) == [5 if fault == "late hook" else 7] * 2
    assert_identical(*on_both(whole_state(model, optimizer)))
    assert odd or "the ranks cannot all compile it" in step.explain()


def test_ranks_update_alike_when_one_has_a_much_larger_batch():
    model = wrap("ddp", mlp())
    step = make_train_step(model, adamw(model), loss_fn=cross_entropy)
    for _ in range(4):
        step(*batch(mine((4, 200_000))))
    assert on_both("update=graph" in step.explain() and "Not compiled" not in step.explain()) == [True, True]


def test_a_step_leaves_ddp_itself_and_copies_of_the_wrapper_alone():
    reference, pair, seen = mlp(), batches(2), []
    model, forward = wrap("ddp", copy.deepcopy(reference)), nn.parallel.DistributedDataParallel.forward
    model.module.register_forward_hook(lambda *_: seen.append(nn.parallel.DistributedDataParallel.forward))
    make_eval_step(model, loss_fn=cross_entropy)(*batch())
    assert seen == [forward]
    cross_entropy(reference, *joined(*pair)).backward()
    for wrapper in (copy.deepcopy(model), model):
        cross_entropy(wrapper, *mine(pair)).backward()
        assert_close(*([param.grad for param in item.parameters()] for item in (wrapper, reference)))


class Subclass(nn.parallel.DistributedDataParallel):
    def forward(self, x):
        return super().forward(x / 2)


@both_modes
@pytest.mark.parametrize("route", ["module", "subclass", "armed", "compiled", "static_graph", "checkpoint"])
def test_every_route_to_the_weights_is_reduced(compile, route):
    reference = mlp()
    bare = copy.deepcopy(reference)
    model = Subclass(bare) if route == "subclass" else wrap("ddp", bare, static_graph=route == "static_graph")
    losses = {
        "module": lambda model, x, y: cross_entropy(model.module, x, y),
        "subclass": lambda model, x, y: cross_entropy(model, x * 2, y),
        "checkpoint": lambda m, x, y: F.cross_entropy(checkpoint(m, x.requires_grad_(), use_reentrant=True), y),
    }
    hooks = Hooks(on_after_optimizer_step=lambda event: model(batch()[0])) if route == "armed" else ()
    model = torch.compile(model, backend="eager") if route == "compiled" else model
    step = make_train_step(model, sgd(model), loss_fn=losses.get(route, cross_entropy), hooks=hooks, compile=compile)
    hand = HandLoop(reference, sgd(reference), cross_entropy)
    for pair in [(batch(2), batch(9)) for _ in range(4)]:
        hand(*joined(*pair)), step(*mine(pair))
    assert_close(state_of(bare), state_of(reference))
    assert route == "checkpoint" or "Not compiled" not in step.explain()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3, sparse=True)
        self.convolution = nn.Conv2d(5, 3, 2).to(memory_format=torch.channels_last)
        self.wide, self.unused = nn.Linear(5, 3).double(), nn.Linear(1, 1)

    def forward(self, x):
        if len(x) == 2:
            return self.table((x > 0).long()).sum(1) + self.wide(x.double()).float()
        return self.convolution(x[..., None, None].expand(-1, -1, 2, 2)).flatten(1)


def test_gradients_that_one_rank_or_none_has_and_of_every_kind():
    def optimizers(model):
        dense = [param for name, param in model.named_parameters() if "table" not in name]
        sparse = [param for name, param in model.named_parameters() if "table" in name]
        return [torch.optim.AdamW(dense, 0.1, fused=True), torch.optim.SparseAdam(sparse, 0.1)]

    reference = Branches()
    model = wrap("ddp", copy.deepcopy(reference))
    step = make_train_step(model, optimizers(model), loss_fn=cross_entropy, compile=False)
    hand = HandLoop(reference, optimizers(reference), cross_entropy, accumulate=2)
    for pair in [(batch(2), batch(5)), (batch(4), batch(5)), (batch(2), batch(2))]:
        step(*mine(pair)), hand(*pair[0]), hand(*pair[1])
    assert_close(whole_state(model), state_of(reference))


@both_wrappers
@both_modes
def test_a_bad_batch_on_one_rank_is_skipped_by_all(kind, compile):
    model = wrap(kind, with_batch_norm())
    optimizer = adamw(model)
    step = make_train_step(model, optimizer, loss_fn=cross_entropy, compile=compile)
    for args in batches(4):
        step(*args)
    before = whole_state(model, optimizer)
    assert step(*mine((batch(), poisoned()))).skipped
    assert_identical(whole_state(model, optimizer), before)
    assert not step(*batch()).skipped
    assert not torch.equal(whole_state(model)["model"]["0.weight"], before["model"]["0.weight"])


@both_wrappers
def test_an_empty_window_makes_no_update(kind):
    model = wrap(kind, mlp())
    before = whole_state(model)
    assert make_train_step(model, adamw(model), loss_fn=masked_mean, count_fn=count_labels)(*masked(0)).skipped
    assert_identical(whole_state(model), before)


@both_wrappers
def test_fp16_overflows_and_recovers_on_all_ranks_together(kind):
    reference, pair = mlp(), (batch(2), batch(9))
    model = wrap(kind, copy.deepcopy(reference))
    options = {"loss_fn": lambda *args: cross_entropy(*args) * 50, "precision": "fp16", "clip_norm": 1.0}
    step, skips = make_train_step(model, sgd(model), compile=False, **options), 0
    while step(*mine(pair)).skipped:
        skips += 1
    HandLoop(reference, sgd(reference), options["loss_fn"], clip_norm=1.0)(*joined(*pair))
    assert on_both(skips) == [skips, skips] != [0, 0]
    assert_close(whole_state(model), state_of(reference), 1e-3)


def test_buffers_follow_rank_0_as_in_a_hand_written_ddp_loop():
    bare = with_batch_norm()
    model, reference = (wrap("ddp", copy.deepcopy(bare)) for _ in range(2))
    step, hand = (
        make_train_step(model, sgd(model), loss_fn=cross_entropy),
        HandLoop(reference, sgd(reference), cross_entropy),
    )
    for pair in [batches(2) for _ in range(5)]:
        step(*mine(pair)), hand(*mine(pair))
    assert_close(whole_state(model), on_both(whole_state(reference))[0])


@both_wrappers
@both_modes
def test_two_steps_leave_each_others_gradients_alone(kind, compile):
    def run(first, second, pick):
        def loss_fn(model, x, y):
            return F.cross_entropy(second(first(x)), y)

        steps = [
            make_train_step(item, sgd(item), "auto", 2, loss_fn=loss_fn, compile=compile) for item in (first, second)
        ]
        for pair in pairs:
            for step, other in zip(steps, (second, first)):
                step(*pick(pair))
                assert all(param.grad is None for param in other.parameters())
        return whole_state(first), whole_state(second)

    parts, pairs = (nn.Sequential(nn.Linear(5, 5)), mlp()), [(batch(2), batch(7)) for _ in range(6)]
    wrapped = [wrap(kind, copy.deepcopy(part)) for part in parts]
    assert_close(run(*wrapped, mine), run(*parts, lambda pair: joined(*pair)))


@both_wrappers
def test_parameters_outside_the_optimizer_keep_their_grad(kind):
    model = wrap(kind, mlp())
    kept, _, *trained = model.parameters()
    kept.grad = torch.ones_like(kept)
    make_train_step(model, torch.optim.SGD(trained, 0.1), loss_fn=cross_entropy)(*batch())
    assert_identical(whole([param.grad for param in model.parameters()]), [torch.ones(6, 5), None, None, None])


@both_wrappers
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_call_that_raises_on_all_ranks_leaves_the_step_usable(kind, stage):
    reference = mlp()
    bare = copy.deepcopy(reference)
    model = wrap(kind, bare)
    step = make_train_step(model, sgd(model), accumulate=2, loss_fn=cross_entropy, compile=False)
    first, second = batches(2), batches(2)
    step(*mine(first))
    register = bare[1].register_forward_hook if stage == "forward" else bare[1].register_full_backward_hook
    with register(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        step(*batch())
    step(*mine(second))
    HandLoop(reference, sgd(reference), cross_entropy)(*joined(*first, *second))
    assert_close(whole_state(model), state_of(reference))


@both_wrappers
def test_a_manual_step_averages_outside_no_sync(kind):
    reference, pairs, seen = mlp(), [batches(2), batches(2)], []
    model = wrap(kind, copy.deepcopy(reference))
    optimizer = sgd(model)

    def update(ops, first, second):
        with ops.no_sync():
            ops.backward(cross_entropy(model, *first) / 2)
        seen.append(whole(next(model.parameters()).grad).clone())
        ops.backward(cross_entropy(getattr(model, "module", model), *second) / 2)
        ops.step(optimizer, clip_norm=0.1)

    make_manual_step(update, model, optimizer)(*map(mine, pairs))
    HandLoop(reference, sgd(reference), cross_entropy, clip_norm=0.1)(*joined(*pairs[0], *pairs[1]))
    assert_close(whole_state(model), state_of(reference))
    assert torch.equal(*on_both(seen[0])) == (kind == "fsdp")


def test_a_manual_step_refuses_a_backward_that_was_not_averaged():
    model = wrap("ddp", mlp())
    optimizer, before = sgd(model), whole_state(model)

    def update(ops):
        model.requires_grad_(True)
        ops.backward(cross_entropy(model, *batch()))
        cross_entropy(model, *batch()).backward()
        ops.step(optimizer)

    with pytest.raises(StepError, match=r"ops\.backward"):
        make_manual_step(update, model.requires_grad_(False), optimizer)()
    assert_identical(whole_state(model), before)


def test_a_manual_step_leaves_another_ddp_model_its_reducer():
    reference, pair = mlp(), batches(2)
    model, other = wrap("ddp", mlp()), wrap("ddp", copy.deepcopy(reference))

    def update(ops, x, y):
        ops.backward(cross_entropy(model, x, y) * cross_entropy(other, x, y))
        cross_entropy(other, x, y).backward()

    make_manual_step(update, model, sgd(model))(*mine(pair))
    cross_entropy(reference, *joined(*pair)).backward()
    assert_close(*([param.grad for param in item.parameters()] for item in (other, reference)))


GROUPS_KEPT = []


def test_a_hook_with_a_memory_survives_a_bad_batch():
    # torch aborts if PowerSGD's callback, on one of the group's own threads, is the last to let go of the group.
    GROUPS_KEPT.append(dist.group.WORLD)
    model = wrap("ddp", mlp())
    memory = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(memory, powerSGD_hook.powerSGD_hook)
    step = make_train_step(model, sgd(model), loss_fn=cross_entropy, compile=False)
    data = [*batches(3), mine((batch(), poisoned())), *batches(2)]
    assert [bool(step(*args).skipped) for args in data] == [False, False, False, True, False, False]


def test_an_unwrapped_model_trains_and_evaluates_locally():
    model, args = mlp(), mine(batches(2))
    reference = copy.deepcopy(model)
    for _ in range(1 + dist.get_rank()):
        make_train_step(model, sgd(model), loss_fn=cross_entropy)(*args)
        HandLoop(reference, sgd(reference), cross_entropy)(*args)
    assert_close(mean_loss([make_eval_step(model, loss_fn=cross_entropy)(*args)]), cross_entropy(reference, *args))


@both_modes
def test_ddp_evaluates_unequal_shards_or_on_rank_0_alone(compile):
    bare, shards = with_batch_norm().eval(), (batches(7, size=4), batches(3, size=5))
    evaluate = make_eval_step(wrap("ddp", bare), loss_fn=cross_entropy, compile=compile)
    if dist.get_rank() == 0:
        alone = mean_loss((evaluate(*args) for args in shards[0]), across_ranks=False)
        assert_close(alone, cross_entropy(bare, *joined(*shards[0])))
    together = mean_loss(evaluate(*args) for args in mine(shards))
    assert_close(together, cross_entropy(bare, *joined(*shards[0], *shards[1])))
    assert_identical(*on_both(together))


def test_fsdp_evaluates_between_windows_and_before_a_flush():
    reference, pair = mlp(), (batch(2), batch(9))
    model = wrap("fsdp", copy.deepcopy(reference))
    with torch.no_grad():
        model(pair[0][0])  # it leaves the root gathered
    evaluate = make_eval_step(model, loss_fn=cross_entropy)
    step, hand = (
        make_train_step(model, sgd(model), "auto", 2, loss_fn=cross_entropy),
        HandLoop(reference, sgd(reference), cross_entropy),
    )
    for _ in range(3):
        step(*mine(pair))
        with torch.no_grad():
            model(pair[0][0])
        step.flush(), hand(*joined(*pair))
        assert_close(mean_loss([evaluate(*mine(pair))]), cross_entropy(reference, *joined(*pair)))


@pytest.mark.parametrize("as_metric", [float, torch.tensor])
def test_opposite_trends_stop_together(as_metric):
    stopper, checks = EarlyStopping(patience=2, across_ranks=True), 0
    while not stopper.should_stop:
        stopper, checks = stopper.after(as_metric(mine((-1.0 * checks, 2.0 * checks)))), checks + 1
        stopper = EarlyStopping.from_state_dict(stopper.state_dict())
    assert (checks, stopper.best) == (3, 0)


@both_wrappers
def test_five_and_seven_batches_finish_when_padded(kind):
    reference, shards = mlp(), (batches(5), batches(7))
    model = wrap(kind, copy.deepcopy(reference))
    options = {
        "loss_fn": lambda model, x, y, real: cross_entropy(model, x, y),
        "count_fn": lambda x, y, real: len(x) * real,
    }
    step = make_train_step(model, sgd(model), accumulate=2, **options)
    hand = HandLoop(reference, sgd(reference), cross_entropy)
    for index in range(7):
        step(*mine(shards)[min(index, len(mine(shards)) - 1)], real=index < len(mine(shards)))
    step.flush()
    for start in range(0, 7, 2):
        hand(*joined(*shards[0][start : start + 2], *shards[1][start : start + 2]))
    assert_close(whole_state(model), state_of(reference))


@pytest.mark.parametrize(("kind", "accumulate"), [("ddp", 1), ("ddp", 4), ("fsdp", 1)])
def test_five_and_seven_batches_raise_within_the_timeout(kind, accumulate):
    model = wrap(kind, mlp(), dist.new_group(timeout=datetime.timedelta(seconds=2)))
    step = make_train_step(model, sgd(model), accumulate=accumulate, loss_fn=cross_entropy, compile=False)
    evaluate = make_eval_step(model, loss_fn=cross_entropy)

    def epoch():
        for args in batches(mine((5, 7))):
            step(*args)
        step.flush()
        mean_loss([evaluate(*batch())])

    with pytest.raises(StepError, match="count of 0"):
        epoch()
    dist.barrier()


def test_what_the_ranks_could_not_keep_equal_is_refused():
    for kind in ("ddp", "fsdp"):
        model = nn.ModuleDict({"inside": wrap(kind, mlp()), "outside": mlp()})
        with pytest.raises(StepError, match=r"'outside\.\d"):
            make_train_step(model, sgd(model))
    model = wrap("fsdp", mlp())
    with pytest.raises(StepError, match="compile=True"):
        make_train_step(model, sgd(model), compile=True)
    with pytest.raises(StepError, match="DDP or FSDP"), mock.patch("stepfn.backends.ipu"):
        make_train_step(model, sgd(model), "ipu")
    before, weight = whole_state(model), model[0].weight
    with pytest.raises(StepError, match="outside its module's forward"):
        make_train_step(model, sgd(model), loss_fn=lambda *a: cross_entropy(*a) + weight.full_tensor().sum())(*batch())
    model.set_requires_gradient_sync(False)
    with pytest.raises(StepError, match="set_requires_gradient_sync"):
        make_train_step(model, sgd(model), loss_fn=cross_entropy)(*batch())
    assert_identical(whole_state(model), before)
