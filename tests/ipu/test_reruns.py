"""The device repeats the loss's first run. A loss for which that is wrong is refused, wherever it keeps its state."""

import collections
import itertools
import random
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stepfn import StepError

from ..harness import assert_close, batch, batches, cross_entropy, mlp
from .pairs import TOLERANCE, Pair, eval_step, train_step, weights

DIFFERS, NUMBER = "computes something else at its second run", "which the loss both changes and reads"


def a_mean_that_starts_as_none(model, state, x):
    model.kept = x.mean(0) if model.kept is None else 0.9 * model.kept + 0.1 * x.mean(0)
    return x - model.kept


def the_last_batch(model, state, x):
    last, model.kept = x if model.kept is None else model.kept, x
    return x + last


def an_attribute_that_is_absent(model, state, x):
    if not hasattr(model, "first"):
        model.first = x.detach()
    return x + model.first


def a_tensor_in_a_dict(model, state, x):
    state["centre"] = 0.9 * state["centre"] + 0.1 * x.mean(0)
    return x - state["centre"]


def a_computed_key(model, state, x):
    return x + state.setdefault(len(x), x.detach())


def a_queue(model, state, x):
    state["queue"].append(x.detach())
    return x + state["queue"][0]


def a_row_edited_in_place(model, state, x):
    if model.kept is None:
        model.kept = torch.zeros(2, 5, device=x.device)
    result = x + model.kept.sum(0)
    model.kept[0].copy_(x[0])
    return result


def a_count_on_the_device(model, state, x):
    if model.kept is None:
        model.kept = x.new_zeros(())
    model.kept += 1
    return x / model.kept


def noise_that_is_drawn_once(model, state, x):
    if model.kept is None:
        model.kept = torch.randn(5, device=x.device)
    return x * model.kept


def a_start_from_the_data(model, state, x):
    if model.kept is None:
        model.kept = True
        model[0].bias.data.copy_(x[:6, 0])
    return x


def an_iterator(model, state, x):
    return x * next(state["scales"])


def a_number_in_a_dict(model, state, x):
    state["scale"] *= 0.9
    return x * state["scale"]


def a_long_warm_up(model, state, x):
    state["calls"] += 1
    return x if state["calls"] > 1000 else x / 2


def a_count_that_starts_as_none(model, state, x):
    model.kept = (model.kept or 0) + 1
    return x if model.kept > 1000 else x / 2


STATEFUL = {
    **dict.fromkeys([a_mean_that_starts_as_none, the_last_batch, an_attribute_that_is_absent], DIFFERS),
    **dict.fromkeys([a_tensor_in_a_dict, a_computed_key, a_queue, a_row_edited_in_place], DIFFERS),
    **dict.fromkeys([a_count_on_the_device, noise_that_is_drawn_once, a_start_from_the_data, an_iterator], DIFFERS),
    **dict.fromkeys([a_number_in_a_dict, a_long_warm_up], f"`state`, {NUMBER}"),
    a_count_that_starts_as_none: f"`model.kept`, {NUMBER}",
}


def holder():
    model = mlp()
    model.kept = None
    return model


def through(change, **state):
    return lambda model, x, y: cross_entropy(model, change(model, state, x), y)


@pytest.mark.parametrize("build", [train_step, eval_step])
@pytest.mark.parametrize("case", STATEFUL)
def test_state_from_the_last_call_is_refused(case, build):
    model = holder()
    before = weights(model)
    state = {"centre": 0.0, "queue": collections.deque(maxlen=2), "scales": itertools.count(1), "scale": 1, "calls": 0}
    with pytest.raises(StepError, match=STATEFUL[case]):
        build(model, loss_fn=through(case, **state))(*batch())
    assert model.kept is None
    assert_close(weights(model), before)


def a_mask_built_once(model, state, x):
    if model.kept is None or model.kept.shape[0] < len(x):
        model.kept = x.new_zeros(16, 5).fill_(1).triu_()
    model.kept = model.kept.to(x)
    return x * model.kept[: len(x)]


def a_table_for_each_size(model, state, x):
    key = (id(model), len(x))
    if key not in state:
        state[key] = torch.arange(len(x), device=x.device)
    return x * state[key][:, None] + state[key][None, :].sum()


def a_result_that_is_read_at_once(model, state, x):
    model.kept = types.SimpleNamespace(doubled=x * 2)
    return model.kept.doubled


def a_warning_given_once(model, state, x):
    if not model.kept:
        model.kept = True
    return x


def values_made_on_the_host(model, state, x):
    scales = torch.from_numpy(numpy.arange(5, dtype="float32")) + 1
    return x * scales.to(x.device)


@pytest.mark.parametrize(
    "case",
    [
        a_mask_built_once,
        a_table_for_each_size,
        a_result_that_is_read_at_once,
        a_warning_given_once,
        values_made_on_the_host,
    ],
)
def test_state_that_changes_no_later_call_is_allowed(case):
    pair = Pair(holder, loss_fn=through(case))
    pair.train(batches(3))
    pair.check()


def test_counts_and_logs_that_are_only_added_to_are_allowed():
    counts, calls, logs = {"calls": 0}, [0], collections.defaultdict(list)

    def loss_fn(model, x, y):
        counts["calls"] += 1
        calls[0] += 1
        logs["rows"].append(len(x))
        return cross_entropy(model, x, y)

    pair = Pair(loss_fn=loss_fn)
    pair.train(batches(3))
    pair.check()


@pytest.mark.parametrize("in_the_model", [False, True])
def test_a_setting_is_watched_in_a_dict_that_also_takes_results(in_the_model):
    model, outside = mlp(), {"scale": 1.0}
    model.state = {"scale": 1.0}

    def loss_fn(model, x, y):
        state = model.state if in_the_model else outside
        state["logits"] = model(x)
        return F.cross_entropy(state["logits"] * state["scale"], y)

    step = eval_step(model, loss_fn=loss_fn)
    for args in batches(2):
        assert_close(step(*args).loss, loss_fn(model, *args).detach(), TOLERANCE)
    (model.state if in_the_model else outside)["scale"] = 2.0
    with pytest.raises(StepError, match=r"`(model\.state|outside)` has changed"):
        step(*batch())


def layer_drop(draw, rate):
    def loss_fn(model, x, y):
        hidden = model[0](x)
        if draw() >= rate:
            hidden = model[1](hidden)
        return F.cross_entropy(model[2](hidden), y)

    return loss_fn


@pytest.mark.parametrize("draw", [random.random, numpy.random.random, lambda: torch.rand((), device="cpu")])
def test_layer_drop_is_refused_unless_its_rate_is_zero(draw):
    pair = Pair(loss_fn=layer_drop(draw, 0.0))
    pair.train(batches(3))
    pair.check()
    pair.step.close()
    with pytest.raises(StepError, match="random draw on the host"):
        train_step(mlp(), loss_fn=layer_drop(draw, 0.2))(*batch())


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(5, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))

    def forward(self, x):
        return self.head(self.encoder(self.recurrent(x[None])[0])[0])


def test_torchs_layers_with_state_of_their_own_are_allowed():
    pair = Pair(Layers)
    pair.train(batches(3))
    pair.check()
