"""What the IPU's train and eval steps share: taking in a call, compiling at the first, closing."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ..backends.graphcore import Ipu
from ..core.batches import Batch
from ..parts.losses import Forward
from ..parts.report import Report
from ..steps.base import Step
from ..steps.compilation import CompileMode
from .inputs import Outline, Shard, check_outline, outline_of, snapshot, with_tensors
from .mirror import Mirror
from .options import step_options
from .program import Program
from .sdk import import_poptorch


class IpuStep(Step):
    def __init__(self, forward: Forward, backend: Ipu, compile: CompileMode, accumulate: int | None) -> None:
        self._poptorch = import_poptorch()
        self._options = step_options(self._poptorch, backend.options, accumulate)
        self._replicas: int = self._options.replication_factor
        details = "" if accumulate is None else f", accumulate={accumulate}"
        super().__init__(forward, backend, compile, f"{details}, replicas={self._replicas}")
        self._first_parameter = None  # asking for its device on every call would download the weights
        self._forward = forward
        self._shards_per_run = (accumulate or 1) * self._replicas
        self._outline: Outline | None = None
        self._program: Program | None = None
        self._close_program: Callable[[], Any] = lambda: None
        self._report = Report(quiet=True)  # PopTorch shows its own progress

    def close(self) -> None:
        """Free the device, and give the model its final weights and its classes back."""
        super().close()
        self._release()

    def _status(self) -> list[str]:
        return ["compiles at the next call" if self._program is None else "compiled", *self._report.lines()]

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Batch, Outline]:
        outline = outline_of(Batch(args, kwargs))
        if self._outline is not None:
            check_outline(self._outline, outline)
        return snapshot(Batch(args, kwargs), self._forward.precision), outline

    def _compile(self, batch: Batch, shard: Shard, outline: Outline, mirror: Mirror | None) -> Program:
        program = Program(self._poptorch, self._options, self._forward, with_tensors(batch, shard.tensors), mirror)
        cause = "a state was loaded" if self._report.compiled else None
        with self._report.compiling("the whole step with PopTorch", cause):
            program.compile([shard] * self._shards_per_run)
        # An executor that is collected unclosed takes its training with it.
        finalizer = weakref.finalize(self, program.close)
        finalizer.atexit = False
        self._program, self._outline, self._close_program = program, outline, finalizer
        return program

    def _release(self) -> None:
        self._program = None
        self._close_program()
