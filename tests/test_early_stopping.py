import io
import math

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stepfn import EarlyStopping, StepError

from .harness import assert_identical, mlp

metrics = st.lists(st.sampled_from([math.nan, math.inf, -math.inf, -1.0, 0.0, 0.25, 0.5, 1.0, 2.0]), max_size=12)


def by_hand(values, patience, min_delta):
    best, bad, kept = math.inf, 0, 0
    for index, value in enumerate(values):
        improved = math.isfinite(value) and value < best - min_delta
        best, bad, kept = (value, 0, index) if improved else (best, bad + 1, kept)
        yield best, bad, improved, bad >= patience, kept


def saved_and_loaded(stopper):
    file = io.BytesIO()
    torch.save(stopper.state_dict(), file)
    file.seek(0)
    return EarlyStopping.from_state_dict(torch.load(file, weights_only=torch.__version__ >= (2, 9)))


@given(metrics, st.integers(1, 3), st.sampled_from([0, 0.25]), st.sampled_from([1, -1]), st.booleans())
def test_matches_the_rule_in_both_modes_and_across_resumes(values, patience, min_delta, sign, resume):
    stopper = EarlyStopping(patience, "min" if sign == 1 else "max", min_delta)
    for index, (value, expected) in enumerate(zip(values, by_hand(values, patience, min_delta))):
        metric = sign * (torch.tensor(value) if index % 2 else value)
        stopper = stopper.after(metric, keep={"index": torch.tensor(index)})
        stopper = saved_and_loaded(stopper) if resume else stopper
        state = (sign * stopper.best, stopper.bad_checks, stopper.improved, stopper.should_stop, stopper.kept["index"])
        assert tuple(tensor.item() for tensor in state) == expected


def test_nan_is_no_progress_and_no_obstacle():
    assert EarlyStopping(3).after(math.nan).after(1.0).after(0.5).best == 0.5


def test_ties_use_patience():
    stopper = EarlyStopping(2).after(0.1).after(0.1)
    assert (bool(stopper.should_stop), bool(stopper.after(0.1).should_stop)) == (False, True)


def test_a_float32_metric_does_not_round_the_best():
    assert not EarlyStopping(3).after(0.1).after(torch.tensor(0.2)).after(0.1).improved


def test_kept_is_a_copy_and_earlier_states_do_not_change():
    model = mlp()
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    first = EarlyStopping(2).after(1.0, keep={"model": model.state_dict(), "live": model[0].bias * 1, "epoch": 0})
    model[0].weight.data.zero_()
    second = first.after(0.5, keep={"model": model.state_dict(), "live": model[0].bias, "epoch": 1})
    assert_identical(dict(first.kept["model"]), original)
    assert (first.best, second.kept["epoch"], second.kept["live"].requires_grad) == (1.0, 1, False)
    assert first.kept["model"]._metadata == model.state_dict()._metadata
    with pytest.raises(AttributeError):
        first.best = None


def test_state_follows_the_metrics_device_and_reads_nothing_back():
    # Reading a tensor on the meta device raises.
    keep = mlp().to("meta").state_dict()
    stopper = EarlyStopping(2).after(1.0).after(torch.ones((), device="meta"), keep).after(0.5, keep)
    assert {leaf.device.type for leaf in optree.tree_leaves(stopper)} == {"meta"}
    assert EarlyStopping.from_state_dict(EarlyStopping(2).state_dict(), "meta").best.is_meta


def test_the_same_checks_on_every_backend(setup):
    stopper = EarlyStopping(2)
    for index, value in enumerate([math.nan, 2.0, 1.0, 1.0, 3.0]):
        assert not stopper.should_stop
        metric = torch.tensor(value, device=setup.backend)
        stopper = stopper.after(metric, keep={"index": torch.tensor(index, device=setup.backend)})
    assert (stopper.should_stop.item(), stopper.kept["index"].item(), stopper.best.device) == (True, 2, metric.device)


def test_is_an_optree_node():
    doubled = optree.tree_map(lambda leaf: leaf + leaf, EarlyStopping(2, "max").after(1.5))
    assert (type(doubled), doubled.mode, doubled.best) == (EarlyStopping, "max", 3.0)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: EarlyStopping(0), "patience"),
        (lambda: EarlyStopping(1, "lowest"), "mode"),
        (lambda: EarlyStopping(1, min_delta=-1), "min_delta"),
        (lambda: EarlyStopping(1).after(torch.ones(2)), "metric"),
        (lambda: EarlyStopping.from_state_dict({}), "best"),
    ],
)
def test_bad_input_is_named(call, name):
    with pytest.raises(StepError, match=name):
        call()
