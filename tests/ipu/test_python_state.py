"""A later change to anything that the loss's first run read is refused, and no other change is."""

import argparse
import cProfile
import dataclasses
import functools
import random
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stepfn import StepError

from ..harness import adamw, assert_close, batch, batches, cross_entropy, mlp, with_batch_norm
from .pairs import TOLERANCE, Pair, eval_step, train_step

SCALE = 1.0


def scaled_by(read):
    return lambda model, x, y: cross_entropy(model, x * read(), y)


def a_global(model):
    return scaled_by(lambda: SCALE), lambda value: globals().update(SCALE=value)


def a_cell(model):
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    return scaled_by(lambda: scale), change


def a_nested_entry(model):
    config = {"loss": {"scales": [1.0]}}
    scales = config["loss"]["scales"]
    return scaled_by(lambda: config["loss"]["scales"][0]), functools.partial(scales.__setitem__, 0)


def a_namespace(model):
    config = argparse.Namespace(scale=1.0)
    return scaled_by(lambda: config.scale), functools.partial(setattr, config, "scale")


def a_computed_name(model):
    config, index = argparse.Namespace(scale_1=1.0), 1
    return scaled_by(lambda: getattr(config, f"scale_{index}")), functools.partial(setattr, config, "scale_1")


def a_slot_behind_a_property(model):
    class Config:
        __slots__ = ("_scale",)
        scale = property(lambda self: self._scale)

    config = Config()
    config._scale = 1.0
    return scaled_by(lambda: config.scale), functools.partial(setattr, config, "_scale")


def a_class_attribute(model):
    class Loss:
        scale = 1.0

        @torch.enable_grad()
        def __call__(self, model, x, y):
            return cross_entropy(model, x * self.scale, y)

    return Loss(), functools.partial(setattr, Loss, "scale")


def a_partials_keyword(model):
    config = {"scale": 1.0}
    loss_fn = functools.partial(lambda model, x, y, config: cross_entropy(model, x * config["scale"], y), config=config)
    return loss_fn, functools.partial(config.__setitem__, "scale")


def an_array(model):
    scales = numpy.ones(2)
    return scaled_by(lambda: float(scales[0])), scales.fill


def a_layers_setting(model):
    model[1] = nn.LeakyReLU(1.0)
    return cross_entropy, functools.partial(setattr, model[1], "negative_slope")


def a_captured_tensor(model):
    scale = torch.ones(5)
    return scaled_by(lambda: scale), scale.data.fill_


def a_tensor_read_on_the_host(model):
    scale = torch.tensor(1.0)
    return scaled_by(lambda: (scale * 2).item()), scale.fill_


def a_replaced_tensor(model):
    choices = {1.0: torch.ones(5), 2.0: torch.zeros(5)}
    model.scale = choices[1.0]
    return scaled_by(lambda: model.scale), lambda value: setattr(model, "scale", choices[value])


def distilling(teacher):
    def loss_fn(model, x, y):
        with torch.no_grad():
            target = teacher(x)
        return cross_entropy(model, x, y) + F.mse_loss(model(x), target)

    return loss_fn


def a_teachers_weight(model):
    teacher = mlp()
    nn.init.ones_(teacher[2].bias)
    return distilling(teacher), teacher[2].bias.data.fill_


def a_teachers_mode(model):
    teacher = with_batch_norm().eval()
    return distilling(teacher), lambda value: teacher.train(value != 1)


def a_teachers_layer(model):
    teacher = mlp()
    choices = {1.0: teacher[1], 2.0: nn.ReLU()}
    return distilling(teacher), lambda value: teacher.__setitem__(1, choices[value])


def hook_setter(register):
    handles = []
    return lambda value: handles.pop().remove() if value == 1 else handles.append(register(lambda *args: args[2] * 2))


def a_forward_hook(model):
    return cross_entropy, hook_setter(model[0].register_forward_hook)


def a_hook_on_all_modules(model):
    return cross_entropy, hook_setter(nn.modules.module.register_module_forward_hook)


def a_patched_forward(model):
    layer = model[1]
    return cross_entropy, lambda value: delattr(layer, "forward") if value == 1 else setattr(layer, "forward", abs)


CASES = {
    a_global: "`SCALE`",
    a_cell: "`scale`",
    a_nested_entry: "`config`",
    a_namespace: "`config.scale`",
    a_computed_name: "`config.scale_1`",
    a_slot_behind_a_property: "`config._scale`",
    a_class_attribute: "`Loss.scale`",
    a_partials_keyword: "`loss_fn.keywords`",
    an_array: "`scales`",
    a_layers_setting: "`model.1.negative_slope`",
    a_captured_tensor: "the tensor `scale`",
    a_tensor_read_on_the_host: "the tensor `scale`",
    a_replaced_tensor: "`model.scale`",
    a_teachers_weight: "the tensor `teacher.2.bias`",
    a_teachers_mode: "`teacher.*training`",
    a_teachers_layer: "`teacher._modules`",
    a_forward_hook: "`model.0._forward_hooks`",
    a_hook_on_all_modules: "`_global_forward_hooks`",
    a_patched_forward: "`model.1.forward`",
}


