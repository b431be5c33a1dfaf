"""Counting skipped windows and scaling fp16's loss on the device, and raising the alarm from the host."""

from __future__ import annotations

import warnings
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from ..core import internals
from ..core.devices import start_download
from ..core.errors import StepError

MOST_SKIPS_IN_A_ROW = 50
# Reading from an accelerator waits for it.
WINDOWS_BETWEEN_READS = 50
# The schedule of torch.amp.GradScaler.
INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
# A scale that reached 0 or infinity could never come back.
SCALE_RANGE = (2.0**-24, 2.0**96)


class LossScale(NamedTuple):
    value: Tensor
    clean_windows: Tensor


class Health(NamedTuple):
    streak: Tensor  # non-finite windows in a row
    alarm: Tensor  # the longest streak that fp16's search for a scale does not explain
    scale: LossScale | None

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.streak, self.alarm, *(self.scale or ()))


def initial_health(device: torch.device, scaled: bool, accumulate: int) -> Health:
    streak, alarm = (torch.zeros((), dtype=torch.int32, device=device) for _ in range(2))
    return Health(streak, alarm, initial_scale(device, accumulate) if scaled else None)


def next_health(health: Health, loss: Tensor, nonfinite: Tensor, skipped: Tensor) -> Health:
    if health.scale is None and internals.is_free_to_read(skipped) and not (skipped or health.streak):
        return health  # the usual case, without the arithmetic
    # An empty window is skipped though finite: it neither extends a streak nor ends it.
    streak = (health.streak + nonfinite) * skipped
    if health.scale is None:
        return Health(streak, torch.maximum(health.alarm, streak), None)
    unexplained = ~loss.isfinite() | (health.scale.value <= 1) | (streak >= MOST_SKIPS_IN_A_ROW)
    alarm = torch.maximum(health.alarm, streak * (nonfinite & unexplained))
    return Health(streak, alarm, next_scale(health.scale, nonfinite, skipped))


def initial_scale(device: torch.device, accumulate: int) -> LossScale:
    # The loss is also divided by `accumulate`. Beyond 128, that would leave small gradients to underflow.
    value = min(INITIAL_SCALE * 2 ** max(accumulate.bit_length() - 8, 0), SCALE_RANGE[1])
    return LossScale(
        torch.tensor(value, dtype=torch.float32, device=device), torch.zeros((), dtype=torch.int32, device=device)
    )


def next_scale(scale: LossScale, overflowed: Tensor, skipped: Tensor) -> LossScale:
    clean = (scale.clean_windows + ~skipped) * ~overflowed
    grows = clean >= GROWTH_INTERVAL
    value = torch.where(overflowed, scale.value / 2, torch.where(grows, scale.value * 2, scale.value))
    return LossScale(value.clamp(*SCALE_RANGE), clean * ~grows)


class Alarm:
    """Warns of the first skipped window, and raises when there have been too many in a row."""

    def __init__(self, device: torch.device) -> None:
        self._copies_ahead = device.type == "cuda"
        self._windows_between_reads = {"cpu": 1, "cuda": WINDOWS_BETWEEN_READS // 2}.get(
            device.type, WINDOWS_BETWEEN_READS
        )
        self._warned = False
        self._arriving: Callable[[], Tensor] | None = None

    def check(self, health: Health, windows: int) -> None:
        if windows % self._windows_between_reads:
            return
        alarm = health.alarm
        if self._copies_ahead:  # read at a fixed window, so that all ranks raise together
            arrived, self._arriving = self._arriving, start_download(alarm)
            if arrived is None:
                return
            alarm = arrived()
        streak = self.warn(alarm)
        if streak >= MOST_SKIPS_IN_A_ROW:
            health.streak.zero_()
            health.alarm.zero_()
            self.forget()
            raise StepError(
                f"{streak} updates in a row were skipped because the gradient was not finite, so the model is not "
                "training. Look for NaN or infinity in the data and the loss, or lower the learning rate. "
                "`torch.autograd.set_detect_anomaly(True)` finds the operation."
            )

    def forget(self) -> None:
        self._arriving = None

    def warn(self, alarm: Tensor) -> int:
        """Read the longest streak, and warn if it is the first."""
        streak = int(alarm.item())
        if streak and not self._warned:
            self._warned = True
            warnings.warn(
                "stepfn skipped an update because the gradient was not finite. Weights, optimizer state and buffers "
                "are as they were before that window. Later skips show only in `StepOutput.skipped`.",
                RuntimeWarning,
                stacklevel=8,
            )
        return streak
