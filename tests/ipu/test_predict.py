"""`make_predict_step` returns what the model does on the CPU."""

import copy

import pytest
import torch

import stepfn
from stepfn import StepError

from ..harness import assert_close, batch, batches, mlp, with_dropout
from .pairs import TOLERANCE, Pair


def test_it_runs_in_eval_mode_and_leaves_the_model_alone():
    model = with_dropout()
    twin = copy.deepcopy(model).eval()
    with stepfn.make_predict_step(model, "ipu") as predict:
        for x, _ in batches(3):
            output = predict(x)
            assert_close(output, twin(x), TOLERANCE)
            assert (type(output), output.requires_grad) == (torch.Tensor, False)
        assert repr(predict).startswith("IpuPredictStep(backend=ipu")
        with pytest.raises(StepError, match="drop_last=True"):
            predict(x[:3])
    assert all(module.training for module in model.modules())
    with pytest.raises(StepError, match="closed"):
        predict(x)


def test_fn_keeps_its_containers_and_takes_tensors_of_any_size():
    classes = torch.tensor([7, 8, 9])

    def fn(model, x, *, offsets):
        logits = model(x) + offsets
        return {"labels": classes[logits.argmax(1)], "rest": (logits.max(), logits > 0, classes, "mlp")}

    model = mlp()
    predict = stepfn.make_predict_step(model, "ipu", fn=fn)
    for x, _ in batches(2):
        offsets = torch.randn(3)
        found, expected = predict(x, offsets=offsets), fn(model, x, offsets=offsets)
        assert_close([found["labels"], found["rest"][:3]], [expected["labels"], expected["rest"][:3]], TOLERANCE)
        assert found["rest"][3] == "mlp"
    classes[0] = 0
    with pytest.raises(StepError, match="`classes` has changed"):
        predict(x, offsets=offsets)


def test_it_follows_training():
    pair, (x, _) = Pair(), batch()
    predict = stepfn.make_predict_step(pair.model, "ipu")
    for _ in range(3):
        assert_close(predict(x), pair.twin(x), TOLERANCE)
        pair.train(batches(2))
    pair.check()


def test_replicas_return_the_rows_in_order_and_take_any_integers(poptorch):
    def fn(model, x, offsets):
        return model(x) + offsets

    model, (x, _), offsets = mlp(), batch(), torch.full((8, 1), -100)
    backend = stepfn.backends.ipu(poptorch.Options().replicationFactor(2))
    assert_close(stepfn.make_predict_step(model, backend, fn=fn)(x, offsets), fn(model, x, offsets), TOLERANCE)


def test_integers_come_back_in_the_dtypes_that_they_have_on_the_cpu():
    def fn(model, x, y, small):
        labels = model(x).argmax(1)
        wide = labels, y, small + y, small.sum(0), small.long(), small.sort().indices, model.wide[:2]
        narrow = small, small * 2, labels.int(), y.to(x.device, torch.int32), small.sort().values, model.narrow[labels]
        return wide, narrow, torch.arange(2, dtype=torch.int32, device=x.device), on_host

    model, on_host, args = mlp(), torch.arange(2).int(), (*batch(), torch.randperm(8).int())
    model.register_buffer("wide", torch.arange(3))
    model.register_buffer("narrow", torch.arange(3).int())
    torch.testing.assert_close(stepfn.make_predict_step(model, "ipu", fn=fn)(*args), fn(model, *args))
