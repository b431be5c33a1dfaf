"""The code in the docs runs, and does what the text says."""

import copy
import json
import re
from pathlib import Path

import optree
import pytest
import torch

import stepfn

from .harness import (
    CAN_COMPILE,
    CAPTURES_OPTREE,
    HandLoop,
    adamw,
    assert_close,
    assert_identical,
    assert_wholly_compiled,
    batch,
    batches,
    cross_entropy,
    mlp,
    seed,
    sgd,
    state_of,
)

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def example_with(page, text):
    (example,) = (example for example in examples(page) if text in example)
    return example


def names_a_reader_has():
    model = mlp()
    modules = {
        "copy": copy,
        "torch": torch,
        "optree": optree,
        "stepfn": stepfn,
        "make_train_step": stepfn.make_train_step,
    }
    loaders = {"train_loader": batches(6), "val_loader": batches(2)}
    return {**modules, **loaders, "model": model, "optimizer": sgd(model), "loss_fn": cross_entropy}


def test_the_readmes_loop_stops_with_the_best_weights():
    names = names_a_reader_has()
    exec(examples("README.md")[0], names)
    assert names["stopper"].should_stop
    evaluate = stepfn.make_eval_step(names["model"], loss_fn=cross_entropy)
    assert_close(stepfn.mean_loss(evaluate(*args) for args in names["val_loader"]), names["stopper"].best)


@pytest.fixture
def rules_page():
    names = names_a_reader_has()
    for example in examples("docs/rules.md"):
        exec(example, names)
        if "step" in names:
            before = names["model"][0].weight.clone()
            names.pop("step")(*batch())
            assert not torch.equal(names["model"][0].weight, before)
    return names


def test_centralised_updates_keep_each_rows_mean(setup, rules_page):
    model = mlp()
    before = model[0].weight.detach().clone()
    step = setup.train_step(model, sgd(model), grad_rule=rules_page["centralise"])
    for args in batches(5):
        step(*args)
    assert_close(model[0].weight.detach().mean(1), before.mean(1))
    assert not torch.allclose(model[0].weight.cpu(), before)
    assert "Not compiled" not in step.explain()


def test_extragradient_takes_the_gradient_a_step_ahead(setup, rules_page):
    model = mlp()
    step = setup.train_step(model, torch.optim.SGD(model.parameters(), 1.0), grad_rule=rules_page["extragradient"])
    for args in batches(5):
        before, ahead = (copy.deepcopy(model).cpu() for _ in range(2))
        cross_entropy(ahead, *args).backward()
        torch.optim.SGD(ahead.parameters(), 0.1).step()
        (grad,) = torch.autograd.grad(cross_entropy(ahead, *args), ahead[0].weight)
        step(*args)
        assert_close(model[0].weight, before[0].weight - grad)
    assert not CAPTURES_OPTREE or "Not compiled" not in step.explain()


@pytest.mark.parametrize("page", ["resuming", "testing", "migrating"])
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    code = examples(f"docs/{page}.md")
    assert code
    if not CAN_COMPILE and any("compile=True" in example for example in code):
        pytest.skip("compiling needs torch 2.9")
    names = {**names_a_reader_has(), "path": tmp_path / "run.pt"}
    for example in code:
        exec(example, names)
    assert isinstance(names["step"], stepfn.TrainStep)


def test_the_resuming_example_writes_a_state_that_another_step_takes(tmp_path):
    names = {**names_a_reader_has(), "path": tmp_path / "run.pt"}
    exec(examples("docs/resuming.md")[0], names)
    model = mlp()
    stepfn.make_train_step(model, sgd(model)).load_state_dict(torch.load(names["path"], weights_only=True))
    assert_identical(state_of(model), state_of(names["model"]))


def migrated(text):
    """What the migration example with `text` leaves behind, and a copy of its model from before."""
    names = names_a_reader_has()
    twin = copy.deepcopy(names["model"])
    exec(example_with("docs/migrating.md", text), names)
    return names, twin


def test_the_port_from_lightning_flushes_and_schedules_by_epoch():
    names, twin = migrated("per_epoch")
    hand = HandLoop(twin, adamw(twin), cross_entropy, accumulate=4, clip_norm=1.0)
    for _ in range(3):
        for args in names["train_loader"]:
            hand(*args)
        hand.flush()
        hand.optimizer.param_groups[0]["lr"] /= 2
    assert_close(state_of(names["model"]), state_of(twin))
    assert len(names["head_norms"]) == 6


def test_the_port_from_accelerate_schedules_by_update():
    names, twin = migrated("LinearLR")
    optimizer = sgd(twin)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=3)
    hand = HandLoop(twin, optimizer, cross_entropy, scheduler, accumulate=2, clip_norm=1.0)
    for args in names["train_loader"]:
        hand(*args)
    assert_close(state_of(names["model"]), state_of(twin))
    assert len(names["norms"]) == 3


def test_the_port_from_ignite_logs_every_fourth_loss():
    names, twin = migrated("criterion")
    hand = HandLoop(twin, sgd(twin), cross_entropy, accumulate=2)
    losses = [hand(*args).item() for args in names["train_loader"] * 2]
    assert_close(names["logged"], losses[3::4])


def test_the_checkpointing_loop_ends_the_same_after_an_interruption(tmp_path):
    def run(example, file):
        seed(0)
        names = {**names_a_reader_has(), "path": tmp_path / file}
        exec(example, names)
        return names

    example = example_with("docs/migrating.md", "path.exists()")
    unbroken = run(example, "unbroken.pt")
    assert run(example.replace("epoch < 100", "epoch < 2"), "broken.pt")["epoch"] == 2
    resumed = run(example, "broken.pt")
    assert resumed["saved"]["epoch"] == 2 < resumed["epoch"] == unbroken["epoch"]
    assert_identical(state_of(resumed["model"]), state_of(unbroken["model"]))


def test_averaging_keeps_one_graph():
    names, averaged = migrated("stepfn.ema")
    twin = copy.deepcopy(averaged)
    hand = HandLoop(twin, sgd(twin), cross_entropy)
    for args in names["train_loader"]:
        hand(*args)
        for own, new in zip(averaged.parameters(), twin.parameters()):
            own.data = 0.99 * own.data + 0.01 * new.data
    assert_close(state_of(names["averaged"]), state_of(averaged), 1e-7)
    if CAN_COMPILE:
        assert_wholly_compiled(names["step"])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_saved_from_one_clean_run(path):
    cells = [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = "".join(line for item in outputs for line in item.get("text") or item["data"]["text/plain"])
    assert not re.findall(r"(?<!\w)/\w+/\S+|\d s\b|it/s", text), "paths and timings belong to one machine"
