"""Whole rows by a vector of indices, as in a graph net. torch's general indexing goes element by element."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..trace.opaque import define, is_in_place, twin
from ..trace.stand_ins import is_dense, typical
from ..trace.tracing import Rewrite, edits, in_backward, memory_of

aten = torch.ops.aten

PUTTING = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
ADDING = (aten.index_add.default, aten.index_add_.default)
SCATTERING = (aten.scatter_add.default, aten.scatter_add_.default)
# With fewer indices, sorting them costs more than it saves.
FEWEST_SORTED = 256
# From this many, torch sorts by radix, which is ten times as fast.
FEWEST_BY_RADIX = 2**15


class _Picked(NamedTuple):
    """`result` is `table[rows]`, with each row times its weight."""

    result: Tensor
    table: Tensor
    rows: Tensor
    weights: Tensor | None = None


class Rows(Rewrite):
    """Rows that are picked only to be added up elsewhere, such as the messages along edges, are never stored."""

    def __init__(self) -> None:
        self._picked: dict[int, _Picked] = {}  # by the result's memory

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.mul.Tensor:
            return self._weighted(*args)
        if kwargs or not args or not _is_table(args[0]):
            return NotImplemented
        rows, table = _rows_of(op, args), args[0]
        if rows is None:
            return NotImplemented
        if op not in (*PUTTING, *ADDING, *SCATTERING):
            result = twin(aten.index_select.default)(table, 0, rows)
            self._picked[memory_of(result)] = _Picked(result, table.clone(), rows.clone())
            return result
        result = self._added(table, rows, args[2].expand(rows.size(0), table.size(1)) if op in PUTTING else args[3])
        return table.copy_(result) if is_in_place(op) else result

    def _origin(self, tensor: Any) -> _Picked | None:
        picked = self._picked.get(memory_of(tensor)) if _is_table(tensor) else None
        return picked if picked and not edits(picked.result) and _same(tensor.shape, picked.result.shape) else None

    def _weighted(self, *factors: Any) -> Any:
        for rows, weights in (factors, factors[::-1]):
            picked = self._origin(rows)
            is_column = picked and _is_table(weights) and _same(weights.shape, (rows.size(0), 1))
            if picked and is_column and picked.weights is None:
                result: Tensor = aten.mul.Tensor(*factors)
                self._picked[memory_of(result)] = picked._replace(result=result, weights=weights[:, 0].clone())
                return result
        return NotImplemented

    def _added(self, table: Tensor, rows: Tensor, values: Tensor) -> Any:
        if typical(rows.size(0)) < FEWEST_SORTED:
            return twin(aten.index_add.default)(table, 0, rows, values.contiguous())
        order, starts = _group(rows, table.size(0))
        picked = self._origin(values)
        if picked is None:
            return table + _sums(values.contiguous(), None, None, order, starts)
        return table + _sums(picked.table, picked.rows, picked.weights, order, starts)


def _is_table(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.ndim == 2 and is_dense(value)


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second))


def _rows_of(op: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The vector of indices, if the operation reads or adds to whole rows."""
    table = args[0]
    rows: Any = None
    if op is aten.index.Tensor or (op in PUTTING and len(args) > 3 and args[3] and in_backward()):
        rows = args[1][0] if len(args[1]) == 1 else None
        is_vector = rows is not None and rows.ndim == 1 and rows.dtype == torch.int64
        return torch.where(rows < 0, rows + table.size(0), rows) if is_vector else None  # out of range stays so
    if op in (aten.index_select.default, *ADDING) and args[1] in (0, -2):
        rows = args[2]
    elif op in (aten.gather.default, *SCATTERING) and args[1] in (0, -2):
        is_spread = args[2].ndim == 2 and _same((args[2].size(1), args[2].stride(1)), (table.size(1), 0))
        rows = args[2][:, 0] if is_spread and statically_known_true(table.size(1) > 0) else None
    if rows is None or rows.ndim != 1 or rows.dtype != torch.int64:
        return None
    return rows if op not in (*ADDING, *SCATTERING) or _same(args[3].shape, (rows.size(0), table.size(1))) else None


def _grouped(rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The places of the indices, row by row in their own order, and where each row's begin."""
    least, most = map(int, rows.aminmax()) if len(rows) else (0, -1)
    if least < 0 or most >= size:
        raise IndexError(f"index {least if least < 0 else most} is out of range for {size} rows")
    counts, keys = rows.bincount(minlength=size), rows.to(torch.int16 if size <= 2**15 else rows.dtype)
    if FEWEST_BY_RADIX / 8 < len(rows) < FEWEST_BY_RADIX:
        keys = F.pad(keys, (0, FEWEST_BY_RADIX - len(rows)), value=size - 1)
    return keys.argsort(stable=True)[: len(rows)], counts.cumsum(0) - counts


def _add_up(table: Tensor, rows: Tensor | None, weights: Tensor | None, order: Tensor, starts: Tensor) -> Tensor:
    picks, weights = (
        order if rows is None else rows.index_select(0, order),
        weights if weights is None else weights[order],
    )
    try:
        sums: Tensor = aten._embedding_bag_forward_only(table, picks, starts, per_sample_weights=weights)[0]
    except RuntimeError:
        table.index_select(0, picks)  # for the error that the user's own operation gives
        raise
    return sums


_group = define(
    "group",
    "(Tensor rows, SymInt size) -> (Tensor, Tensor)",
    _grouped,
    fake=lambda rows, size: (rows.new_empty(rows.shape), rows.new_empty(size)),
)
_sums = define(
    "row_sums",
    "(Tensor table, Tensor? rows, Tensor? weights, Tensor order, Tensor starts) -> Tensor",
    _add_up,
    fake=lambda table, rows, weights, order, starts: table.new_empty(starts.size(0), table.size(1)),
)
