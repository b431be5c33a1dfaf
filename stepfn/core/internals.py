"""The private names of torch that every step uses. `compiler/`, `distributed/` and the backends have their own."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from typing import Any, Callable, Dict, Iterable, Iterator, Optional, Sequence, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode, _push_mode

Slots = Dict[str, Optional[Tensor]]
Mode = TypeVar("Mode", bound="ThreadMode")

FOREACH_TAKES_TENSORS = "Tensor" in torch.ops.aten._foreach_mul_.overloads()

COMPILED_CHILD = "_orig_mod"
# Older versions of torch add up a norm in one run, which loses 0.2% over 32 million elements.
LONGEST_SUM = 2**21

any_autocast_enabled = torch._C._is_any_autocast_enabled

_adapters: list[tuple[int, Callable[[Tensor], Tensor]]] = []
_adapters_lock = threading.Lock()


class ThreadMode(TorchDispatchMode):
    """Sees this thread's operations. Entering torch's own class also sets flags that all threads share."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or what the user has compiled would run eagerly

    def __enter__(self: Mode) -> Mode:
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()


@contextlib.contextmanager
def without_own_modes() -> Iterator[None]:
    """Dynamo does not capture under a mode."""
    mode = _pop_mode() if isinstance(_get_current_dispatch_mode(), ThreadMode) else None
    try:
        yield
    finally:
        if mode is not None:
            _push_mode(mode)


def is_compiled(item: Any) -> bool:
    """Whether the user has given this module or function to `torch.compile`."""
    if not isinstance(item, nn.Module):
        return hasattr(item, "_torchdynamo_orig_callable")
    return COMPILED_CHILD in item._modules or vars(item).get("_compiled_call_impl") is not None


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def is_composite(op: Any) -> bool:
    """Whether torch makes it of other operations."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def unwrapped(tensor: Tensor) -> Tensor:
    """What a dispatch mode sees of it. torch_xla wraps every tensor."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)  # type: ignore[attr-defined,no-untyped-call]
    return torch._from_functional_tensor(tensor)


def wrapped_like(example: Tensor, value: Any) -> Any:
    is_bare = isinstance(value, Tensor) and value.device == example.device and not torch._is_functional_tensor(value)
    return torch._to_functional_tensor(value) if is_bare and torch._is_functional_tensor(example) else value


def is_being_traced(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def runs_on_torchs_kernels(tensor: Tensor) -> bool:
    """Whether operations on it are done as they are written, with no compiler to simplify them."""
    return tensor.is_cpu and not (_is_capturing() or is_being_traced(tensor))


_is_capturing = getattr(getattr(torch, "compiler", None), "is_compiling", bool)  # older versions capture nothing here


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_being_traced(tensor)


def edit_stamp(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Differs after any of the tensors is replaced, or edited in place other than through `.data`."""
    return [(id(tensor), tensor._version) for tensor in tensors]


def joint_norm(tensors: list[Tensor]) -> Tensor:
    device = tensors[0].device.type
    if device == "xla" or (device in ("cpu", "tpu") and is_being_traced(tensors[0])):
        # The compiler fuses these sums into the kernels that make the tensors.
        squares = [tensor.abs().square().sum() for tensor in tensors]
        return sum(squares[1:], squares[0]).sqrt()
    if device == "cpu" and max([tensor.numel() for tensor in tensors]) > LONGEST_SUM:
        tensors = [part for tensor in tensors for part in _in_parts(tensor)]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
    return norm


def _in_parts(tensor: Tensor) -> Sequence[Tensor]:
    is_long = tensor.numel() > LONGEST_SUM and tensor.is_contiguous()
    return tensor.view(-1).split(LONGEST_SUM) if is_long else [tensor]


def lerp_all_(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if starts:
        torch._foreach_lerp_(starts, ends, weight)


def fused_lerp_(starts: list[Tensor], ends: list[Tensor], negated_weight: Tensor, refused: Tensor) -> None:
    """SGD with a decay of -1 and a negative rate is a lerp, and its fused kernel alone takes a flag on the device."""
    plain: dict[str, Any] = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_(
        starts, ends, [], weight_decay=-1.0, momentum=0.0, lr=negated_weight, dampening=0.0, found_inf=refused, **plain
    )


def copy_all_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def zero_all_(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def wide_norms(tensors: list[Tensor]) -> Tensor:
    """A vector of their norms, in float32 without a copy of any."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def scale_all_(tensors: list[Tensor], factor: Tensor) -> None:
    if tensors and FOREACH_TAKES_TENSORS:
        torch._foreach_mul_(tensors, factor)
    else:  # torch 2.0
        for tensor in tensors:
            tensor.mul_(factor)


def submodules(model: nn.Module) -> list[nn.Module]:
    """Parents before children, like `model.modules()`, but several times faster: it runs on every call."""
    found, seen = [model], {None, model}
    for module in found:
        if module._modules:
            for child in module._modules.values():
                if child not in seen:
                    seen.add(child)
                    found.append(child)  # type: ignore[arg-type]
    return found


def buffer_slots(model: nn.Module) -> list[Slots]:
    """The dicts in which the model's modules hold their buffers."""
    return [module._buffers for module in submodules(model) if module._buffers]


def own_buffers(module: nn.Module) -> Slots:
    return module._buffers


def own_parameters(module: nn.Module) -> Any:
    return module._parameters


def bytes_of(dense: Tensor) -> Any:
    """A contiguous host tensor's memory as a buffer, without numpy."""
    return (ctypes.c_char * (dense.numel() * dense.element_size())).from_address(dense.data_ptr())


def tensor_slots(model: nn.Module) -> Iterator[Any]:
    """The dicts in which the model's modules hold their parameters and buffers."""
    for module in submodules(model):
        yield module._parameters
        yield module._buffers


def is_fresh_result(tensor: Tensor) -> bool:
    """Whether autograd vouches that `tensor` was computed, and is no view of a weight or an input."""
    return (tensor if tensor._base is None else tensor._base).grad_fn is not None


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@contextlib.contextmanager
def adapting_lengths(adapt: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """For this thread, the lengths given to `pack_padded_sequence` go through `adapt`."""
    thread, functions = threading.get_ident(), vars(torch._VF)
    with _adapters_lock:
        _adapters.append((thread, adapt))
        functions["_pack_padded_sequence"] = _pack
    try:
        yield
    finally:
        with _adapters_lock:
            _adapters.remove((thread, adapt))
            if not _adapters:
                del functions["_pack_padded_sequence"]


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    for thread, adapt in list(_adapters):
        lengths = adapt(lengths) if thread == threading.get_ident() else lengths
    return torch._pack_padded_sequence(padded, lengths, batch_first)


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that it ran first, when the update was skipped or ran in a graph."""
    state = vars(optimizer)
    state["_opt_called"] = True
    if state.get("_step_count") == 0:  # torch 2.0
        state["_step_count"] = 1


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a `DTensor`: the same object each time, where `to_local` would make a view."""
    shard: Tensor = tensor._local_tensor
    return shard


def sparse_values(tensor: Tensor) -> Tensor:
    """The values as they are stored, duplicates and all, to be edited in place."""
    return tensor._values()
