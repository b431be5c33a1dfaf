"""Follows the tensors of the loss's first run in Python.

PopTorch's tensors bypass autograd, so they have no history and no version to look at afterwards, and `no_grad` is not
seen. It also refuses any operation on a host tensor.
"""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Iterable, Mapping

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.trees import leaves_of, map_leaves, map_tensors
from . import host
from .inputs import tensors_of
from .refusals import refusal

METADATA = {"__get__", "__len__", "dim", "numel", "size", "is_floating_point"}
DETACHING = {"data", "detach", "detach_"}
ASSIGNMENTS = {"__setitem__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}
VIEWS = {
    *("__getitem__", "data", "detach", "T", "mT", "t", "transpose", "permute", "movedim", "diagonal", "contiguous"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("narrow", "select", "chunk", "split", "unbind", "to"),
}
# The argument that makes each of these update its running statistics.
NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


class Tracer(TorchFunctionMode):
    """`twins` maps the `id` of each of the model's tensors to the device's, of which `trained` get gradients.

    The device calls int64 tensors int32 too. `int32` are those that were so on the host.
    """

    def __init__(
        self, device: torch.device, twins: Mapping[int, Tensor], trained: Iterable[Tensor], int32: Iterable[Tensor]
    ) -> None:
        super().__init__()
        self.busy = False
        self.captured: dict[int, tuple[Tensor, Tensor]] = {}  # host tensors from outside, with the values read
        self.edits: collections.Counter[int] = collections.Counter()  # in place, by the `id` of the tensor edited
        self._device = device
        self._twins = {key: host.show_indexing(twin) for key, twin in twins.items()}
        self._with_gradient = set(map(id, trained))
        self._int32 = set(map(id, int32))
        self._made: dict[int, Tensor] = {}  # kept, so that no `id` is used twice
        self._bases: dict[int, int] = {}
        self._moves: set[tuple[int, int]] = set()

    def has_gradient(self, tree: Any) -> bool:
        return any(id(tensor) in self._with_gradient for tensor in tensors_of(tree))

    def is_int32(self, tensor: Tensor) -> bool:
        """Whether it would be that on any device."""
        return id(tensor) in self._int32 if host.is_traced(tensor) else host.peek(tensor, "dtype") == torch.int32

    def is_moved(self, result: Any, source: Any) -> bool:
        """Whether `result` is what `source.to(...)` gave."""
        return (id(result), id(source)) in self._moves

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name == "__set__" and func.__self__.__name__ == "data":
            raise refusal("Assigning to `.data` in the forward pass", "the device would not repeat it", "Use `copy_`")
        self.busy = True
        try:
            result = self._call(func, name, *self._placed(name, args, kwargs or {}))
            self._follow_int32(func, name, (args, kwargs or {}), tensors_of(result))
        finally:
            self.busy = False
        if name == "to":
            self._moves.add((id(result), id(args[0])))
        return result

    def _placed(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The arguments, all on the device if any is."""
        given = map_tensors(lambda tensor: self._twins.get(id(tensor), tensor), (args, kwargs))
        tensors = tensors_of(given)
        on_host = [tensor for tensor in tensors if tensor.device.type == "cpu"]
        for tensor in () if name in METADATA else on_host:
            if id(tensor) not in self._made and id(tensor) not in self.captured:
                self.captured[id(tensor)] = (tensor, tensor.detach().clone())
        return map_tensors(self._on_device, given) if 0 < len(on_host) < len(tensors) else given

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        edited = set(map(id, edited_by(name, args, kwargs)))
        self.edits.update(map(self._base_of, edited))
        base = self._base_of(id(args[0])) if name in VIEWS and args else None
        if name == "to" and args[0].device.type == "cpu":  # PopTorch moves nothing that requires a gradient
            args = (args[0].detach().contiguous(), *args[1:])
        if not torch.is_grad_enabled():
            cut = self._with_gradient - edited
            args, kwargs = map_tensors(lambda tensor: tensor.detach() if id(tensor) in cut else tensor, (args, kwargs))
        result = func(*args, **kwargs)
        made = [tensor for tensor in tensors_of(result) if id(tensor) not in self.captured]
        self._made.update({id(item): host.show_indexing(item) if host.is_traced(item) else item for item in made})
        if base is not None:
            self._bases.update({id(tensor): base for tensor in made})
        if name not in DETACHING and torch.is_grad_enabled() and self.has_gradient((args, kwargs)):
            self._with_gradient.update(id(tensor) for tensor in made if tensor.is_floating_point())
            self._with_gradient.update(() if name in NORMS else edited)
        return result

    def _follow_int32(self, func: Any, name: str, arguments: Any, results: list[Tensor]) -> None:
        """Where int32 goes in or is asked for, torch says on the meta device whether it comes out."""

        def is_int32(leaf: Any) -> bool:
            return self.is_int32(leaf) if isinstance(leaf, Tensor) else leaf is torch.int32

        def on_meta(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                is_wide = leaf.dtype == torch.int32 and not self.is_int32(leaf)
                return host.placeholder(leaf, torch.int64 if is_wide else None)
            return "meta" if isinstance(leaf, (str, torch.device)) and str(leaf).startswith(("ipu", "cpu")) else leaf

        if not any(result.dtype == torch.int32 and host.is_traced(result) for result in results) or is_poptorchs(func):
            return
        if name == "int" or any(map(is_int32, leaves_of(arguments))):
            args, kwargs = map_leaves(on_meta, arguments)
            with contextlib.suppress(RuntimeError), host.unseen():  # not every operation has a kernel there
                pairs = zip(results, tensors_of(func(*args, **kwargs)))
                self._int32.update(id(result) for result, exact in pairs if exact.dtype == torch.int32)

    def _on_device(self, tensor: Tensor) -> Tensor:
        if tensor.device.type != "cpu":
            return tensor
        if id(tensor) not in self._twins:
            twin = self._twins[id(tensor)] = tensor.detach().contiguous().to(self._device)
            self._bases[id(twin)] = self._base_of(id(tensor))
        return self._twins[id(tensor)]

    def _base_of(self, key: int) -> int:
        return self._bases.get(key, key)


def is_poptorchs(func: Any) -> bool:
    return str(func).startswith("poptorch.")


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else ""
    return attribute if attribute in VIEWS else name


def edited_by(name: str, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    if name in NORMS and kwargs.get(NORMS[name]):
        return tensors_of((args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")))
    in_place = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    if in_place or name in ASSIGNMENTS or kwargs.get("inplace"):
        return tensors_of(args[:1])
    return tensors_of(kwargs.get("out"))
