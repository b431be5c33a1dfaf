"""What a step has compiled and what it has not, for `explain` and for the log."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from typing import Iterator

logger = logging.getLogger("stepfn")

SECONDS_BEFORE_NOTICE = 3.0
FOUND = "a check found that"
REJECTED = (
    "stepfn found that %s. This call has the eager result, and the step goes on with plainer code or eagerly; "
    "`explain()` says which."
)
_notice = threading.Lock()  # taken by the first slow compile in the process, and kept


class Report:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._log = (lambda *_: None) if quiet else logger.log
        self.compiled: list[str] = []
        self._declined: dict[str, str] = {}
        self._rejected: list[tuple[str, str]] = []

    def decline(self, part: str, reason: str) -> None:
        """Say that `part` runs eagerly, once for each reason."""
        if reason not in self._declined:
            self._declined[reason] = part
            self._log(logging.WARNING, "stepfn is not compiling %s: %s", part, reason)

    def reject(self, part: str, fault: str) -> None:
        """One warning covers all the steps down."""
        self._log(logging.INFO if self._rejected else logging.WARNING, REJECTED, fault)
        self._rejected.append((f"{FOUND} {fault}", part))

    @contextlib.contextmanager
    def compiling(self, part: str, cause: str | None) -> Iterator[None]:
        start = time.perf_counter()
        with self.busy():
            yield
        recompiled = f"; recompiled because {cause}" if cause else ""
        self.compiled.append(f"Compiled {part} in {time.perf_counter() - start:.1f} s{recompiled}")
        self._log(logging.INFO, "%s", self.compiled[-1])

    def lines(self) -> list[str]:
        declined = (*self._declined.items(), *self._rejected)
        return [*self.compiled, *(f"Not compiled: {part}, because {reason}" for reason, part in declined)]

    def summary(self) -> str:
        if not self.compiled:
            return "eager"
        return "partly compiled" if self._declined or self._rejected else "compiled"

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Around any part of compiling."""
        timer = threading.Timer(SECONDS_BEFORE_NOTICE, _give_notice)
        if not self._quiet:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _give_notice() -> None:
    if _notice.acquire(blocking=False):  # a warning, since Python shows nothing lower until logging is configured
        logger.warning("stepfn is compiling, as it does once for each step. This is not a hang.")
