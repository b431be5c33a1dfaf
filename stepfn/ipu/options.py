"""The `poptorch.Options` of a step: the user's, with the settings that the step depends on."""

from __future__ import annotations

from typing import Any

import torch

from ..core.errors import StepError, bad_argument


def step_options(poptorch: Any, given: Any, accumulate: int | None) -> Any:
    """A checked copy, since PopTorch freezes the options that it is handed. `accumulate` is `None` for evaluation."""
    if given is not None and not isinstance(given, poptorch.Options):
        fix = "pass the poptorch.Options itself; its `Training` and `Precision` setters return only a part of it"
        raise bad_argument("options", given, fix)
    options = poptorch.Options() if given is None else given.clone()
    _check_batching(poptorch, options)
    if accumulate is not None:
        _check_accumulation(poptorch, options.Training, accumulate)
    options.Training.gradientAccumulation(accumulate or 1)
    options.outputMode(poptorch.OutputMode.All)
    if not options.exists("random_seed"):
        with torch.random.fork_rng(devices=[]):  # `randomSeed` reseeds the host too
            options.randomSeed(torch.initial_seed() % 2**32)
    return options


def _check_batching(poptorch: Any, options: Any) -> None:
    if options.device_iterations != 1:
        reason = "the step runs one window per device call, so that schedules and hooks see every update"
        raise _contradiction(f"deviceIterations({options.device_iterations})", reason, "deviceIterations(1)")
    if options.input_group_size != 1:
        reason = "the step gives each replica rows of its own"
        raise _contradiction(f"input_group_size={options.input_group_size}", reason, "no inputReplicaGrouping")
    if options.replication_factor < 1:
        setting = f"replicationFactor({options.replication_factor})"
        raise _contradiction(setting, "a step needs a device", "replicationFactor(1)")
    if not options.defaultOutputMode() and options.output_mode != poptorch.OutputMode.All:
        setting = f"outputMode({poptorch.OutputMode(options.output_mode).name})"
        raise _contradiction(setting, "the step needs every micro-batch's loss", "OutputMode.All")
    if options.connection_type == poptorch.ConnectionType.Never:
        raise _contradiction("connectionType(Never)", "a step runs what it compiles", "ConnectionType.OnDemand")


def _check_accumulation(poptorch: Any, training: Any, accumulate: int) -> None:
    asked = training.gradient_accumulation
    if asked not in (1, accumulate):
        raise _contradiction(
            f"gradientAccumulation({asked})", f"the step has accumulate={accumulate}", f"accumulate={asked}"
        )
    if training.accumulation_and_replication_reduction_type != poptorch.ReductionType.Mean:
        setting = "accumulationAndReplicationReductionType(Sum)"
        raise _contradiction(setting, "a window's gradient is a mean", "ReductionType.Mean")


def _contradiction(setting: str, reason: str, fix: str) -> StepError:
    return StepError(f"The IPU options (or POPTORCH_DEFAULT_OPTIONS) set {setting}, but {reason}. Use {fix}.")
