"""`nox` checks everything. Each session installs what it needs into an environment of its own."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import nox

nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "uv"  # it downloads a Python that the machine lacks
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile torch's source again
if shutil.which("pyenv"):  # it hides the Pythons that are installed but not selected
    installed = subprocess.check_output(["pyenv", "versions", "--bare"], text=True).split()
    os.environ["PYENV_VERSION"] = ":".join(reversed(installed))

ROOT = Path(__file__).resolve().parent
PYTHON = (ROOT / ".python-version").read_text().strip()
XLA_PYTHON = ">=3.12,!=3.13.0,<3.14"  # torch_xla ends at 3.13, and 3.13.0 cannot capture a loss
IPU_PYTHON = "3.8"  # the only one that PopTorch is built for
QUICK_NOTEBOOKS = ["notebooks/quick_start.ipynb", "notebooks/unit_testing.ipynb"]
ABOUT_GENERATED_CODE = [f"tests/contract/test_{name}.py" for name in ("kernels", "products", "shortcuts", "composing")]
FIRST_CASES = "--cases=first"
XLA_NOTEBOOK = "notebooks/xla.ipynb"


@nox.session(python=PYTHON)
def cpu(session):
    """Lint, types, the tests and the quick notebooks, on the newest torch."""
    session.install("-e", ".[demo,test,lint,ecosystem,notebooks]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "stepfn", "tests/typed_script.py")
    session.run("pytest", "--cases=all", *session.posargs, env={"STEPFN_REQUIRE_ECOSYSTEM": "1"})
    session.run("pytest", FIRST_CASES, *ABOUT_GENERATED_CODE, "--all-kernels", "-m", "not kernels", *session.posargs)
    session.run("python", "-m", "tests.sweep", "--graphs=30")
    session.run("python", "notebooks/run.py", *QUICK_NOTEBOOKS)


@nox.session(python=PYTHON)
def cuda(session):
    """torch's real CUDA host code, Inductor and Triton, on a driver that runs no kernels and counts the launches."""
    session.install("-e", ".[test]")
    session.run("python", "-m", "tests.null_cuda", "-m", "pytest", FIRST_CASES, "-k", "cuda", *session.posargs)


@nox.session(python=PYTHON)
def accelerators(session):
    """The contract suite, with values, on a device registered from Python and on a stand-in for TorchTPU."""
    session.install("-e", ".[test]")
    # These files are about capturing and checking, which is the same on both devices.
    once = [f"--ignore=tests/contract/test_{name}.py" for name in ("capture", "check", "python_state")]
    session.run("pytest", FIRST_CASES, *once, *session.posargs, env={"STEPFN_STAND_IN": "toy"})
    session.run("pytest", FIRST_CASES, *session.posargs, env={"STEPFN_STAND_IN": "tpu"})


@nox.session(python=XLA_PYTHON)
def xla(session):
    """On torch 2.9, the oldest that compiles: real torch_xla's CPU device, two ranks, and the CPU's generated code."""
    session.install("-e", ".[xla,test]")
    selected = "(xla or kernels or shortcuts) and not distributed"
    session.run("pytest", FIRST_CASES, "-k", selected, *session.posargs, env={"PJRT_DEVICE": "CPU"})
    session.run("pytest", "tests/distributed", *session.posargs, env={"PJRT_DEVICE": "CPU"})


@nox.session(python=IPU_PYTHON)
def ipu(session):
    """The eager contract suite and the IPU tests, on the only Python and torch that PopTorch accepts."""
    session.install("torch==2.0.1", "numpy<2", "-e", ".[test]")
    session.run("pytest", FIRST_CASES, *session.posargs)


@nox.session(python=IPU_PYTHON, default=False)
def poptorch(session):
    """`nox -s poptorch -- CHECKOUT`: the IPU tests on PopTorch's own Python package, with its native module stubbed."""
    checkout = Path(session.invoked_from, *session.posargs[:1]).resolve()
    if not session.posargs or not (checkout / "python/_poplar_executor.py").is_file():
        session.error("Give the path of a checkout of graphcore/poptorch, sdk-release-3.4: nox -s poptorch -- PATH")
    session.install("torch==2.0.1", "numpy<2", "setuptools", "tqdm", "-e", ".[test]")
    session.run("pytest", "tests/ipu", *session.posargs[1:], env={"POPTORCH_CHECKOUT": str(checkout)})


@nox.session(python=PYTHON, tags=["notebooks"], default=False)
def notebooks(session):
    """Run the notebooks that need no XLA, and save them with their outputs. `nox -t notebooks` runs them all."""
    session.install("-e", ".[notebooks]")
    paths = sorted(set(Path("notebooks").glob("*.ipynb")) - {Path(XLA_NOTEBOOK)})
    session.run("python", "notebooks/run.py", "--save", *(session.posargs or paths))


@nox.session(python=XLA_PYTHON, tags=["notebooks"], default=False)
def notebooks_xla(session):
    """Run the XLA notebook on torch_xla's CPU device, and save it with its outputs."""
    session.install("-e", ".[xla,notebooks]")
    session.run("python", "notebooks/run.py", "--save", XLA_NOTEBOOK, env={"PJRT_DEVICE": "CPU"})


@nox.session(python=PYTHON, default=False)
@nox.parametrize("source", ["wheel", "sdist", "git"], ids=["wheel", "sdist", "git"])
def package(session, source):
    """What a new user does, outside the checkout: install, run the demo, and type-check and run a script."""

    def python(*args):
        # With PYTHONPATH set, the checkout could stand in for a file that the package lacks.
        session.run("python", *args, env={"PYTHONPATH": None, "MYPYPATH": None})

    with tempfile.TemporaryDirectory() as home, session.chdir(home):
        url = f"git+{ROOT.as_uri()}"
        if source != "git":
            session.run("uv", "build", f"--{source}", "--out-dir", "dist", ROOT, external=True)
            url = next(Path(home, "dist").glob("stepfn-*")).as_uri()
        session.install(f"stepfn @ {url}")
        python("-c", "import stepfn")
        session.install(f"stepfn[demo] @ {url}", "mypy")
        python("-m", "stepfn", "demo")
        script = shutil.copy(ROOT / "tests/typed_script.py", home)
        python("-m", "mypy", "--strict", script)
        python(script)
