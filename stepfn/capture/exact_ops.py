"""Operations that keep torch's own CPU kernel, because the compiler's would not behave the same."""

from __future__ import annotations

from typing import Any

import optree
import torch
from torch import Tensor

from .draws import draws
from .opaque import is_in_place, ordered_twin, twin
from .tracing import Rewrite

# Compiled, a bad index aborts the interpreter where eager raises, and threads add rows in no fixed order.
INDEXING = {
    *("embedding", "embedding_dense_backward", "nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy"),
    *("gather", "index", "index_select", "take", "index_put", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce", "_index_put_impl", "max_unpool2d", "max_unpool3d"),
}


class ExactOps(Rewrite):
    """Random numbers are drawn by the same kernels, in the same order, whether or not they are used."""

    def __init__(self) -> None:
        self._last_draw: Tensor | None = None

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if draws(op, args, kwargs):
            if op._schema.is_mutable and not is_in_place(op):
                raise NotImplementedError(f"{op} draws random numbers into one of its arguments")
            result = ordered_twin(op)(self._last_draw, *args, **kwargs)
            self._last_draw = optree.tree_leaves(result)[-1]
        elif op.namespace == "aten" and op.overloadpacket.__name__.rstrip("_") in INDEXING and _is_plain(op, args):
            result = twin(op)(*args, **kwargs)
        else:
            return NotImplemented
        return args[0].copy_(result) if is_in_place(op) else result

    def keep_alive(self) -> list[Tensor]:
        return [] if self._last_draw is None else [self._last_draw]


def _is_plain(op: Any, args: tuple[Any, ...]) -> bool:
    """Leaves out `out=` forms, and masks, which cannot be out of range and may give results of any size."""
    if op._schema.is_mutable and not is_in_place(op):
        return False
    indices = args[1] if isinstance(args[1], (list, tuple)) else ()
    return not any(isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) for index in indices)
