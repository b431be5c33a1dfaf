"""Functions of tensors as CUDA graphs. A graph reads fixed addresses, so what moves is copied in, and results out."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, _debug_has_internal_overlap
from torch._C import _increment_version
from torch._C._dynamo.guards import TensorGuards

from ...core import bulk
from ...core.errors import first_line
from ...parts.backend import Backend
from ...parts.plan import REPLAY, Planner
from ...parts.report import logger
from ..check import next_check
from ..check.replays import replay_fault
from ..trace.tracing import NotYet, flatten_result
from . import driver

MOST_RECORDINGS = 64
MOST_REMEMBERED = 512
MOST_POSTPONEMENTS = 8


class Job(NamedTuple):
    """`function(values)` must take from `values` every tensor that it does not write to."""

    function: Callable[[list[Any]], Any]
    written: Sequence[int]
    rounding: float


class _Recording:
    def __init__(self, capture: Callable[..., Any], job: Job, values: list[Any], moving: set[int]) -> None:
        self._tensors = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
        self._fixed = [index for index in self._tensors if index not in moving]
        self._addresses = [values[index].data_ptr() for index in self._fixed]
        self._alike = TensorGuards(
            *map(values.__getitem__, self._tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self._moving, self._written = sorted(moving), job.written
        with torch.inference_mode(False), torch.no_grad():
            given = [_slot(value) if index in moving else value for index, value in enumerate(values)]
            self._slots = [given[index] for index in self._moving]
            self.graph, result = capture(lambda: job.function(given))
            outputs, self._assemble = flatten_result(result, given)
            self._outputs = list(map(_unowned, outputs))

    def fits(self, values: list[Any]) -> bool:
        alike = self._alike(*map(values.__getitem__, self._tensors))
        return alike and list(map(Tensor.data_ptr, map(values.__getitem__, self._fixed))) == self._addresses

    def replay(self, values: list[Any]) -> Any:
        bulk.copy_all_(self._slots, [values[index] for index in self._moving])
        self.graph.replay()
        _increment_version([values[index] for index in self._written])
        return self._assemble(bulk.clones(self._outputs), values)


@dataclasses.dataclass
class _History:
    """Of the calls of one kind and one set of sizes."""

    latest: dict[int, tuple[Any, int]] = dataclasses.field(default_factory=dict)  # each tensor, and its address
    moving: set[int] = dataclasses.field(default_factory=set)
    postponements: int = 0


class Recordings:
    def __init__(self, backend: Backend, planner: Planner) -> None:
        self._backend, self._planner = backend, planner
        self._capturer = driver.Capturer(backend.device)
        self._histories: dict[Hashable, _History] = {}
        self._recordings: dict[Hashable, _Recording] = {}
        self._due: dict[Hashable, int] = {}

    def replay(self, kind: Hashable, values: list[Any], job: Callable[[], Job]) -> Any:
        """The job's result. `None` until it has been seen twice and so recorded, and then nothing has run.

        `kind` is all that it depends on besides `values`.
        """
        key = (kind, self._capturer.stream(), *[value for value in values if type(value) is int])
        recording = self._recordings.get(key)
        if recording is None or not recording.fits(values):
            self._recordings.pop(key, None)
            self._observe(key, values, job())
            return None
        if self._due.get(kind, 0) <= self._planner.calls:
            fault = replay_fault(recording.replay, *job(), values, self._backend)
            if fault:
                self._forget()
                self._planner.reject(REPLAY, fault)
                return None
            self._due[kind] = next_check(self._planner.calls)
        return recording.replay(values)

    def _observe(self, key: Hashable, values: list[Any], job: Job) -> None:
        if len(self._histories) >= MOST_REMEMBERED:
            del self._histories[next(iter(self._histories))]
        history = self._histories.setdefault(key, _History())
        tensors = {index: value for index, value in enumerate(values) if isinstance(value, Tensor)}
        before, history.latest = history.latest, {i: (weakref.ref(t), t.data_ptr()) for i, t in tensors.items()}
        moved = {i for i, (ref, at) in before.items() if ref() is not tensors[i] or at != tensors[i].data_ptr()}
        history.moving |= moved.difference(job.written)
        if not before or not moved.isdisjoint(job.written) or history.postponements >= MOST_POSTPONEMENTS:
            return
        copyable = not any(_debug_has_internal_overlap(tensors[index]) == 1 for index in history.moving)
        if not (copyable and all(map(bulk.pays, tensors.values()))):
            self._planner.decline(REPLAY, "the loss reads an expanded tensor, or one on the host")
        elif len(self._recordings) < MOST_RECORDINGS:
            self._record(key, history, values, job)

    def _record(self, key: Hashable, history: _History, values: list[Any], job: Job) -> None:
        sibling = next((recording.graph for recording in self._recordings.values()), None)
        try:
            self._recordings[key] = _Recording(
                lambda function: self._capturer.capture(function, sibling), job, values, history.moving
            )
        except NotYet:
            history.postponements += 1
        except Exception as error:
            logger.debug("Recording a CUDA graph failed", exc_info=True)
            self._forget()
            self._planner.decline(REPLAY, first_line(error))

    def _forget(self) -> None:
        self._recordings.clear()
        self._histories.clear()


def _slot(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _unowned(output: Tensor) -> Tensor:
    """Its memory goes back to the graphs' pool, for other graphs to use."""
    storage = output.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), output.device, storage.nbytes())
    return output.new_empty(0).set_(borrowed, output.storage_offset(), output.shape, output.stride())
