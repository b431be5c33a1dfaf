"""Building a graph's C++ kernels as one file for each core.

Inductor builds a file for each kernel, and most of the time goes on reading the same headers again and again.
"""

from __future__ import annotations

import functools
import importlib.util
import re
from concurrent.futures import Future
from typing import Any, Callable, ContextManager, NamedTuple
from unittest import mock

from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import CppPythonBindingsCodeCache

from .toolchain import in_background

INCLUDE = re.compile(r"^[ \t]*#include <.+>$", re.MULTILINE)

_wait = AsyncCompile.wait


class _Unbuilt(NamedTuple):
    source: str  # of a Python extension module with one function, `kernel`


class _Building(NamedTuple):
    """Stands for a kernel. Inductor shares generated modules between equal graphs, so it must also work as one."""

    built: Callable[[], Callable[..., None]]

    def __call__(self, *arguments: Any) -> None:
        self.built()(*arguments)


def bundled_kernels() -> ContextManager[Any]:
    """Around a compile. Generated Python defines its kernels one by one, and would then wait for them all."""
    return mock.patch.multiple(AsyncCompile, cpp_pybinding=_put_off, wait=_start_building)


def wait_for_kernels(generated: Any) -> None:
    scope = getattr(generated, "__globals__", {})
    scope.update({name: value.built() for name, value in scope.items() if isinstance(value, _Building)})


def _put_off(_: AsyncCompile, argument_types: list[str], code: str) -> _Unbuilt:
    """Inductor wraps the code for Python and hands it to `load_async`, which here only takes note of it."""
    load = mock.Mock()
    binder: Any = type("Binder", (CppPythonBindingsCodeCache,), {"load_async": load})
    binder.load_pybinding_async(argument_types, code)
    return _Unbuilt(load.call_args.args[0])


def _start_building(compiler: AsyncCompile, scope: dict[str, Any]) -> None:
    sources = {name: value.source for name, value in scope.items() if isinstance(value, _Unbuilt)}
    bundles = _share_out(sources, get_compile_threads())
    files = [_joined(list(bundle.values())) for bundle in bundles]
    for bundle, file, build in zip(bundles, files, in_background(CppPythonBindingsCodeCache.load, files)):
        for index, name in enumerate(bundle):
            scope[name] = _Building(functools.cache(functools.partial(_kernel, file, build, index)))
    _wait(compiler, scope)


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


def _kernel(file: str, build: Future[Any], index: int) -> Callable[..., None]:
    # A build that an interrupt has killed is made again, or no equal graph in this process could be compiled.
    first = build.result() if build.exception() is None else CppPythonBindingsCodeCache.load(file)
    spec: Any = importlib.util.spec_from_file_location(f"{first.key}.{_module_name(index)}", first.__file__)
    kernel: Callable[..., None] = (importlib.util.module_from_spec(spec) if index else first).kernel
    return kernel
