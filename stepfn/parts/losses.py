"""Calling the user's loss under autocast, and making sense of what it returns."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import warnings
from typing import Any, Callable, ContextManager, Literal, Mapping

import torch
from torch import Tensor, nn

from ..core import internals
from ..core.errors import StepError, bad_argument, check_callable

LossFn = Callable[..., Any]

CRITERION_MODULES = {"torch.nn.modules.loss", "torch.nn.functional"}
Precision = Literal["fp32", "bf16", "fp16"]
AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    """One forward pass under the step's precision. This is the code that the compiler captures."""

    model: nn.Module
    loss_fn: LossFn | None
    device_type: str
    precision: str
    autocast: torch.dtype | None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Any]:
        if self.autocast is None:
            return split_result(self._result(args, kwargs))
        with torch.autocast(self.device_type, self.autocast):
            return split_result(self._result(args, kwargs))

    def _result(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.loss_fn is None:
            return self.model(*args, **kwargs)
        return self.loss_fn(self.model, *args, **kwargs)


def run_eagerly(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Any]:
    """A tokenizer's output that is passed whole reaches the model as its `input_ids`, and fails far inside."""
    try:
        return forward(args, kwargs)
    except (AttributeError, TypeError) as error:
        loss_fn = getattr(forward.loss_fn, "fn", forward.loss_fn)
        if loss_fn is None and args and isinstance(args[0], Mapping) and _takes_by_name(forward.model, args[0]):
            raise StepError(
                f"The model was given a {type(args[0]).__name__} as its first argument, but takes its entries by name. "
                "Unpack it, as in `step(**batch)`."
            ) from error
        raise


def _takes_by_name(model: nn.Module, batch: Mapping[Any, Any]) -> bool:
    """In a wrapper, such as DDP's or PEFT's, the names show further in."""
    outermost = internals.submodules(model)[:4]
    return any(
        not set(batch).isdisjoint(list(inspect.signature(module.forward).parameters)[:1]) for module in outermost
    )


def without_users_compile(forward: Forward) -> ContextManager[Any]:
    """The step's own graph takes in what the user has compiled, which so need not be compiled for a few eager calls."""
    is_compiled = any(map(internals.is_compiled, (forward.loss_fn, *internals.submodules(forward.model))))
    can_switch = is_compiled and torch.__version__ >= (2, 9)  # type: ignore[operator]
    return torch.compiler.set_stance("force_eager") if can_switch else contextlib.nullcontext()


def check_model_and_loss(model: object, loss_fn: object) -> None:
    if not isinstance(model, nn.Module):
        raise bad_argument("model", model, "pass an nn.Module; several go into one nn.ModuleDict")
    check_callable("loss_fn", loss_fn)
    lineage = loss_fn.__mro__ if isinstance(loss_fn, type) else (loss_fn, *type(loss_fn).__mro__)
    if any(getattr(item, "__module__", None) in CRITERION_MODULES for item in lineage):
        raise StepError(
            f"loss_fn={loss_fn!r} is a criterion, but loss_fn is called with the model and the batch. Write:\n"
            "    def loss_fn(model, x, y):\n"
            "        return criterion(model(x), y)"
        )


def split_result(result: Any) -> tuple[Tensor, Any]:
    """The scalar loss in what `loss_fn` returned, and the rest."""
    loss: Any
    aux: Any
    if isinstance(result, Tensor):
        loss, aux = result, None
    elif isinstance(result, Mapping):
        loss, aux = result.get("loss"), result
    elif hasattr(result, "loss"):
        loss, aux = result.loss, result
    elif isinstance(result, (tuple, list)) and len(result) > 0:
        loss, aux = result[0], tuple(result[1:])
        if len(aux) < 2:
            aux = aux[0] if aux else None
    else:
        loss, aux = None, None
    if not isinstance(loss, Tensor):
        raise StepError(
            f"The loss is missing from what loss_fn (or the model) returned, a {type(result).__name__}. Return a "
            "scalar tensor, a tuple that starts with one, or a mapping or object with a `loss` entry. "
            "A Hugging Face model has one only when it is given `labels`."
        )
    if loss.numel() != 1:
        raise StepError(
            f"The loss must be a scalar, but it has shape {tuple(loss.shape)}. Return its mean; "
            "if this is the model's output, pass a loss_fn."
        )
    return (loss.reshape(()) if loss.ndim else loss), aux


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    dtype = AUTOCAST_DTYPES[precision]
    if dtype is not None and not _autocast_works(device, dtype):
        raise StepError(
            f"precision={precision!r} is not available on {device} with torch {torch.__version__}. "
            'Use precision="fp32".'
        )
    return dtype


def refuse_outer_autocast() -> None:
    # It would cover backward and the update too, and keep casts of weights that have since changed.
    if internals.any_autocast_enabled():
        raise StepError(
            'The step was called inside torch.autocast. Remove that block and build the step with precision="bf16" '
            'or "fp16".'
        )


def _autocast_works(device: torch.device, dtype: torch.dtype) -> bool:
    # Where it cannot, torch raises, or warns and switches autocast off.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with torch.autocast(device.type, dtype), torch.no_grad():
                one = torch.ones(1, 1, dtype=torch.float32, device=device)
                return (one @ one).dtype == dtype
        except RuntimeError:
            return False
