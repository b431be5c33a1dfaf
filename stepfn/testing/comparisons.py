"""Comparing tensors by name, and wording the failure."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from ..core.errors import check_number

__tracebackhide__ = True

MOST_FAULTS_SHOWN = 10


def identical(ours: Tensor, theirs: Tensor) -> bool:
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())


def check_tolerances(rtol: float, atol: float) -> tuple[float, float]:
    return check_number("rtol", rtol, zero_allowed=True), check_number("atol", atol, zero_allowed=True)


def differences_of(rtol: float, atol: float, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """A line for each tensor that differs. One that a backend does not report is `None`, and is left out."""
    faults = [f"{name} exists on one side only" for name in sorted(ours.keys() ^ theirs.keys())]
    for name, value in ours.items():
        if isinstance(value, Tensor) and isinstance(theirs.get(name), Tensor):
            fault = _difference(rtol, atol, _widened(value), _widened(theirs[name]))
            faults += [f"{name} {fault}"] if fault else []
    return faults


def _difference(rtol: float, atol: float, ours: Tensor, theirs: Tensor) -> str | None:
    if identical(ours, theirs):
        return None
    # Against the largest entry, since rounding in a sum does not shrink with an entry that cancels to nearly 0.
    allowed = atol + rtol * float(theirs.abs().nan_to_num(0.0, 0.0).max())
    close = torch.isclose(ours, theirs, rtol=0.0, atol=allowed, equal_nan=True)
    if close.all():
        return None
    if ours.numel() == 1:
        return f"is {ours.item():.6g} against {theirs.item():.6g}"
    return f"differs by up to {float((ours - theirs)[~close].abs().max()):.3g}, where {allowed:.3g} is allowed"


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def fail_on(faults: Sequence[str], heading: str) -> None:
    if faults:
        raise AssertionError(listed(heading, faults))


def listed(heading: str, faults: Sequence[str]) -> str:
    hidden = len(faults) - MOST_FAULTS_SHOWN
    return "\n  ".join([heading, *faults[:MOST_FAULTS_SHOWN], *([f"and {hidden} more"] if hidden > 0 else [])])
