"""Keeping the small temporaries of generated CPU code between calls, since making them can be a fifth of a step."""

from __future__ import annotations

import types
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from .opaque import DIRECT

ALLOCATOR = "empty_strided_cpu"
LARGEST_KEPT_BYTES = 2**15

# The size and stride that were asked for, and the buffer.
Allocation = tuple[Any, Any, Any]
NOT_KEPT = (None, None, None)


class _Replacing:
    """An object with some of its attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(self._original, name))


class Workspace:
    """Runs generated code that has no branches, and so asks for its buffers in the same order every time."""

    def __init__(self, generated: Any) -> None:
        function = getattr(generated, "__func__", generated)
        self._scope = dict(function.__globals__)  # Inductor shares the original between equal graphs
        self._scope["torch"] = _Replacing(torch, ops=_Replacing(torch.ops, stepfn=DIRECT))
        self._allocate = self._scope[ALLOCATOR]
        self._code: Any = types.FunctionType(function.__code__, self._scope)
        if function is not generated:
            self._code = types.MethodType(self._code, generated.__self__)
        self._kept: list[Allocation] | None = None

    @staticmethod
    def suits(generated: Any) -> bool:
        return ALLOCATOR in getattr(generated, "__globals__", ())

    def __call__(self, values: list[Any]) -> Sequence[Any]:
        if self._kept is None:
            return self._first_run(values)
        upcoming: Iterator[Allocation] = iter(self._kept)
        allocate = self._allocate

        def reuse(size: Any, stride: Any, dtype: Any) -> Any:
            kept_size, kept_stride, buffer = next(upcoming)
            return buffer if size == kept_size and stride == kept_stride else allocate(size, stride, dtype)

        self._scope[ALLOCATOR] = reuse
        outputs: Sequence[Any] = self._code(values)
        return outputs

    def _first_run(self, values: list[Any]) -> Sequence[Any]:
        made: list[Allocation] = []
        allocate = self._allocate

        def record(size: Any, stride: Any, dtype: Any) -> Any:
            buffer = allocate(size, stride, dtype)
            made.append((size, stride, buffer) if buffer.nbytes <= LARGEST_KEPT_BYTES else NOT_KEPT)
            return buffer

        self._scope[ALLOCATOR] = record
        outputs: Sequence[Any] = self._code(values)
        returned = {output.untyped_storage()._cdata for output in outputs if isinstance(output, Tensor)}
        self._kept = [
            NOT_KEPT if item is NOT_KEPT or item[2].untyped_storage()._cdata in returned else item for item in made
        ]
        return outputs
