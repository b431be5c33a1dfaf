"""Building C++ sooner: the compiler gets ready while Python traces, and a graph's kernels are one file for each core.

Inductor builds a file for each kernel, and most of the time goes on reading the same headers again and again.
"""

import contextlib
import contextvars
import functools
import importlib.util
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from torch._inductor import cpu_vec_isa
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.cpu_vec_isa import supported_vec_isa_list, valid_vec_isa_list, x86_isa_checker

from ..patches import patched

INCLUDE = re.compile(r"^[ \t]*#include <.+>$", re.MULTILINE)

# g++ 12 miscompiles torch's AVX-512 transpose of 16-bit tiles when several kernels in a file share it.
FLAGS = ("-fno-tree-slp-vectorize",)

_wait = AsyncCompile.wait
_reading_headers = threading.Lock()


class _Unbuilt(NamedTuple):
    source: str  # of a Python extension module with one function, `kernel`


class _Building(NamedTuple):
    """Stands for a kernel. Inductor shares generated modules between equal graphs, so it must also work as one."""

    built: Callable[[], Callable[..., None]]

    def __call__(self, *arguments: Any) -> None:
        self.built()(*arguments)


@contextlib.contextmanager
def bundled_kernels() -> Iterator[None]:
    """Around a compile. Generated Python defines its kernels one by one, and would then wait for them all."""

    def once_known() -> Any:  # a compile can go as far as writing C++ before it needs them
        start_preparing().join()
        return valid_vec_isa_list()

    with (
        patched(cpu_vec_isa, "valid_vec_isa_list", once_known),
        patched(AsyncCompile, "cpp_pybinding", _put_off),
        patched(AsyncCompile, "wait", _start_building),
    ):
        yield


def wait_for_kernels(generated: Any) -> None:
    scope = getattr(generated, "__globals__", {})
    scope.update({name: value.built() for name, value in scope.items() if isinstance(value, _Building)})


def _put_off(_: AsyncCompile, argument_types: list[str], code: str) -> _Unbuilt:
    """Inductor wraps the code for Python and hands it to `load_async`, which here only takes note of it."""
    sources: list[str] = []
    load = staticmethod(lambda source, *_, **__: sources.append(source))
    binder: Any = type("Binder", (CppPythonBindingsCodeCache,), {"load_async": load})
    binder.load_pybinding_async(argument_types, code)
    return _Unbuilt(sources[0])


def _start_building(compiler: AsyncCompile, scope: dict[str, Any]) -> None:
    sources = {name: value.source for name, value in scope.items() if isinstance(value, _Unbuilt)}
    bundles = _share_out(sources, get_compile_threads())
    files = [_joined(list(bundle.values())) for bundle in bundles]
    for bundle, file, build in zip(bundles, files, _in_background(_build, files)):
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


def _build(file: str) -> Any:
    return _ready_to_build(file)()


def _ready_to_build(file: str) -> Any:
    """The first to come precompiles the headers. Side by side, each would run the preprocessor on them."""
    with _reading_headers:
        return CppPythonBindingsCodeCache.load_async(file, extra_flags=FLAGS)


def _module_name(index: int) -> str:
    return f"kernel{index or ''}"  # Inductor loads the one without a number


def _kernel(file: str, build: Future[Any], index: int) -> Callable[..., None]:
    # A build that an interrupt has killed is made again, or no equal graph in this process could be compiled.
    first = build.result() if build.exception() is None else _build(file)
    spec: Any = importlib.util.spec_from_file_location(f"{first.key}.{_module_name(index)}", first.__file__)
    kernel: Callable[..., None] = (importlib.util.module_from_spec(spec) if index else first).kernel
    return kernel


def _in_background(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Future[Any]]:
    """A thread for each item. They inherit the context, where torch keeps its settings."""
    pool = ThreadPoolExecutor(max(len(items), 1))
    futures = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
    pool.shutdown(wait=False)
    return futures


@functools.cache
def start_preparing() -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=(_prepare,))
    thread.start()
    return thread


def _prepare() -> None:
    with contextlib.suppress(Exception):  # the compile meets the same error, and reports it
        # Inductor would try out the sets of vector instructions one after another, each by building a program.
        flags = set(x86_isa_checker())
        for trial in _in_background(bool, [isa for isa in supported_vec_isa_list if flags >= set(str(isa).split())]):
            trial.result()
        valid_vec_isa_list()
        _in_background(_ready_to_build, [""])