@pytest.mark.parametrize("build", [train_step, eval_step])
@pytest.mark.parametrize("case", CASES)
def test_a_change_is_refused_until_it_is_undone(case, build):
    model, args = mlp(), batch()
    loss_fn, change = case(model)
    step = build(model, loss_fn=loss_fn)
    step(*args)
    change(2.0)
    try:
        with pytest.raises(StepError, match=f"{CASES[case]} has changed"):
            step(*args)
    finally:
        change(1.0)
    expected = loss_fn(model, *args).detach()
    assert_close(step(*args).loss, expected, TOLERANCE)


def test_a_change_inside_a_window_is_refused_and_reloading_applies_it():
    loss_fn, change = a_cell(None)
    pair = Pair(optimizer=adamw, loss_fn=loss_fn, accumulate=2)
    pair.train(batches(2))
    change(2.0)
    with pytest.raises(StepError, match=r"load_state_dict\(step.state_dict\(\)\)"):
        pair.step(*batch())
    pair.step.load_state_dict(pair.step.state_dict())
    pair.train(batches(4))
    pair.check()


@dataclasses.dataclass
class Trainer:
    scale: float = 0.5
    updates: int = 0
    traces: int = 0
    log: list = dataclasses.field(default_factory=list)

    def loss_fn(self, model, x, y):
        self.traces += 1
        self.log.append(len(x))
        return cross_entropy(model, x * self.scale, y)


def test_what_the_loss_does_not_read_may_change():
    trainer = Trainer()
    pair = Pair(loss_fn=trainer.loss_fn)
    for args in batches(4):
        pair.train([args])
        trainer.updates, trainer.scale = trainer.updates + 1, float("0.5")
        pair.model.epoch = trainer.updates
    pair.check()


def test_results_that_hooks_and_the_model_keep_may_change():
    kept = {}

    def loss_fn(model, x, y):
        with model[1].register_forward_hook(lambda module, args, output: kept.update(hidden=output)):
            model.logits = model(x)
        return F.cross_entropy(model.logits, y) + kept["hidden"].square().mean()

    pair = Pair(loss_fn=loss_fn)
    for args in batches(3):
        pair.train([args])
        loss_fn(pair.model, *args)
    pair.check()


def test_a_teacher_outside_the_model_is_a_constant():
    pair = Pair(loss_fn=distilling(with_batch_norm().eval()))
    pair.train(batches(3))
    pair.check()


def test_a_frozen_teacher_inside_the_model_may_be_edited():
    pair = Pair(
        lambda: nn.ModuleDict({"student": mlp(), "teacher": mlp().requires_grad_(False)}),
        lambda model: adamw(model["student"]),
        lambda model, x, y: distilling(model["teacher"])(model["student"], x, y),
    )
    for args in batches(4):
        pair.train([args])
        for model in (pair.model, pair.twin):
            for follower, leader in zip(model["teacher"].parameters(), model["student"].parameters()):
                follower.data.lerp_(leader.data, 0.5)
    pair.check()


def test_a_captured_parameter_is_the_one_that_trains():
    pair = Pair()
    decayed = {model: list(model.parameters()) for model in (pair.model, pair.twin)}

    def loss_fn(model, x, y):
        return cross_entropy(model, x, y) + sum(param.square().sum() for param in decayed[model])

    pair.step, pair.hand.loss_fn = train_step(pair.model, loss_fn=loss_fn), loss_fn
    pair.train(batches(4))
    pair.check()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.mask = mlp(), torch.rand(5)

    def forward(self, x):
        self.mask = self.mask.to(x.device)
        return self.net(x * self.mask)


def test_a_tensor_attribute_may_move_itself_to_the_device():
    pair = Pair(Masked)
    pair.train(batches(2))
    pair.check()
    pair.model.mask = torch.rand(5)
    with pytest.raises(StepError, match=r"`model\.mask` has changed"):
        pair.step(*batch())


def anneals(model, x, y):
    model.temperature *= 0.9
    return cross_entropy(model, x / model.temperature, y)


def carries(model, x, y):
    model.centre = 0.9 * model.centre + 0.1 * x.mean(0)
    return cross_entropy(model, x - model.centre, y)


def assigns_data(model, x, y):
    model[0].bias.data = model[0].bias.data * 0.5
    return cross_entropy(model, x, y)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (anneals, r"`model\.temperature`, which the loss both changes and reads"),
        (carries, "Replacing the tensor 'centre'"),
        (assigns_data, r"Assigning to `\.data`"),
        (lambda model, x, y: cross_entropy(model, x - model.centre.add_(x.mean(0)), y), "no parameter or buffer"),
        (distilling(with_batch_norm()), "eval mode"),
        (scaled_by(random.random), "random draw"),
        (scaled_by(numpy.random.random), "random draw"),
        (scaled_by(lambda: torch.rand(5, device="cpu")), "random draw"),
    ],
)
def test_what_would_happen_only_once_is_refused(loss_fn, message):
    model = mlp()
    model.temperature, model.centre = 2.0, torch.zeros(5)
    with pytest.raises(StepError, match=message):
        train_step(model, loss_fn=loss_fn)(*batch())
    assert_close((model.temperature, model.centre), (2.0, torch.zeros(5)))


def test_a_profiler_goes_on_after_the_trace():
    def afterwards():
        pass

    before = sys.getprofile()
    with cProfile.Profile() as profile:
        train_step(mlp())(*batch())
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]
    assert sys.getprofile() is before
