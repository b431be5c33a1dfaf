"""A strict stand-in for PopTorch 3.4 that trains on the CPU.

It keeps its own weights, moments and hyperparameters, runs `forward` in Python once, and repeats PopTorch's errors and
its silent surprises. It says nothing about speed, memory, unsupported operations or the IPU's rounding.
"""

from . import optim
from .executor import PoplarExecutor, inferenceModel, trainingModel
from .machine import Error, machine
from .options import ConnectionType, Options, OutputMode, ReductionType
from .tape import identity_loss

__all__ = [
    "ConnectionType",
    "Error",
    "Options",
    "OutputMode",
    "PoplarExecutor",
    "ReductionType",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "machine",
    "optim",
    "trainingModel",
]


def ipuHardwareIsAvailable(num_ipus=1):
    return False  # as under the IPU Model
