"""Knowing that no other tensor needs a buffer, before XLA is allowed to write over it.

In torch_xla, `a.copy_(b)` makes the two share a buffer, and a lazy result refers to its operands' buffers. An update
that is donated such a buffer destroys the other tensor. torch_xla cannot say who shares one, so the tensors that have a
buffer to themselves are noted here, and any other is given a copy first.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor

# A copy and its original exist side by side until the copy is done.
MOST_BYTES_AT_ONCE = 2**28

_tensor_id = torch_xla._XLAC._xla_get_tensor_id
_node_or_buffer = torch_xla._XLAC._unique_id_for_ir_and_data
are_lazy = torch_xla._XLAC._check_tensor_need_materialization


# A tensor's identity, which is never used twice; its writes, counting those through `.data`; and whether a lazy
# operation, such as a copy, has read it. A plain tuple, since every call makes several for each weight.
_Mark = tuple[int, int, bool]

# By `id`, and for the whole process, since steps share models. What a dead tensor leaves behind matches no other.
_marks: dict[int, _Mark] = {}


def claim(tensors: Iterable[Tensor]) -> None:
    """Give a buffer of its own to each that has been written or read since it was noted, for a barrier to donate."""
    changed = [tensor for tensor in tensors if _marks.get(id(tensor)) != _mark(tensor)]
    _copy([tensor for tensor in changed if tensor._base is None])  # a view is computed from its base anyway


def claim_for_a_program(tensors: Iterable[Tensor]) -> None:
    """Stricter: a barrier computes all lazy results that need a buffer as it donates it, and a program does not."""
    _copy([tensor for tensor in tensors if (mark := _mark(tensor))[2] or _marks.get(id(tensor)) != mark])


def own_after_a_barrier(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that the next barrier computes, and those that have been read but not written since they were noted."""
    return [
        tensor
        for tensor, is_lazy in zip(tensors, are_lazy(tensors))
        if is_lazy or (_was_read(tensor) and _marks.get(id(tensor), ())[:2] == _mark(tensor)[:2])
    ]


def note(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        _marks[id(tensor)] = _mark(tensor)


def take_over(tensor: Tensor, result: Tensor) -> None:
    """`tensor`, and so its views, get the buffer of `result`, which nothing else may keep.

    `copy_` would count as a read of that buffer, and takes many times as long.
    """
    identity = _tensor_id(result)
    if torch._is_functional_tensor(tensor):
        torch._functionalize_replace(tensor, torch._from_functional_tensor(result))
        torch._functionalize_commit_update(tensor)
        torch._functionalize_sync(tensor)
    else:  # XLA_DISABLE_FUNCTIONALIZATION
        torch_xla._XLAC._replace_xla_tensor(tensor, result)
    _marks[id(tensor)] = identity, _writes(tensor), False


def fresh_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With new buffers. Lazy originals are computed too."""
    with torch.inference_mode(False), torch.no_grad():
        copies = [tensor.clone() for tensor in tensors]
    compute([*copies, *tensors])
    return copies


def compute(tensors: Sequence[Tensor]) -> None:
    """As one program, which unlike a barrier is donated nothing."""
    torch_xla._XLAC._xla_sync_multi(tensors, devices=[], wait=True, sync_xla_data=False)


def _copy(tensors: list[Tensor]) -> None:
    for index, group in enumerate(_groups(tensors)):
        if index:
            xm.wait_device_ops()
        for tensor, copy in zip(group, fresh_copies(group)):
            take_over(tensor, copy)


def _groups(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    size = 0
    for tensor in dict.fromkeys(tensors):
        if group and size + tensor.nbytes > MOST_BYTES_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(tensor)
        size += tensor.nbytes
    if group:
        yield group


def _mark(tensor: Tensor) -> _Mark:
    return _tensor_id(tensor), _writes(tensor), _was_read(tensor)


def _was_read(tensor: Tensor) -> bool:
    """The first lazy read gives a tensor a node for good (`XLATensor::GetIrValue`), which shows as "address, index"."""
    return "," in _node_or_buffer(tensor)


def _writes(tensor: Tensor) -> int:
    return torch._functionalize_mutation_counter(tensor) if torch._is_functional_tensor(tensor) else tensor._version
