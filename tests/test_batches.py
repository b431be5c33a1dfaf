"""Arguments and results keep their types. The meta device stands in for an accelerator."""

import collections
import dataclasses
import types

import optree
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from stepfn import count_tokens, make_eval_step
from stepfn.core.batches import place
from stepfn.core.devices import move

from .harness import assert_close, batches, mlp, sgd

META = torch.device("meta")
Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str = "a"


class Attributes(dict):
    pass


class Items(list):
    pass


class MovesInPlace:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        self.x = self.x.to(device)
        return self


@optree.register_pytree_node_class(namespace="stepfn")
class Registered:
    def __init__(self, x):
        self.x = x

    def tree_flatten(self):
        return (self.x,), None

    @classmethod
    def tree_unflatten(cls, metadata, children):
        return cls(*children)


CONTAINERS = {
    "list": (lambda x: [None, x], lambda c: c[1]),
    "named tuple": (lambda x: Pair(x, "a"), lambda c: c.x),
    "dataclass": (Record, lambda c: c.x),
    "nested": (lambda x: {"a": [Record(collections.UserDict(x=x))]}, lambda c: c["a"][0].x["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda c: c["x"]),
    "dict subclass": (lambda x: Attributes(x=x), lambda c: c["x"]),
    "list subclass": (lambda x: Items([x]), lambda c: c[0]),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda c: c["x"]),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda c: c.x),
    "object with to": (MovesInPlace, lambda c: c.x),
    "registered": (Registered, lambda c: c.x),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_contents_move_and_the_callers_container_stays(kind):
    wrap, unwrap = CONTAINERS[kind]
    x = torch.ones(4, 2)
    container = wrap(x)
    args, kwargs = place((container,), {"named": container}, META)
    for placed in (args[0], kwargs["named"]):
        assert type(placed) is type(container)
        assert unwrap(placed).device == META
    assert unwrap(container) is x


@pytest.mark.parametrize("kind", CONTAINERS)
def test_any_container_trains_and_is_counted(setup, kind):
    wrap, unwrap = CONTAINERS[kind]
    model = mlp()
    step = setup.train_step(model, sgd(model), 2, loss_fn=lambda m, c: m(unwrap(c)).square().mean())
    for _ in range(2):
        first, second = step(wrap(torch.randn(1, 5))), step(wrap(torch.randn(3, 5)))
        assert_close(second.window_loss, (first.loss + 3 * second.loss) / 4)


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu_and_counts_sequences():
    packed = pack_sequence([torch.ones(4, 2), torch.ones(1, 2)])
    (placed,), _ = place((packed,), {}, META)
    assert (placed.data.device, placed.batch_sizes.device.type) == (META, "cpu")
    assert make_eval_step(mlp(), loss_fn=lambda m, p, y: p.data.sum())(packed, torch.ones(2)).count == 2


def test_modules_among_the_arguments_are_left_alone():
    teacher = mlp()
    assert place((teacher,), {}, META).args[0] is teacher
    assert teacher[0].weight.device.type == "cpu"


class Result:
    def __init__(self, loss, extra):
        self.loss, self.extra = loss, extra


RESULTS = {
    "loss": (lambda loss, extra: loss.reshape(1), type(None), None),
    "alone": (lambda loss, extra: (loss,), type(None), None),
    "one extra": (lambda loss, extra: (loss, extra), torch.Tensor, lambda aux: aux),
    "two extras": (lambda loss, extra: (loss, "a", extra), tuple, lambda aux: aux[1]),
    "mapping": (lambda loss, extra: {"loss": loss, "extra": extra}, dict, lambda aux: aux["extra"]),
    "dataclass": (lambda loss, extra: (loss, Record(extra)), Record, lambda aux: aux.x),
    "object": (Result, Result, lambda aux: aux.extra),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_aux_is_the_rest_of_the_result_detached(setup, kind):
    build, aux_type, extra_of = RESULTS[kind]
    model = mlp()
    step = setup.train_step(model, sgd(model), loss_fn=lambda m, x, y: build(m(x).square().mean(), m(x)))
    for args in batches(4):
        output = step(*args)
        assert (output.loss.shape, type(output.aux)) == ((), aux_type)
        if extra_of:
            assert not extra_of(output.aux).requires_grad
            assert_close(extra_of(output.aux).square().mean(), output.loss)
    if kind != "object" or torch.__version__ >= "2.13":  # earlier, Dynamo cannot list a new object's attributes
        assert "Not compiled" not in step.explain()


def test_without_a_loss_fn_the_model_gets_any_keywords(setup):
    class Scoring(nn.Linear):
        def forward(self, x, *, model, labels):
            return {"loss": nn.functional.cross_entropy(super().forward(x), labels), "name": model}

    model = Scoring(5, 3)
    step = setup.train_step(model, sgd(model), loss_fn=None)
    assert [step(x, labels=y, model="a").aux["name"] for x, y in batches(4)] == ["a"] * 4


def test_count_tokens():
    labels = torch.tensor([[1, 2, -100], [-100, 0, 0]])
    assert count_tokens()(input_ids=torch.ones(2), labels=labels) == 4
    assert count_tokens(shift=True)(collections.UserDict(labels=labels)) == 3
    assert count_tokens("x", ignore_index=0)(Record(labels)) == 4
    assert count_tokens(1, ignore_index=1)(None, labels) == 5


def test_ties_and_optimizer_state_follow_a_move():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    optimizer = sgd(model)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    move(model, [optimizer], META)
    assert model[1].weight is model[0].weight
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert [optimizer.state[param]["momentum_buffer"].device for param in model.parameters()] == [META] * 3
