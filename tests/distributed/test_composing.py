"""A rule's memory and the average, with several ranks."""

import copy
import tempfile

import pytest
import torch.distributed as dist

import stepfn

from ..contract.test_composing import ByHand, composed, growing
from ..harness import assert_close, batches, cross_entropy, mlp, poisoned, sgd, state_of
from .ranks import both_modes, both_wrappers, joined, mine, on_both, whole_state, wrap


def build(kind, bare, compile):
    model, target = wrap(kind, copy.deepcopy(bare)), copy.deepcopy(bare)
    target = wrap(kind, target) if kind == "fsdp" else target

    def loss_fn(model, x, y):
        return cross_entropy(model, x, y), target(x).detach()

    options = {
        "grad_rule": stepfn.chain(composed(), stepfn.clip_adaptively(1e6)),
        "average": stepfn.ema(target, growing),
    }
    return stepfn.make_train_step(model, sgd(model), loss_fn=loss_fn, compile=compile, **options), model, target


@both_wrappers
@both_modes
def test_a_chain_with_memory_and_a_teacher_resume(kind, compile):
    bare, pairs = mlp(), [batches(2) for _ in range(6)]
    hand, (step, model, target) = ByHand(bare), build(kind, bare, compile)
    for index, pair in enumerate(pairs):
        if index == 4:
            assert copy.deepcopy(step(*mine((pair[0], poisoned())))).skipped
            earlier, (step, model, target) = step, build(kind, mlp(), compile)
            assert kind == "fsdp" or "module" not in str(list(step.state_dict()["rule"]))
            carry_over(earlier, step, kind)
        assert_close(step(*mine(pair)).aux, hand.target(mine(pair)[0]))
        hand.loop(*joined(*pair))
    assert_close([whole_state(model), whole_state(target)], [state_of(hand.model), state_of(hand.target)])


def carry_over(step, fresh, kind):
    if kind == "ddp":
        fresh.load_state_dict(step.state_dict())
        return
    with tempfile.TemporaryDirectory() as own:
        folder = f"{on_both(own)[0]}/state"
        stepfn.save_sharded({"step": step}, folder)
        stepfn.load_sharded({"step": fresh}, folder)
        dist.barrier()


def test_a_lean_sharded_state_and_a_target_that_is_not_sharded():
    bare = mlp()
    bare[0].requires_grad_(False)
    models = [wrap("fsdp", model) for model in (copy.deepcopy(bare), copy.deepcopy(bare), mlp())]
    step, same, other = (stepfn.make_train_step(model, sgd(model), loss_fn=cross_entropy) for model in models)
    step(*mine(batches(2)))
    same.load_state_dict(step.state_dict(frozen=False))
    assert_close(whole_state(models[1]), whole_state(models[0]))
    with pytest.raises(stepfn.StepError, match="leaves out the frozen"):
        other.load_state_dict(step.state_dict(frozen=False))
    with pytest.raises(stepfn.StepError, match="sharded otherwise"):
        stepfn.make_train_step(models[0], sgd(models[0]), average=stepfn.ema(bare, 0.9))
