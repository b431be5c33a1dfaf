"""One compiled PopTorch executor: building it, keeping its weights current, sharing the device, releasing it."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Sequence

import torch

from ..core.batches import Batch
from ..core.errors import StepError
from ..parts.losses import Forward
from ..steps.base import eval_mode
from . import host
from .graph import Graph, Result, pack, unpack
from .guards import Guards
from .inputs import Shard
from .mirror import Mirror
from .sdk import explained_errors
from .weights import Weights

# Programs over the same weights take turns on the device, so each must be able to find the others.
_OPEN: weakref.WeakSet[Program] = weakref.WeakSet()


class Program:
    """Trains if it has a `mirror`, and otherwise evaluates."""

    def __init__(self, poptorch: Any, options: Any, forward: Forward, example: Batch, mirror: Mirror | None) -> None:
        self._poptorch = poptorch
        self._options = options
        self._model = forward.model
        self._mirror = mirror
        with torch.inference_mode(False):  # or the copies could not be edited outside it
            self._weights = Weights(self._model)
        self._graph = Graph(poptorch, forward, self._weights, example, training=mirror is not None)
        self._facts = host.traced_facts(self._model, training=mirror is not None)
        self._guards: Guards | None = None
        self._executor: Any = None
        self._cleanup = contextlib.ExitStack()
        self.trace = self._graph.trace

    def compile(self, shards: Sequence[Shard]) -> None:
        """A failure leaves the model as it was."""
        try:
            with explained_errors(self._poptorch), torch.inference_mode(False):
                if self._mirror is None:
                    self._compile_inference(shards)
                else:
                    self._compile_training(shards, self._mirror)
            self._guards = self._find_guards()
        except BaseException:
            self.close()
            if self._mirror is not None:
                self._mirror.abandon()
            raise
        _OPEN.add(self)

    def check_model(self) -> None:
        now = host.traced_facts(self._model, training=self._mirror is not None)
        if now != self._facts:
            what = next(key for key in (*self._facts, *now) if self._facts.get(key) != now.get(key))
            raise StepError(
                f"Since PopTorch traced the model, {what} has changed, and the device would ignore that. "
                "Change it back, or close this step and build a new one."
            )
        if self._guards is not None:
            self._guards.check()

    def run(self, shards: Sequence[Shard]) -> list[Result]:
        with explained_errors(self._poptorch):
            self._upload_weights()
            if self._mirror is not None:  # after attaching, which restores the values of the last run
                self._executor.setOptimizer(self._mirror.refreshed())
            outputs = self._executor(*pack(shards))
            if self._mirror is None:
                self._weights.catch_up()
            else:
                self._weights.fall_behind()
        return unpack(outputs, self.trace)

    @property
    def random_state(self) -> list[int]:
        return list(self._executor.rng_state)

    @random_state.setter
    def random_state(self, state: list[int]) -> None:
        self._executor.rng_state = list(state)

    def close(self) -> None:
        """Download the weights, free the device, and give the model's tensors their classes back."""
        _OPEN.discard(self)
        self._cleanup.close()

    def _compile_training(self, shards: Sequence[Shard], mirror: Mirror) -> None:
        if any(other._mirror is not None for other in self._relatives()):
            raise StepError("Another IPU step is training this model. Call its `close()` before using this one.")
        copies = {id(weight.own): weight.copy for weight in self._weights.items}
        self._start(self._poptorch.trainingModel(self._graph, self._options, mirror.build(copies)), shards)
        self._cleanup.enter_context(self._weights.watched())
        self._cleanup.callback(self._weights.download)

    def _compile_inference(self, shards: Sequence[Shard]) -> None:
        with eval_mode(self._model):
            self._start(self._poptorch.inferenceModel(self._graph, self._options), shards)

    def _start(self, executor: Any, shards: Sequence[Shard]) -> None:
        self._free_device()
        self._executor = executor
        self._cleanup.callback(executor.destroy)
        executor.compile(*pack(shards))
        passes = self._options.Training.gradient_accumulation  # of the first replica, whose buffers are downloaded
        edits = {name: count * passes for name, count in self.trace.edits.items()}
        self._weights.connect(executor.copyWeightsToHost, self._graph.trained, edits)

    def _find_guards(self) -> Guards:
        # The model's modes are among the facts, or else set by the step. What the trace wrote is a result.
        modes = [(id(module), "training") for module in self._model.modules()]
        results = [(id(write.holder), write.name) for write in self.trace.writes]
        return Guards(self._graph.roots, self.trace.reads, [*modes, *results], self.trace.captured)

    def _upload_weights(self) -> None:
        self._free_device()
        edited = self._weights.take_edits()
        if not self._executor.isAttachedToDevice():
            self._executor.attachToDevice()  # this uploads
        elif edited:
            self._executor.copyWeightsToDevice()

    def _free_device(self) -> None:
        for other in self._relatives():
            if other._executor.isAttachedToDevice():
                other._weights.download()
                other._executor.detachFromDevice()  # this downloads the moments and the random state

    def _relatives(self) -> list[Program]:
        ours = {id(weight.own) for weight in self._weights.items}
        others = (other for other in list(_OPEN) if other is not self)
        return [other for other in others if any(id(weight.own) in ours for weight in other._weights.items)]
