"""Ctrl-C waits for the end of a call, except where the call can be abandoned with nothing half done.

Python raises it between any two instructions: between an update and its bookkeeping, or in a guard that swallows it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes ten times as long, to look for an enum's member
import contextlib
import signal
import threading
from functools import partial
from typing import Any, Callable, Iterator

import torch

# Those whose handlers usually raise, to stop a run. One with no handler in Python is left alone.
SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


class _ThisThread(threading.local):
    held = False

    def __init__(self) -> None:
        self.waiting: dict[int, Callable[[], Any]] = {}


_thread = _ThisThread()


def protected(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `function` with signals held. The handlers are back when it returns."""
    handlers, before, gradients = {}, _thread.held, torch.is_grad_enabled()
    try:
        _thread.held = True
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            handler = _signal.getsignal(number)
            if callable(handler) and getattr(handler, "func", None) is not _on_signal:
                handlers[number] = handler, partial(_on_signal, handler)
                _signal.signal(number, handlers[number][1])
        return function(*args, **kwargs)
    except BaseException:
        torch.set_grad_enabled(gradients)
        raise
    finally:
        try:
            hold(before)
            _put_back(handlers)
        except BaseException:
            _put_back(handlers)
            raise


def _put_back(handlers: dict[int, Any]) -> None:
    for number, (handler, ours) in handlers.items():
        if _signal.getsignal(number) is ours:  # or a hook has set its own
            _signal.signal(number, handler)


def hold(held: bool) -> None:
    _thread.held = held
    if not held and _thread.waiting:
        try:
            _thread.waiting.pop(next(iter(_thread.waiting)))()
        finally:
            hold(False)


@contextlib.contextmanager
def holding(held: bool) -> Iterator[None]:
    before = _thread.held
    try:
        hold(held)
        yield
    finally:
        hold(before)


def _on_signal(handler: Callable[..., Any], number: int, frame: Any) -> None:
    if _thread.held and (number != signal.SIGINT or number not in _thread.waiting):
        _thread.waiting[number] = partial(handler, number, frame)
    else:  # a second Ctrl-C does not wait
        _thread.waiting.pop(number, None)
        handler(number, frame)
