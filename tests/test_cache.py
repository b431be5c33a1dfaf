"""A damaged compile cache heals. Each run is a process of its own, since the fault can kill it."""

import os
import subprocess
import sys

SCRIPT = """
import os, pathlib, shutil, sys, torch, stepfn

for width in sys.argv[1:]:
    if width == "empty":
        for folder in pathlib.Path(os.environ["TMPDIR"]).glob("torchinductor*"):
            shutil.rmtree(folder)
        continue
    model, x = torch.nn.Linear(4, int(width)), torch.ones(3, 4)
    step = stepfn.make_eval_step(model, loss_fn=lambda model, x: model(x).exp().mean(), compile=True)
    torch.testing.assert_close(step(x).loss, model(x).exp().mean())
    assert "Not compiled" not in step.explain(), step.explain()
"""


def test_an_emptied_cache_and_a_truncated_library_heal(cpu, tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torchinductor")}
    subprocess.run([sys.executable, "-c", SCRIPT, "5", "empty", "7"], env=environment, check=True)
    (library,) = tmp_path.glob("*/*/*.main.so")
    os.truncate(library, library.stat().st_size // 4)
    subprocess.run([sys.executable, "-c", SCRIPT, "7"], env=environment, check=True)
