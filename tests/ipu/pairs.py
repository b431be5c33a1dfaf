"""An IPU step beside the hand-written loop on the CPU."""

import copy

import stepfn

from ..harness import HandLoop, assert_close, cross_entropy, mlp, sgd

TOLERANCE = 2e-5


def train_step(model, optimizer=None, backend="ipu", **options):
    options.setdefault("loss_fn", cross_entropy)
    return stepfn.make_train_step(model, optimizer or sgd(model), backend, **options)


def eval_step(model, backend="ipu", **options):
    options.setdefault("loss_fn", cross_entropy)
    return stepfn.make_eval_step(model, backend, **options)


def weights(model):
    return copy.deepcopy(dict(model.state_dict()))


class Pair:
    def __init__(self, model=mlp, optimizer=sgd, loss_fn=cross_entropy, scheduler=None, backend="ipu", **options):
        self.model = model()
        self.twin = copy.deepcopy(self.model)
        self.optimizer, theirs = optimizer(self.model), optimizer(self.twin)
        self.scheduler, their_scheduler = (scheduler and scheduler(item) for item in (self.optimizer, theirs))
        self.step = train_step(
            self.model, self.optimizer, backend, loss_fn=loss_fn, scheduler=self.scheduler, **options
        )
        self.hand = HandLoop(self.twin, theirs, loss_fn, their_scheduler, **options)

    def train(self, data):
        """Checks the losses only: looking at the weights would download them."""
        outputs = []
        for args in data:
            expected = self.hand(*args)
            outputs.append(self.step(*args))
            if outputs[-1].closed_window and expected.isfinite():
                assert_close(outputs[-1].loss, expected, TOLERANCE)
        return outputs

    def flush(self):
        self.hand.flush()
        return self.step.flush()

    def check(self):
        assert_close(weights(self.model), weights(self.twin), TOLERANCE)
