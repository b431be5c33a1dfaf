"""Getting the C++ compiler ready while Python is busy with the graph. From an empty cache, that takes the longest."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable, ContextManager, Sequence
from unittest import mock

from torch._inductor import cpu_vec_isa
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.cpu_vec_isa import supported_vec_isa_list, valid_vec_isa_list, x86_isa_checker


def start_preparing() -> None:
    try:
        get_cpp_compiler()
    except Exception as error:
        raise RuntimeError("no C++ compiler was found; install g++ or clang, or set CXX") from error
    _preparation()


def awaited_when_needed() -> ContextManager[Any]:
    """Around a compile, which can go as far as writing C++ before it must know the processor's vector instructions."""

    def once_known() -> Any:
        _preparation().join()
        return valid_vec_isa_list()

    return mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", once_known)


def in_background(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Future[Any]]:
    """A thread for each item. They inherit the context, where torch keeps its settings."""
    pool = ThreadPoolExecutor(max(len(items), 1))
    futures = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
    pool.shutdown(wait=False)
    return futures


@functools.cache
def _preparation() -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=(_prepare,))
    thread.start()
    return thread


def _prepare() -> None:
    with contextlib.suppress(Exception):  # the compile meets the same error, and reports it
        # Inductor would try out the sets of vector instructions one after another, each by building a program.
        flags = set(x86_isa_checker())
        for trial in in_background(bool, [isa for isa in supported_vec_isa_list if flags >= set(str(isa).split())]):
            trial.result()
        valid_vec_isa_list()
        in_background(CppPythonBindingsCodeCache.load_async, [""])  # this only precompiles the headers
