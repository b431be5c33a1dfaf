"""What a step has compiled and what it has not, for `explain` and for the log."""

from __future__ import annotations

import contextlib
import gc
import logging
import threading
import time
from typing import Iterator

logger = logging.getLogger("stepfn")

SECONDS_BEFORE_NOTICE = 3.0
NEVER = 2**30


class Report:
    def __init__(self, quiet: bool = False) -> None:
        self._log = (lambda *_: None) if quiet else logger.log
        self.compiled: list[str] = []
        self._declined: dict[str, str] = {}
        self._remarks: dict[str, None] = {}
        self._busy = False

    def remark(self, text: str) -> None:
        self._remarks[text] = None

    def decline(self, part: str, reason: str) -> None:
        """Say that `part` runs eagerly, once for each reason."""
        if reason not in self._declined:
            self._declined[reason] = part
            self._log(logging.WARNING, "stepfn is not compiling %s: %s", part, reason)

    @contextlib.contextmanager
    def compiling(self, part: str, cause: str | None) -> Iterator[None]:
        start = time.perf_counter()
        with self.busy():
            yield
        recompiled = f"; recompiled because {cause}" if cause else ""
        self.compiled.append(f"Compiled {part} in {time.perf_counter() - start:.1f} s{recompiled}")
        self._log(logging.INFO, "%s", self.compiled[-1])

    def lines(self) -> list[str]:
        declined = [f"Not compiled: {part}, because {reason}" for reason, part in self._declined.items()]
        return [*self.compiled, *declined, *self._remarks]

    def summary(self) -> str:
        if not self.compiled:
            return "eager"
        return "partly compiled" if self._declined else "compiled"

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Around any part of compiling."""
        # A warning, since Python shows nothing lower until logging is configured.
        message = "stepfn is compiling. This is not a hang; later calls reuse the result."
        timer = threading.Timer(SECONDS_BEFORE_NOTICE, self._log, [logging.WARNING, message])
        was_busy, self._busy = self._busy, True
        if not was_busy:
            timer.start()
        thresholds = gc.get_threshold()
        gc.set_threshold(*thresholds[:2], NEVER)  # each full collection would walk all of torch's objects
        try:
            yield
        finally:
            if thresholds[2] != NEVER:  # or it is another compile's to put back
                gc.set_threshold(*thresholds)
            timer.cancel()
            self._busy = was_busy
