"""When a step starts to compile. The choice depends on the calls so far, never on a clock."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Union

import torch

from stepfn.core.errors import cannot_compile, check_choice, first_line
from stepfn.parts.backend import Backend
from stepfn.parts.losses import Forward
from stepfn.parts.replicas import Replicas
from stepfn.parts.report import Report

if TYPE_CHECKING:
    from stepfn.compiler.captured import Captured

CompileMode = Union[bool, Literal["auto"]]

EAGER_CALLS = 2
OLDEST_TORCH = (2, 9)


def check_compile(compile: object) -> None:
    check_choice("compile", compile, ("auto", True, False))


class Compilation:
    def __init__(self, mode: CompileMode, forward: Forward, backend: Backend, replicas: Replicas | None) -> None:
        if mode is True and replicas is not None and replicas.loss_obstacle is not None:
            raise cannot_compile(replicas.loss_obstacle)
        self.report = Report()
        self.captured: Captured | None = None
        self._eager_update: Captured | None = None
        self.calls = 0
        self._required = mode is True
        self._wanted = mode is not False
        self._forward = forward
        self._backend = backend
        self._replicas = replicas

    def next_call(self) -> Captured | None:
        """Count a call, and return the compiler if that call may use it."""
        self.calls += 1
        if self._wanted and self.captured is None and (self._required or self.calls > EAGER_CALLS):
            with self.report.busy():
                self._start()
        return self.captured

    def resume_at(self, calls: int) -> None:
        self.calls = calls
        if calls < EAGER_CALLS and not self._required:
            self.captured = None

    def for_update(self) -> Captured | None:
        """The compiler for an update on its own, which some backends need even when they run eagerly."""
        if self.captured is None and self._eager_update is None:
            compiler = self._backend.eager_update_compiler()
            if compiler is not None:
                from stepfn.compiler.captured import Captured

                self._eager_update = Captured(
                    self._forward, self._backend, compiler, Report(quiet=True), required=False
                )
        return self.captured or self._eager_update

    def status(self) -> str:
        if self._wanted and self.captured is None:
            return f"compiles at call {1 if self._required else EAGER_CALLS + 1}"
        return self.report.summary()

    def release(self) -> None:
        self.captured, self._eager_update, self._wanted = None, None, False

    def _start(self) -> None:
        try:
            if torch.__version__ < OLDEST_TORCH:  # type: ignore[operator]
                raise RuntimeError(f"compiling needs torch 2.9 or later, and this is {torch.__version__}")
            from stepfn.compiler.captured import Captured

            compiler = self._backend.graph_compiler()
            self.captured = Captured(
                self._forward, self._backend, compiler, self.report, self._required, self._replicas
            )
        except Exception as error:  # a missing compiler, or a torch whose private names have moved
            if self._required:
                raise cannot_compile(first_line(error)) from error
            self._wanted = False
            self.report.decline("the step", first_line(error))
