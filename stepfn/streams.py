"""The random streams that a loss may draw from: torch's, Python's and numpy's."""

from __future__ import annotations

import random
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import Backend


class Streams(NamedTuple):
    host: Tensor
    device: Any
    python: Any
    numpy: Any


def get_streams(backend: Backend) -> Streams:
    numpy = sys.modules.get("numpy.random")
    return Streams(torch.get_rng_state(), backend.random_state(), random.getstate(), numpy and numpy.get_state())


def set_streams(backend: Backend, streams: Streams) -> None:
    torch.set_rng_state(streams.host)
    if streams.device is not None:
        backend.set_random_state(streams.device)
    random.setstate(streams.python)
    if streams.numpy is not None:
        sys.modules["numpy.random"].set_state(streams.numpy)
