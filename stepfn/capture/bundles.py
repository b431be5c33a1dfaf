"""Building a graph's C++ kernels as one file for each core.

Inductor builds a file for each kernel, and most of the time goes on reading the same headers again and again.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
from concurrent.futures import Future
from typing import Any, Callable, Iterator, NamedTuple
from unittest import mock

from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import CppPythonBindingsCodeCache

from .toolchain import in_background

INCLUDE = re.compile(r"^[ \t]*#include <.+>$", re.MULTILINE)

_wait = AsyncCompile.wait


class _Unbuilt(NamedTuple):
    source: str  # of a Python extension module with one function, `kernel`


@contextlib.contextmanager
def bundled_kernels() -> Iterator[Callable[[], None]]:
    """Around a compile, after which the kernels are still being built. It gives the function that waits for them."""
    building: list[tuple[dict[str, Any], str, Callable[[], Any]]] = []

    def start(compiler: AsyncCompile, scope: dict[str, Any]) -> None:
        for name, kernel in _build(scope).items():
            scope[name] = functools.partial(_once_built, kernel)  # Inductor shares the scope between equal graphs
            building.append((scope, name, kernel))
        _wait(compiler, scope)

    def finish() -> None:
        for scope, name, kernel in building:
            scope[name] = kernel()

    # Generated Python defines its kernels one by one, and then waits for them all.
    with mock.patch.multiple(AsyncCompile, cpp_pybinding=_put_off, wait=start):
        yield finish


def _put_off(_: AsyncCompile, argument_types: list[str], code: str) -> _Unbuilt:
    """Inductor wraps the code for Python and hands it to `load_async`, which here only takes note of it."""
    load = mock.Mock()
    binder: Any = type("Binder", (CppPythonBindingsCodeCache,), {"load_async": load})
    binder.load_pybinding_async(argument_types, code)
    return _Unbuilt(load.call_args.args[0])


def _build(scope: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """For each kernel's name, a function that waits for it and returns it."""
    sources = {name: value.source for name, value in scope.items() if isinstance(value, _Unbuilt)}
    bundles = _share_out(sources, get_compile_threads())
    builds = in_background(CppPythonBindingsCodeCache.load, [_joined(list(bundle.values())) for bundle in bundles])
    return {
        name: functools.cache(functools.partial(_kernel, build, index))
        for bundle, build in zip(bundles, builds)
        for index, name in enumerate(bundle)
    }


def _once_built(kernel: Callable[[], Any], *arguments: Any) -> None:
    kernel()(*arguments)


def _share_out(sources: dict[str, str], workers: int) -> list[dict[str, str]]:
    bundles: list[dict[str, str]] = [{} for _ in range(min(workers, len(sources)))]
    for name in sorted(sources, key=lambda name: -len(sources[name])):
        min(bundles, key=lambda bundle: sum(map(len, bundle.values())))[name] = sources[name]
    return bundles


def _joined(sources: list[str]) -> str:
    """One library that holds a module for each source."""
    includes = dict.fromkeys(line for source in sources for line in INCLUDE.findall(source))
    modules = (
        f"#define kernel {name}\n#define PyInit_kernel PyInit_{name}\n"
        f"namespace of_{name} {{{INCLUDE.sub('', source)}}}\n#undef kernel\n#undef PyInit_kernel"
        for name, source in zip(map(_module_name, range(len(sources))), sources)
    )
    return "\n".join(["#define PY_SSIZE_T_CLEAN", *includes, *modules])


def _module_name(index: int) -> str:
    return f"kernel{index or ''}"  # Inductor loads the one without a number


def _kernel(build: Future[Any], index: int) -> Callable[..., None]:
    first = build.result()
    spec: Any = importlib.util.spec_from_file_location(f"{first.key}.{_module_name(index)}", first.__file__)
    kernel: Callable[..., None] = (importlib.util.module_from_spec(spec) if index else first).kernel
    return kernel
