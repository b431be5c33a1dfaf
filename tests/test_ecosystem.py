"""Other libraries, used as their own docs use them, with default settings, against the hand-written loop."""

import copy
import importlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel

import stepfn
from stepfn import make_eval_step, make_train_step, mean_loss

from .harness import (
    CAN_COMPILE,
    HandLoop,
    Setup,
    Twins,
    adamw,
    assert_close,
    assert_identical,
    assert_wholly_compiled,
    batches,
    compiles,
    cross_entropy,
    mlp,
    sgd,
    state_of,
    with_batch_norm,
    with_dropout,
)

pytestmark = pytest.mark.skipif(not CAN_COMPILE, reason="compiling needs torch 2.9")

DEFAULTS = Setup("cpu", "auto")
VOCABULARY = 32


def library(name):
    if os.environ.get("STEPFN_REQUIRE_ECOSYSTEM"):  # where they are meant to run, a broken install must not be a skip
        return importlib.import_module(name)
    return pytest.importorskip(name, reason="needs the extra `ecosystem`: run `nox -s cpu`")


def tiny_gpt2():
    transformers = library("transformers")
    sizes = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def tiny_sizes():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return {**sizes, "vocab_size": VOCABULARY, "max_position_embeddings": 16}


def tiny_llama():
    transformers = library("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny_sizes()))


def tiny_bert():
    transformers = library("transformers")
    return transformers.BertForSequenceClassification(transformers.BertConfig(**tiny_sizes(), num_labels=3))


def padded_text(width=8, rows=4):
    """What a tokenizer and a collator give: rows of unequal lengths, with the padding masked and unlabelled."""
    mask = torch.arange(width) < torch.randint(2, width, (rows, 1))
    tokens = torch.randint(1, VOCABULARY, (rows, width)) * mask
    fields = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return library("transformers").BatchEncoding(fields)


def predicted_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def train_text_twins(model, data, causal=True):
    """Call a step as `step(**batch)`, and check losses, logits, weights and the random stream. Returns the step."""

    def loss_fn(twin, batch):
        outputs.append(twin(**batch))
        return outputs[-1].loss

    outputs, twin, optimizer = [], copy.deepcopy(model), sgd(model)
    hand = HandLoop(twin, sgd(twin), loss_fn, None, 2, predicted_tokens if causal else lambda batch: len(batch.labels))
    step = make_train_step(model, optimizer, accumulate=2, count_fn=stepfn.count_tokens(shift=True) if causal else None)
    for batch in data:
        with torch.random.fork_rng(devices=[]):
            hand(batch)
            stream = torch.get_rng_state()
        output = step(**batch)
        assert torch.equal(torch.get_rng_state(), stream)
        assert type(output.aux) is type(outputs[-1])
        assert_close([output.loss, output.aux.logits], [outputs[-1].loss, outputs[-1].logits])
    assert_close(state_of(model, optimizer), state_of(twin, hand.optimizer))
    return step


def test_a_causal_model_with_padding_dropout_and_tied_weights():
    model = tiny_gpt2()
    step = train_text_twins(model, [padded_text() for _ in range(6)])
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_wholly_compiled(step)
    assert "recompiled" not in step.explain()


def test_a_classifier_with_batches_padded_to_their_own_widths():
    data = [padded_text(width) for width in (8, 6, 7, 9, 5, 10, 6, 11)]
    for batch in data:
        batch["labels"] = torch.randint(3, (4,))
    step = train_text_twins(tiny_bert(), data, causal=False)
    assert_wholly_compiled(step)
    assert "the shapes changed" in step.explain()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_under_the_same_dropout_masks(reentrant):
    model = tiny_gpt2()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable  # renamed
    enable({"use_reentrant": reentrant})
    step = train_text_twins(model, [padded_text() for _ in range(6)])
    assert "Compiled the update" in step.explain(), step.explain()


def test_evaluating_a_causal_model_weighs_by_token():
    model, data = tiny_llama(), [padded_text() for _ in range(4)]
    evaluate = make_eval_step(model, count_fn=stepfn.count_tokens(shift=True))
    loss = mean_loss(evaluate(**batch) for batch in data)
    assert model.training
    assert_close(loss, model.eval()(**{key: torch.cat([batch[key] for batch in data]) for key in data[0]}).loss)
    assert repr(evaluate).endswith(": compiled"), evaluate.explain()


def test_a_lora_adapter_trains_alone():
    peft = library("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(tiny_llama(), config)
    before = copy.deepcopy(model.state_dict())
    step = train_text_twins(model, [padded_text() for _ in range(6)])
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {name for name in before if "lora_" in name} != set()
    assert_wholly_compiled(step)


@pytest.mark.long
def test_a_reference_pass_without_the_adapter_under_reentrant_checkpointing():
    def model():
        base, peft = tiny_llama(), library("peft")
        enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
        enable({"use_reentrant": True})
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        adapted.enable_input_require_grads()
        return adapted

    def loss_fn(model, tokens):
        with torch.no_grad(), model.disable_adapter():
            reference = model(input_ids=tokens, labels=tokens).loss
        return -F.logsigmoid(reference - model(input_ids=tokens, labels=tokens).loss)

    twins = Twins(DEFAULTS, model, loss_fn=loss_fn, steps_down=True)
    twins.train([(padded_text().input_ids,) for _ in range(5)])
    assert "Compiled the module" in twins.step.explain(), twins.step.explain()


def test_torchmetrics_on_aux():
    def loss_fn(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits, y), logits

    torchmetrics = library("torchmetrics")
    # AUROC keeps every tensor that it is given, so it would notice one that changes later.
    kinds = [torchmetrics.Accuracy, torchmetrics.AUROC]
    ours, theirs = (torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds]) for _ in "ab")
    twins = Twins(DEFAULTS, loss_fn=loss_fn)
    for x, y in batches(6):
        theirs.update(twins.hand.model(x).detach(), y)
        (output,) = twins.train([(x, y)])
        ours.update(output.aux, y)
    assert_close(ours.compute(), theirs.compute())
    assert_wholly_compiled(twins.step)


