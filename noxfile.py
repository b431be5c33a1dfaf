"""`nox` checks everything. Each session installs what it needs into an environment of its own."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["cpu", "xla", "ipu"]
nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "venv"  # virtualenv no longer makes Python 3.8 environments
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile torch's source again

ROOT = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"
LAZILY = "--no-compile"  # most of what is installed is never imported
QUICK_NOTEBOOKS = ["notebooks/quick_start.ipynb", "notebooks/unit_testing.ipynb"]
XLA_NOTEBOOK = "notebooks/xla.ipynb"


@nox.session
def cpu(session):
    """Lint, types, the tests and the quick notebooks. `nox -s cpu -- --all-kernels` generates code in every test."""
    session.install(LAZILY, TORCH, "-e", ".[demo,test,lint,ecosystem,notebooks]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict", "stepfn", "tests/typed_script.py")
    session.run("pytest", *session.posargs, env={"STEPFN_REQUIRE_ECOSYSTEM": "1"})
    session.run("python", "notebooks/run.py", *QUICK_NOTEBOOKS)


@nox.session(python="3.11")
def xla(session):
    """The contract suite and XLA's own tests, on real torch_xla and its CPU device."""
    session.install(LAZILY, "-e", ".[xla,test]")
    session.run("pytest", "-k", "xla", *session.posargs, env={"PJRT_DEVICE": "CPU"})


@nox.session(python="3.8")
def ipu(session):
    """The eager contract suite and the IPU tests, on the only Python and torch that PopTorch accepts."""
    session.install(LAZILY, "torch==2.0.1", "numpy<2", "-e", ".[test]")
    session.run("pytest", *session.posargs)


@nox.session
@nox.parametrize("torch", ["torch==2.9.0", TORCH, "torch"], ids=["2.9", "2.13", "newest"])
def versions(session, torch):
    """The contract suite on the oldest, the pinned and the newest torch that compile."""
    session.install(torch, "-e", ".[test]")
    session.run("pytest", "tests/contract", *session.posargs)


@nox.session(tags=["notebooks"])
def notebooks(session):
    """Run the notebooks that need no XLA, and save them with their outputs. `nox -t notebooks` runs them all."""
    session.install(TORCH, "-e", ".[notebooks]")
    paths = sorted(set(Path("notebooks").glob("*.ipynb")) - {Path(XLA_NOTEBOOK)})
    session.run("python", "notebooks/run.py", "--save", *(session.posargs or paths))


@nox.session(python="3.11", tags=["notebooks"])
def notebooks_xla(session):
    """Run the XLA notebook on torch_xla's CPU device, and save it with its outputs."""
    session.install("-e", ".[xla,notebooks]")
    session.run("python", "notebooks/run.py", "--save", XLA_NOTEBOOK, env={"PJRT_DEVICE": "CPU"})


@nox.session
@nox.parametrize("source", ["wheel", "sdist", "git"], ids=["wheel", "sdist", "git"])
def package(session, source):
    """Install a wheel, an sdist or the latest commit's git URL into a clean environment outside the checkout."""
    with tempfile.TemporaryDirectory() as home, session.chdir(home):
        url = f"git+{ROOT.as_uri()}"
        if source != "git":
            session.install("build")
            session.run("python", "-m", "build", f"--{source}", "--outdir", "dist", ROOT)
            url = next(Path(home, "dist").glob("stepfn-*")).as_uri()
        use_installed(session, url, Path(home))


def use_installed(session, url, home):
    """What a new user does: install, run the demo, and type-check and run a script."""

    def python(*args):
        # With PYTHONPATH set, the checkout could stand in for a file that the package lacks.
        session.run(home / "venv/bin/python", *args, external=True, env={"PYTHONPATH": None, "MYPYPATH": None})

    session.run("python", "-m", "venv", home / "venv")
    python("-m", "pip", "install", "--quiet", TORCH, url)  # older pips refuse `stepfn[demo] @ git+file:///...`
    python("-c", "import stepfn")
    python("-m", "pip", "install", "--quiet", "stepfn[demo]", "mypy")
    python("-m", "stepfn", "demo")
    script = shutil.copy(ROOT / "tests/typed_script.py", home)
    python("-m", "mypy", "--strict", script)
    python(script)
