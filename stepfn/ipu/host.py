"""The host's copy of a model that PopTorch has wrapped, and the private names of torch needed to look at it.

PopTorch gives parameters and buffers a class that downloads all the weights when any attribute is read.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


def peek(tensor: Tensor, attribute: str) -> Any:
    """An attribute that does not depend on the tensor's values, read without a download."""
    with torch._C.DisableTorchFunction():
        return getattr(Tensor, attribute).__get__(tensor)


def named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def versions(tensors: Sequence[tuple[str, Tensor]]) -> dict[str, int]:
    """A number for each tensor that grows when it is edited in place."""
    return {name: peek(tensor, "_version") for name, tensor in tensors}


def traced_facts(model: nn.Module, training: bool) -> dict[str, object]:
    """What a compiled program has fixed about the model."""
    facts: dict[str, object] = {}
    for name, tensor in named_tensors(model):
        facts[f"the tensor {name!r}"] = (id(tensor), peek(tensor, "dtype"))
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


def classes_of(model: nn.Module) -> list[tuple[Tensor, type]]:
    return [(tensor, type(tensor)) for _, tensor in named_tensors(model)]


def restore_classes(classes: Sequence[tuple[Any, type]]) -> None:
    for tensor, kind in classes:
        tensor.__class__ = kind


def keep_state_dicts_plain(model: nn.Module) -> list[RemovableHandle]:
    """A detached buffer inherits PopTorch's class, which neither a deep copy nor a safe load accepts."""
    return [module._register_state_dict_hook(_unwrap_buffers) for module in model.modules() if module._buffers]


def _unwrap_buffers(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, buffer in module._buffers.items():
        value = state.get(prefix + name)
        if value is not None and value is not buffer:  # with `keep_vars`, the caller wants the buffer itself
            with torch._C.DisableTorchFunction():
                state[prefix + name] = Tensor.detach(value)
