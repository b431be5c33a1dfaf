"""Fake tensors to trace with, whose sizes vary exactly where Dynamo's do.

Dynamo's own stand-ins cannot be reused: its guards are final once the loss is captured, and backward and the compiler
may assume more about the sizes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, free_symbols, free_unbacked_symbols

SPARSE = "sparse tensors and sparse gradients cannot be traced"


class StandIns:
    def __init__(self, mode: FakeTensorMode, inputs: Sequence[Any], examples: Sequence[Any]) -> None:
        assert mode.shape_env is not None
        self._mode = mode
        self._env = mode.shape_env
        self._symbols: dict[Any, Any] = {}
        sizes = free_symbols([example for example in examples if isinstance(example, Tensor)])
        # Dynamo passes every integer that may vary, size or not, as an input of its own.
        integers = {
            index: self._integer(value, example, sizes)
            for index, (value, example) in enumerate(zip(inputs, examples))
            if isinstance(value, int)
        }
        self._varying = {index: value for index, value in integers.items() if isinstance(value, torch.SymInt)}
        self.integers = list(self._varying.values())
        self.inputs = [
            integers.get(index) if value is None or index in integers else self.tensor(value, example)
            for index, (value, example) in enumerate(zip(inputs, examples))
        ]

    def tensor(self, real: Any, example: Any) -> Tensor:
        check_plain(real)
        sizes = list(map(self._translate, real.shape, example.shape))
        strides = list(map(self._translate, real.stride(), example.stride()))
        with self._mode:
            fake = torch.empty_strided(sizes, strides, dtype=real.dtype, device=real.device)
        return fake.requires_grad_(real.requires_grad)

    def size_guard(self) -> Callable[[Sequence[Any]], bool] | None:
        """A test of the loss graph's inputs against all that has been assumed about the varying integers."""
        source = self._env.produce_guards_expression(self.integers, ignore_static=False) if self.integers else None
        return functools.partial(_holds, source, list(self._varying)) if source else None

    def _integer(self, value: int, example: Any, sizes: Any) -> Any:
        if not isinstance(example, torch.SymInt) or not example.node.expr.is_Symbol:
            return value
        theirs = example.node.expr
        source = LocalSource(f"integer_{len(self._symbols)}")
        if theirs not in self._symbols:
            create = self._env.create_symbol if theirs in sizes else self._env.create_unspecified_symbol
            self._symbols[theirs] = create(value, source, DimDynamic.DYNAMIC)
        return self._env.create_symintnode(self._symbols[theirs], hint=value, source=source)

    def _translate(self, value: int, example: Any) -> Any:
        if not isinstance(example, torch.SymInt):
            return value
        return self._env.create_symintnode(example.node.expr.xreplace(self._symbols), hint=value)


def _holds(guard: str, positions: list[int], inputs: Sequence[Any]) -> bool:
    integers = {f"t{number}": inputs[index] for number, index in enumerate(positions)}
    return bool(eval(_compiled(guard), SYMPY_INTERP, {"L": integers}))


@functools.lru_cache(maxsize=256)
def _compiled(guard: str) -> Any:
    return compile(guard, "<size guard>", "eval")


def check_plain(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        raise NotImplementedError(f"only plain tensors can be traced, not a {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise NotImplementedError(SPARSE)
    if tensor.is_conj() or tensor.is_neg():
        raise NotImplementedError("a lazily conjugated tensor cannot be traced")


def typical(size: Any) -> int:
    """A size's value in the call being traced, without making the graph depend on it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def is_dense(tensor: Tensor) -> bool:
    """`is_contiguous`, which would raise on a size that depends on the data."""
    return not free_unbacked_symbols(tensor) and tensor.is_contiguous()
