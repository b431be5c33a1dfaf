"""Each example in docs/recipes.md, against the loop that it replaces."""

import copy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import stepfn

from .harness import HandLoop, assert_close, batches, cross_entropy, mlp, seed, state_of
from .test_docs import example_with
from .test_ecosystem import VOCABULARY, library, pytestmark, tiny_llama  # noqa: F401


def run(text, **given):
    """The example's names afterwards. It and the loop after it start from the same random streams."""
    names = {"copy": copy, "torch": torch, "F": F, "stepfn": stepfn, **given}
    restart()
    exec(example_with("docs/recipes.md", text), names)
    restart()
    for step in (value for value in names.values() if isinstance(value, (stepfn.TrainStep, stepfn.PredictStep))):
        assert repr(step).endswith(": compiled"), step.explain()
    return names


def restart():
    seed(1)
    np.random.seed(1)


def with_a_twin(model):
    return model, copy.deepcopy(model)


def padded_texts(count):
    texts = [torch.randint(VOCABULARY, (2, 6)) for _ in range(count)]
    ends = [torch.randint(2, 7, (2, 1)) for _ in texts]
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(6) >= end, -100)} for x, end in zip(texts, ends)]


def text_loop(model, optimizer, **options):
    def tokens(batch):
        return (batch["labels"][:, 1:] != -100).sum()

    return HandLoop(
        model, optimizer, lambda model, batch: model(**batch).loss, count_fn=tokens, accumulate=2, **options
    )


def test_a_language_model():
    (model, twin), loader = with_a_twin(tiny_llama()), padded_texts(15)
    names = run("loss_per_token", model=model, loader=loader)
    optimizer = torch.optim.AdamW(twin.parameters(), 3e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
    hand, total, remaining = text_loop(twin, optimizer, scheduler=warm_up, clip_norm=1.0), 0, iter(loader)
    for hand.accumulate in (2, 2, 3, 3, 4, 1):
        total += sum(hand(batch) * hand.count_fn(batch) for _, batch in zip(range(hand.accumulate), remaining))
    assert_close(state_of(model), state_of(twin), 1e-4)
    assert_close(names["loss_per_token"], total / sum(map(hand.count_fn, loader)))
    assert "recompiled" not in names["step"].explain()


def test_a_timm_classifier():
    timm = library("timm")
    model, twin = with_a_twin(timm.models.MlpMixer(4, 8, 3, 4, num_blocks=1, embed_dim=8))
    loader = [(torch.randn(4, 3, 8, 8), torch.randint(4, (4,))) for _ in range(6)]
    names = run("Mixup", model=model, loader=loader)
    optimizer, averaged = torch.optim.SGD(twin.parameters(), 0.05, momentum=0.9), copy.deepcopy(twin)
    scheduler = timm.scheduler.CosineLRScheduler(optimizer, t_initial=6, t_in_epochs=False)
    for index, (images, labels) in enumerate(loader):
        cross_entropy(twin, *names["mixup"](images.clone(), labels)).backward()
        library("timm.utils").adaptive_clip_grad(list(twin.parameters()), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step_update(index + 1)
        for own, new in zip(averaged.parameters(), twin.parameters()):
            own.data += (new.data - own.data) * 9 / (10 + index)
    assert_close(state_of(model), state_of(twin))
    assert_close(state_of(names["averaged"]), state_of(averaged))
    assert_close(names["guesses"], [averaged(images).argmax(1) for images, _ in loader])


def test_lora(tmp_path):
    peft, path = library("peft"), Path(tmp_path, "adapter.pt")
    (model, twin), loader = with_a_twin(tiny_llama()), padded_texts(6)
    names = run("get_peft_model", model=model, loader=loader, path=path)
    twin = peft.get_peft_model(twin, names["model"].peft_config["default"])
    hand = text_loop(twin, torch.optim.AdamW([param for param in twin.parameters() if param.requires_grad], 1e-2))
    for batch in loader:
        hand(batch)
    saved = torch.load(path, weights_only=True)["model"]
    assert_close(saved, {name: param for name, param in twin.named_parameters() if "lora" in name}, 1e-4)


def test_a_gan():
    def network(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs, bias=outputs > 1))

    (generator, critic), twins = with_a_twin(nn.ModuleList([network(2, 5), network(5, 1)]))
    loader = [x for x, _ in batches(5)]
    names = run("critic_loss", generator=generator, critic=critic, loader=loader, noise_size=2)
    names["generator"], names["critic"] = twins
    optimizers = [torch.optim.RMSprop(twin.parameters(), 1e-3) for twin in twins]

    def train(place, loss):
        optimizers[place].zero_grad()
        loss.backward()
        optimizers[place].step()

    for real in loader:
        train(1, names["critic_loss"](twins[1], real, torch.randn(8, 2), torch.rand(8, 1)))
        train(0, names["generator_loss"](twins[0], torch.randn(8, 2)))
    assert_close(state_of(nn.ModuleList([generator, critic])), state_of(twins))


def test_dqn():
    model, twin = with_a_twin(mlp())
    loader = [(x, y, torch.randn(8), x.flip(0), y == 0) for x, y in batches(6)]
    names = run("temporal_difference", model=model, loader=loader)
    ours, names["target"] = names["target"], copy.deepcopy(twin).requires_grad_(False)
    optimizer = torch.optim.AdamW(twin.parameters(), 1e-2)
    for transitions in loader:
        optimizer.zero_grad()
        names["temporal_difference"](twin, *transitions).backward()
        nn.utils.clip_grad_value_(twin.parameters(), 0.1)
        optimizer.step()
        for own, new in zip(names["target"].parameters(), twin.parameters()):
            own.copy_(0.995 * own + 0.005 * new.detach())
    assert_close([state_of(model), state_of(ours)], [state_of(twin), state_of(names["target"])], 1e-6)


def test_a_schedule_free_optimizer():
    schedulefree, (model, twin) = library("schedulefree"), with_a_twin(mlp())
    loader, val_loader = batches(6), batches(1)
    names = run("ScheduleFree", model=model, loader=loader, val_loader=val_loader, loss_fn=cross_entropy)
    hand = HandLoop(
        twin, schedulefree.AdamWScheduleFree(twin.parameters(), 1e-2, warmup_steps=2), cross_entropy, None, 2
    )
    for _ in range(3):
        hand.optimizer.train()
        for args in loader:
            hand(*args)
        hand.optimizer.eval()
    assert_close(state_of(model), state_of(twin))
    assert_close(names["val_loss"], cross_entropy(twin, *val_loader[0]))
