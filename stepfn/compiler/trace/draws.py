"""Giving a rule's extra passes the random numbers of the first, within one graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def draws(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    # Fused attention and recurrent kernels are tagged as random even when they take no dropout.
    given = {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}
    rates = [argument.name for argument in op._schema.arguments if argument.name in ("dropout_p", "dropout")]
    return not rates or bool(given.get(rates[0]))


class SharedDraws(TorchDispatchMode):
    """Records the draws of the first pass that it covers, and hands them to each later one."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorded: list[Tensor] = []
        self._upcoming: Iterator[Tensor] | None = None

    def rewind(self) -> None:
        self._upcoming = iter(self._recorded)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws(op, args, kwargs):
            return op(*args, **kwargs)
        if op is aten.native_dropout.default:
            return self._dropout(*args, **kwargs)
        name = op.overloadpacket.__name__
        values_read = args[1:] if name.endswith(("_", "_like")) else args
        if any(isinstance(value, Tensor) for value in values_read):
            raise NotImplementedError(f"{name} depends on its input, so a rule's passes cannot share its result")
        if self._upcoming is None:
            result = op(*args, **kwargs)
            self._recorded.append(result.clone())
            return result
        return args[0].copy_(next(self._upcoming)) if name.endswith("_") else next(self._upcoming).clone()

    def _dropout(self, tensor: Tensor, rate: float, train: bool | None) -> Any:
        if self._upcoming is None or train is False:
            result, mask = aten.native_dropout.default(tensor, rate, train)
            self._recorded += [] if train is False else [mask]
            return result, mask
        mask = next(self._upcoming)
        # The same arithmetic as forward, in the form for which the CPU reads the mask as bytes.
        return aten.native_dropout_backward.default(tensor, mask, 0.0 if rate == 1 else 1 / (1 - rate)), mask
