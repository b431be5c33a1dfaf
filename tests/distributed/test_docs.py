import pytest

from ..harness import assert_identical, batches, mlp, sgd
from ..test_docs import examples, names_a_reader_has
from .ranks import mine, on_both, whole_state, wrap


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_pages_examples_keep_the_ranks_equal(kind, tmp_path):
    wrapping, padding, by_rank, sharded = examples("docs/distributed.md")
    names = {**names_a_reader_has(), "train_loader": batches(mine((5, 7))), "folder": tmp_path}
    if kind == "fsdp":
        model = wrap(kind, mlp())
        names.update(model=model, optimizer=sgd(model))
    for example in (wrapping, padding, by_rank) if kind == "ddp" else (padding, sharded):
        exec(example, names)
    assert names["optimizer"].state
    assert_identical(*on_both(whole_state(names["model"], names["optimizer"])))
