"""`nox` checks everything. Each session installs what it needs into an environment of its own."""

from pathlib import Path

import nox

nox.options.sessions = ["cpu", "xla", "ipu"]
nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "venv"  # virtualenv no longer makes Python 3.8 environments


@nox.session
def cpu(session):
    """Lint, types, the tests and the demo. `nox -s cpu -- --all-kernels` generates real code in every test."""
    session.install("torch==2.13.0", "-e", ".[demo,test,lint]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict", "stepfn")
    session.run("pytest", *session.posargs)


@nox.session(python="3.11")
def xla(session):
    """The contract suite and XLA's own tests, on real torch_xla and its CPU device."""
    session.install("-e", ".[xla,test]")
    session.run("pytest", "-k", "xla", *session.posargs, env={"PJRT_DEVICE": "CPU"})


@nox.session(python="3.8")
def ipu(session):
    """The eager contract suite and the IPU tests, on the only Python and torch that PopTorch accepts."""
    session.install("torch==2.0.1", "numpy<2", "-e", ".[test]")
    session.run("pytest", *session.posargs)


@nox.session
@nox.parametrize("torch", ["torch==2.9.0", "torch==2.13.0", "torch"], ids=["2.9", "2.13", "newest"])
def versions(session, torch):
    """The contract suite on the oldest, the pinned and the newest torch that compile."""
    session.install(torch, "-e", ".[test]")
    session.run("pytest", "tests/contract", *session.posargs)


@nox.session
def notebooks(session):
    """Run the notebooks, and save them with their outputs."""
    session.install("torch==2.13.0", "-e", ".[demo]", "matplotlib", "nbclient", "ipykernel")
    session.run("jupyter", "execute", "--inplace", *sorted(Path("notebooks").glob("*.ipynb")))
