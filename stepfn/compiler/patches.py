"""Replacing one of torch's functions for this thread alone."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.convert_frame import compile_lock


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Other threads get the original. The lock keeps out their compiles, and so their patches: run no graph in here."""
    thread: int | None = threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    with compile_lock:
        original = getattr(owner, name)
        stored = vars(owner).get(name, original)
        try:
            setattr(owner, name, staticmethod(dispatch) if isinstance(stored, staticmethod) else dispatch)
            yield
        finally:
            thread = None  # an import may have kept `dispatch`
            setattr(owner, name, stored)
