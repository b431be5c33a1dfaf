"""Looking at the host's model without downloading its weights, and the private names of torch that this takes."""

from __future__ import annotations

import contextlib
import copy
import ctypes
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

SUBMODULES = "_modules"
REGISTRIES = (SUBMODULES, "_parameters", "_buffers")
INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
SAMPLE_SIZE = 1021


class Write(NamedTuple):
    """A module's attribute or tensor that a forward pass has replaced or refilled, or an entry of one of its dicts."""

    holder: nn.Module | dict[Any, Any]
    name: Any
    before: Any
    after: Any


class TracedTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class TracedParameter(nn.Parameter):
    pass


def show_indexing(tensor: Tensor) -> Tensor:
    """torch 2.0 tells a mode of `x[0]`, `x[:n]` or `x[index]`, read or written, only if `x` is of a subclass."""
    kind = type(tensor)
    tensor.__class__ = TracedTensor if kind is Tensor else TracedParameter if kind is nn.Parameter else kind
    return tensor


def unseen() -> ContextManager[None]:
    """Inside, neither a tensor's class nor a mode is told of an operation."""
    return torch._C.DisableTorchFunction()


def peek(tensor: Tensor, attribute: str) -> Any:
    """An attribute, read without a download."""
    with unseen():
        return getattr(Tensor, attribute).__get__(tensor)


def memory_of(tensor: Tensor) -> Tensor:
    """A plain tensor over the same memory."""
    plain: Tensor = peek(tensor, "data")
    return plain


def is_traced(tensor: Tensor) -> bool:
    """Whether it is the device's, or a `placeholder`."""
    with unseen():
        return object.__getattribute__(tensor, "device").type in ("ipu", "meta")


def placeholder(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    with unseen():
        return show_indexing(torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta"))


def sample(tensor: Tensor) -> Any:
    """Its form, and its values, or some of them if it has many."""
    with unseen():
        plain = memory_of(tensor)
        return plain.dtype, plain.shape, plain.flatten()[:: 1 + plain.numel() // SAMPLE_SIZE].tolist()


def named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike in `torch.equal`, a NaN equals itself."""
    if first.dtype != second.dtype:
        return False
    dtype = INTEGERS_BY_SIZE[first.element_size()] if first.is_floating_point() else first.dtype
    return torch.equal(first.view(dtype), second.view(dtype))


def storage_id(tensor: Tensor) -> int:
    address: int = memory_of(tensor).untyped_storage()._cdata
    return address


def sharers(tensor: Tensor) -> int:
    """How many tensors use this one's storage, itself included."""
    return 1 + _references(tensor) - _references(torch.empty(1, device="cpu"))


def _references(tensor: Tensor) -> int:
    storage = memory_of(tensor).untyped_storage()
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata)
    # torch 2.0 has no such function. Its count follows the pointer to the virtual table.
    return ctypes.c_size_t.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


def watched_class(base: Any, before_access: Callable[[], None]) -> type:
    """A subclass of a tensor's class that announces every use. Results, copies and pickles are of the usual classes."""

    def get_attribute(tensor: Tensor, name: str) -> Any:
        if name != "__class__":  # which `isinstance` reads
            before_access()
        return base.__getattribute__(tensor, name)

    def torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before_access()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def as_base(method: str) -> Callable[[Tensor, Any], Any]:
        def call(tensor: Tensor, argument: Any) -> Any:
            before_access()
            watched, tensor.__class__ = type(tensor), base
            try:
                return getattr(tensor, method)(argument)
            finally:
                tensor.__class__ = watched

        return call

    members = {"__getattribute__": get_attribute, "__torch_function__": classmethod(torch_function)}
    copying = {method: as_base(method) for method in ("__deepcopy__", "__reduce_ex__")}
    return type(f"Ipu{base.__name__}", (base,), {**members, **copying})


@contextlib.contextmanager
def lending(model: nn.Module, twins: Mapping[int, Tensor], writes: list[Write]) -> Iterator[None]:
    """Put each tensor's twin, by `id`, in its place. Afterwards undo that, and the `writes` made in the meantime."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(_restoring_attributes(module, writes))
            for slots in (module._parameters, module._buffers):
                stack.enter_context(_lending_slots(module, slots, twins, writes))
        yield


@contextlib.contextmanager
def _lending_slots(module: nn.Module, slots: Any, twins: Mapping[int, Tensor], writes: list[Write]) -> Iterator[None]:
    own = dict(slots.items())
    lent = {name: twins.get(id(tensor), tensor) for name, tensor in own.items()}
    for name, twin in lent.items():
        slots[name] = twin
    try:
        yield
    finally:
        now = dict(slots.items())
        writes.extend(Write(module, name, own[name], now.get(name)) for name in own if now.get(name) is not lent[name])
        for name, tensor in own.items():
            slots[name] = tensor


@contextlib.contextmanager
def _restoring_attributes(module: nn.Module, writes: list[Write]) -> Iterator[None]:
    attributes = vars(module)
    before = dict(attributes)
    contents: Any = {name: copy.copy(value) for name, value in before.items() if isinstance(value, (list, dict))}
    try:
        yield
    finally:
        refilled = [name for name, items in contents.items() if _ids_in(items) != _ids_in(before[name])]
        writes.extend(_writes(module, before, attributes))
        for name in refilled:
            if isinstance(before[name], dict) and contents[name]:  # its other entries may be settings
                writes.extend(_writes(before[name], contents[name], before[name]))
            else:
                writes.append(Write(module, name, before[name], before[name]))
            before[name].clear()
            (before[name].update if isinstance(before[name], dict) else before[name].extend)(contents[name])
        attributes.clear()
        attributes.update(before)


def _writes(holder: Any, before: Mapping[Any, Any], after: Mapping[Any, Any]) -> list[Write]:
    changed = (key for key in {**before, **after} if before.get(key) is not after.get(key))
    return [Write(holder, key, before.get(key), after.get(key)) for key in changed]


def _ids_in(items: Any) -> Any:
    return {key: id(value) for key, value in items.items()} if isinstance(items, dict) else list(map(id, items))


def traced_facts(model: nn.Module, training: bool) -> dict[str, object]:
    """What a compiled program has fixed about the model."""
    facts: dict[str, object] = {}
    for name, tensor in named_tensors(model):
        facts[f"the tensor {name!r}"] = (id(tensor), peek(tensor, "dtype"), peek(tensor, "shape"))
        if training:
            facts[f"requires_grad of {name!r}"] = peek(tensor, "requires_grad")
    for name, module in model.named_modules():
        facts[f"the module {name or 'model'!r}"] = id(module)
        if training:
            facts[f"the train or eval mode of {name or 'model'!r}"] = module.training
    return facts


def first_gradient_hook(model: nn.Module) -> str | None:
    kinds = [kind for kind in ("_backward_hooks", "_post_accumulate_grad_hooks") if hasattr(Tensor, kind)]
    hooked = [name for name, param in model.named_parameters() if any(peek(param, kind) for kind in kinds)]
    hooked += [name for name, module in model.named_modules() if module._backward_hooks or module._backward_pre_hooks]
    return (hooked[0] or "model") if hooked else None


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
