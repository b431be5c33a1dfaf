"""Keeping the small temporaries of generated CPU code between calls, since making them can be a fifth of a step."""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...parts.backend import Compiled
from ..trace.opaque import DIRECT
from ..trace.tracing import memory_of

FIXED_ALLOCATION = re.compile(r"empty_strided_cpu\([\d(), ]+torch\.\w+\)")
FIXED_VIEW = re.compile(r"reinterpret_tensor\(buf\d+, \([\d, ]*\), \([\d, ]*\), \d+\)")
FIXED = re.compile(f"{FIXED_ALLOCATION.pattern}|{FIXED_VIEW.pattern}")
OWN_OPERATION = re.compile(r"torch\.ops\.stepfn\.(\w+)\.default")
SIZE_ASSERT = re.compile(r"^ +assert_(size_stride|tensor_metadata)\w*\(.*\)$", re.MULTILINE)
LARGEST_KEPT_BYTES = 2**15


class Workspace:
    """Runs generated Python, which must have no branches or loops, with names for its small tensors and their views.

    Sizes and strides are asserted on the first run only.
    """

    def __init__(self, generated: Any, private: Collection[int]) -> None:
        self._private = private
        self._runner = [generated.__self__] if inspect.ismethod(generated) else []
        self._scope = {**generated.__globals__, **DIRECT}  # Inductor shares the original between equal graphs
        self._source = OWN_OPERATION.sub(r"stepfn_\1", textwrap.dedent(inspect.getsource(generated)))
        allocations = FIXED_ALLOCATION.finditer(self._source)
        buffers = ((f"kept{found.start()}", eval(found[0], self._scope)) for found in allocations)
        self._kept = {name: buffer for name, buffer in buffers if buffer.nbytes <= LARGEST_KEPT_BYTES}
        self._code: Compiled = self._first_run

    @staticmethod
    def suits(generated: Any) -> bool:
        return "empty_strided_cpu" in getattr(generated, "__globals__", ())

    def __call__(self, values: list[Any]) -> Sequence[Any]:
        return self._code(values)

    def _first_run(self, values: list[Any]) -> Sequence[Any]:
        lasting, kept = set(map(memory_of, self._kept.values())), dict(self._kept)

        def noted(name: str, tensor: Tensor) -> Tensor:
            return kept.setdefault(name, tensor) if memory_of(tensor) in lasting else tensor

        outputs = self._rewritten(noted)(values)
        public = (output for index, output in enumerate(outputs) if index not in self._private)
        returned = {memory_of(output) for output in public if isinstance(output, Tensor)}
        self._kept = {name: tensor for name, tensor in kept.items() if memory_of(tensor) not in returned}
        self._code = self._rewritten(None)
        return outputs

    def _rewritten(self, noted: Callable[[str, Tensor], Tensor] | None) -> Compiled:
        """Only the first run has `noted`, which is shown each tensor that might be kept."""

        def name_if_kept(found: re.Match[str]) -> str:
            if (name := f"kept{found.start()}") in self._kept:
                return name
            return f'noted("{name}", {found[0]})' if noted else found[0]

        scope, source = {**self._scope, **self._kept, "noted": noted}, FIXED.sub(name_if_kept, self._source)
        exec(compile(source if noted else SIZE_ASSERT.sub("", source), "<generated step>", "exec"), scope)
        return partial(scope.pop("call"), *self._runner)
