"""Replacing one of torch's functions for this thread alone."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.variables import user_defined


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


@contextlib.contextmanager
def sparing_streams() -> Iterator[None]:
    """torch ends a compile by putting the random streams back, which makes other threads draw their numbers again.

    Only Dynamo draws, from Python's stream, to have an example of what the loss draws from it.
    """
    examples: list[Any] = []
    source, setstate = user_defined.RandomValueSource, random.setstate  # type: ignore[attr-defined]

    def noting(index: int) -> Any:
        examples.append(index)
        return source(index)

    with (
        patched(torch.random, "set_rng_state", lambda _: None),
        patched(user_defined, "RandomValueSource", noting),
        patched(random, "setstate", lambda state: setstate(state) if examples else None),
    ):
        yield
