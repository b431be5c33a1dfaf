"""The tensors that a loss may store in a model."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ...core.internals import own_buffers


class Held(NamedTuple):
    name: str
    holder: dict[str, Any]
    key: str
    tensor: Tensor
    is_buffer: bool


def held_tensors(model: nn.Module) -> list[Held]:
    """The modules' buffers, and the tensors among their plain attributes."""
    return [
        Held(f"the {kind} {prefix}{'.' * bool(prefix)}{key}", holder, key, value, kind == "buffer")
        for prefix, module in model.named_modules()
        for kind, holder in (("buffer", own_buffers(module)), ("attribute", vars(module)))
        for key, value in holder.items()
        if isinstance(value, Tensor)
    ]
