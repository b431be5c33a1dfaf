"""What a loss was divided by, as its operations show: a mean's size, a total weight, or a sum's divisor."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import weakref
from itertools import islice
from typing import Any, Callable, Iterator, NamedTuple, Tuple

import torch
from torch import Tensor, nn

from .internals import ThreadMode, argument_names, is_composite, unwrapped, wrapped_like

MEAN, SUM = 1, 2  # torch's codes for `reduction`
MOST_TERMS = 16  # that are followed
# A term of the loss passes through these as it is.
LINEAR = {
    *("add", "sub", "rsub", "neg", "mul", "nan_to_num", "stack", "cat", "slice", "select"),
    *("clone", "detach", "alias", "to", "type_as", "contiguous"),
    *("view", "unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute"),
}


class Term(NamedTuple):
    divisor: Any  # a number, or a 0-d tensor
    is_mean: bool  # false for a sum that has not been divided yet


Terms = Tuple[Term, ...]
OF_WEIGHTS: Terms = ()  # a penalty on the weights is the same for every batch, so any weight suits it


@contextlib.contextmanager
def watching(wanted: bool, model: nn.Module | None = None) -> Iterator[Callable[[Tensor], tuple[Any, ...]]]:
    """Around a forward pass. Gives a function from the loss to the divisor of each mean in it."""
    if not wanted:
        yield lambda _: ()
        return
    # On XLA a mode sees the tensors inside the user's, and so cannot tell the weights by itself.
    on_xla = model is not None and any(param.device.type == "xla" for param in islice(model.parameters(), 1))
    weights = (
        [unwrapped(param) for param in model.parameters() if param.requires_grad]
        if model is not None and on_xla
        else []
    )

    def divisors_of(loss: Tensor) -> tuple[Any, ...]:
        terms = watcher.terms_of(unwrapped(loss)) or ()
        return tuple(wrapped_like(loss, term.divisor) for term in terms if term.is_mean)

    with _Watcher(weights) as watcher:
        yield divisors_of


class _Watcher(ThreadMode):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._terms = {id(weight): (weakref.ref(weight), OF_WEIGHTS) for weight in weights}

    def terms_of(self, tensor: Tensor) -> Terms | None:
        found = self._terms.get(id(tensor))
        if found is not None and found[0]() is tensor:
            return found[1]
        return OF_WEIGHTS if tensor.requires_grad and tensor.is_leaf else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(op), kwargs or {}
        if name == "loss" and is_composite(op):  # under inference mode it arrives whole
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        first = result[0] if name == "loss" and isinstance(result, tuple) else result
        if isinstance(first, Tensor) and args:
            terms = self._terms_after(name, op, args, kwargs, result)
            if terms is None:
                self._terms.pop(id(first), None)
            else:
                self._terms[id(first)] = weakref.ref(first), terms
        return result

    def _terms_after(self, name: str, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Terms | None:
        tensors = [arg for arg in (args[0] if isinstance(args[0], (list, tuple)) else args) if isinstance(arg, Tensor)]
        held = [self.terms_of(tensor) for tensor in tensors]
        if held and held.count(OF_WEIGHTS) == len(held):
            return OF_WEIGHTS
        if name in ("sub", "loss") and len(held) == 2 and held[0] == OF_WEIGHTS and _is_an_anchor(*tensors):
            return OF_WEIGHTS
        if name in ("mean", "sum", "loss"):
            given = {**dict(zip(argument_names(op), args)), **kwargs}
            return _of_a_criterion(given, result) if name == "loss" else _reduced(name, given, held[0])
        if name == "div" and all(map(_is_one, getattr(args[1], "shape", ()))) and (held[0] or not result.ndim):
            return _divided(held[0] or (Term(1, False),), args[1], any(held[1:]))  # a scalar may be a sum in disguise
        if not any(held):
            return None
        if name in ("add", "sub", "mul"):  # a mean that is spread over the data again only normalises it
            carried = all(_is_like(tensor, result) for tensor, terms in zip(tensors, held) if terms)
        else:
            carried = name in LINEAR or not any(tensor.ndim for tensor in (*tensors, result))
        return tuple(term for terms in held for term in terms or ())[:MOST_TERMS] if carried else None


def _reduced(name: str, given: dict[str, Any], terms: Terms | None) -> Terms:
    shape, dims = given["self"].shape, given.get("dim")
    size = 1 if name == "sum" or not shape else math.prod(shape[dim] for dim in dims or range(len(shape)))
    return tuple(Term(_product(term.divisor, size), name == "mean") for term in terms or (Term(1, False),))


def _of_a_criterion(given: dict[str, Any], result: Any) -> Terms | None:
    reduction = given.get("reduction", MEAN)
    if reduction != MEAN:
        return (Term(1, False),) if reduction == SUM else None
    return (Term(_total_weight(given, result[1]) if "ignore_index" in given else given["self"].numel(), True),)


def _total_weight(given: dict[str, Any], reported: Tensor) -> Tensor:
    if reported.device.type != "xla" and reported.element_size() > 2:
        return reported.detach()
    # torch_xla reports a constant, and 16 bits cannot count far.
    counted, weights = given["target"] != given["ignore_index"], given["weight"]
    total: Tensor = (counted if weights is None else weights[given["target"] * counted] * counted).float().sum()
    return total


def _divided(terms: Terms, by: Any, is_of_the_data: bool) -> Terms:
    """A mean is also divided by a temperature, say, which changes by itself and is no count."""
    if getattr(by, "requires_grad", False):
        return terms
    counts = is_of_the_data or isinstance(by, (int, torch.SymInt))
    return tuple(Term(_product(term.divisor, by), True) if counts or not term.is_mean else term for term in terms)


def _product(first: Any, second: Any) -> Any:
    if isinstance(second, Tensor):
        return (
            second.reshape(()).to(torch.promote_types(second.dtype, torch.float32)) * first
        )  # a copy: the loss may edit it
    return first if isinstance(second, int) and second == 1 else first * second


def _is_an_anchor(weight: Tensor, other: Tensor) -> bool:
    return weight.ndim > 0 and not other.requires_grad and _is_like(weight, other)


def _is_like(tensor: Tensor, result: Tensor) -> bool:
    """Only a constant size can have been broadcast, and comparing others would tie a graph to them."""
    pairs = zip(tensor.shape, result.shape)
    return tensor.ndim == result.ndim and not any(_is_one(size) and not _is_one(wide) for size, wide in pairs)


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


@functools.lru_cache(maxsize=None)
def _name(op: Any) -> str:
    if getattr(op, "namespace", None) != "aten" or not hasattr(op, "overloadpacket"):
        return ""
    name = re.sub("^_+|(_copy)?_*$", "", op.overloadpacket.__name__)
    name = "sum" if name == "nansum" else name
    is_criterion = "reduction" in argument_names(op) and "backward" not in name
    return "loss" if is_criterion else name
