"""Collective calls, and the error for ranks that do not make the same ones."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.errors import StepError


def out_of_step(sign: str) -> StepError:
    return StepError(
        f"The ranks are not making the same calls, or one has stopped: {sign}. A rank that runs out of data must go on "
        "calling the step, with any batch and a count of 0."
    )


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    """Around collectives, which fail when the group's timeout passes or a peer has gone."""
    try:
        yield
    except RuntimeError as error:
        raise out_of_step(str(error).splitlines()[0]) from error


def gathered_sum(values: Tensor, group: Any = None) -> Tensor:
    """Not an all-reduce: gloo aborts the process if that meets another rank's all-reduce of gradients."""
    parts = [torch.empty_like(values) for _ in range(dist.get_world_size(group))]
    with in_step():
        dist.all_gather(parts, values, group)
    return torch.stack(parts).sum(0)


def collectives_so_far(group: Any, device: torch.device) -> int | None:
    """`None` if the group's backend does not count them."""
    try:
        return int(group._get_backend(device)._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None