@pytest.mark.parametrize("kind", ["swa", "ema"])
def test_weight_averaging_from_a_hook(kind):
    options = {"multi_avg_fn": torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)} if kind == "ema" else {}
    hooks = stepfn.Hooks(on_after_optimizer_step=lambda event: ours.update_parameters(event.model))
    twins = Twins(DEFAULTS, with_batch_norm, accumulate=2, hooks=hooks)
    ours, theirs = (AveragedModel(model, use_buffers=True, **options) for model in (twins.model, twins.hand.model))
    for _ in range(4):
        twins.train(batches(2))
        theirs.update_parameters(twins.hand.model)
    assert ours.n_averaged == 4
    assert_close(state_of(ours), state_of(theirs))
    assert_wholly_compiled(twins.step)


def test_tensorboard_logging_from_hooks(tmp_path):
    reader = library("tensorboard.backend.event_processing.event_accumulator").EventAccumulator(
        str(tmp_path), {"histograms": 0}
    )
    writer = library("torch.utils.tensorboard").SummaryWriter(tmp_path)

    def log_gradient(event):
        writer.add_histogram("gradient", event.model[0].weight.grad, event.window)

    def log_scalars(event):
        writer.add_scalar("loss", event.window_loss, event.window)
        writer.add_scalar("norm", event.grad_norm, event.window)

    twins = Twins(DEFAULTS, hooks=stepfn.Hooks(None, log_gradient, log_scalars))
    expected = []
    with writer:
        for window, args in enumerate(batches(5)):
            loss = cross_entropy(twins.hand.model, *args)
            grads = torch.autograd.grad(loss, list(twins.hand.model.parameters()))
            norm = torch.cat([grad.flatten() for grad in grads]).norm()
            expected.append([window, loss.item(), norm.item(), grads[0].max().item()])
            twins.train([args])
    reader.Reload()
    rows = zip(reader.Scalars("loss"), reader.Scalars("norm"), reader.Histograms("gradient"))
    assert_close([[loss.step, loss.value, norm.value, grad.histogram_value.max] for loss, norm, grad in rows], expected)


def test_a_schedule_free_optimizer_through_evaluation_and_a_resume(tmp_path):
    def schedule_free(model):
        optimizer = library("schedulefree").AdamWScheduleFree(model.parameters(), lr=0.01, warmup_steps=2)
        optimizer.train()
        return optimizer

    twins = Twins(DEFAULTS, optimizer=schedule_free, accumulate=2, clip_norm=0.5, steps_down=True)
    twins.train(batches(6))
    twins.edit(lambda model, optimizer: optimizer.eval())  # it moves the weights to their average, and back
    twins.check()
    twins.edit(lambda model, optimizer: optimizer.train())
    twins.train(batches(3))
    rest, model = batches(3), mlp()
    stepfn.save(twins.step.state_dict(), tmp_path / "step.pt")
    twins.train(rest)
    resumed = make_train_step(model, schedule_free(model), accumulate=2, loss_fn=cross_entropy, clip_norm=0.5)
    resumed.load_state_dict(torch.load(tmp_path / "step.pt", weights_only=True))
    for args in rest:
        resumed(*args)
    assert_identical(state_of(model), state_of(twins.model))
    assert [line.split(" in ")[0] for line in compiles(twins.step)] == [
        "Compiled forward and backward",
        *["Compiled the update"] * 2,
    ]
    assert "update=pieces" in twins.step.explain()


@pytest.mark.parametrize("in_place", [False, True], ids=["torch.compile", "Module.compile"])
def test_a_model_that_is_already_compiled(in_place):
    model = with_dropout()
    twin = copy.deepcopy(model)
    # The user's compiler runs the first two calls. Inductor would draw other dropout masks than the hand loop.
    given = (model.compile(backend="aot_eager") or model) if in_place else torch.compile(model, backend="aot_eager")
    optimizer, hand = adamw(given), HandLoop(twin, adamw(twin), cross_entropy)
    step = make_train_step(given, optimizer, loss_fn=cross_entropy)
    for args in batches(5):
        with torch.random.fork_rng(devices=[]):
            expected = hand(*args)
        assert_close(step(*args).loss, expected)
    assert_close(state_of(model, optimizer), state_of(twin, hand.optimizer))
    assert step.state_dict()["model"].keys() == twin.state_dict().keys()
    assert_wholly_compiled(step)
