"""Autocast."""

from __future__ import annotations

import warnings
from typing import Literal

import torch

from stepfn.core import internals
from stepfn.core.errors import StepError, check_choice

Precision = Literal["fp32", "bf16", "fp16"]
AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    check_choice("precision", precision, tuple(AUTOCAST_DTYPES))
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
