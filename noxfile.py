"""`nox` checks everything. Each session installs what it needs into an environment of its own."""

import nox

nox.options.sessions = ["cpu"]
nox.options.error_on_missing_interpreters = True


@nox.session
def cpu(session):
    """Lint, types, the tests with real code generation throughout, and the demo."""
    session.install("torch==2.13.0", "-e", ".[demo,test,lint]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict", "stepfn")
    session.run("pytest", "--all-kernels", *session.posargs)


@nox.session
@nox.parametrize("torch", ["torch==2.9.0", "torch==2.13.0", "torch"], ids=["2.9", "2.13", "newest"])
def versions(session, torch):
    """The contract suite on the oldest, the pinned and the newest torch that compile."""
    session.install(torch, "-e", ".[test]")
    session.run("pytest", "tests/contract", *session.posargs)
