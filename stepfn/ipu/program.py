"""One compiled PopTorch executor: building it, keeping its weights current, sharing the device, releasing it."""

from __future__ import annotations

import contextlib
import traceback
import warnings
import weakref
from typing import Any, Sequence

import torch

from ..core.batches import Batch
from ..core.errors import StepError
from ..parts.losses import Forward
from ..steps.base import eval_mode
from . import host
from .graph import Graph, Result, pack, unpack
from .inputs import Shard
from .mirror import Mirror
from .sdk import explained_errors

# Programs over the same weights take turns on the device, so each must be able to find the others.
_OPEN: weakref.WeakSet[Program] = weakref.WeakSet()


class Program:
    """Trains if it has a `mirror`, and otherwise evaluates."""

    def __init__(self, poptorch: Any, options: Any, forward: Forward, example: Batch, mirror: Mirror | None) -> None:
        self._poptorch = poptorch
        self._options = options
        self._model = forward.model
        self._mirror = mirror
        self._graph = Graph(poptorch, forward, example, training=mirror is not None)
        self._tensors = host.named_tensors(self._model)
        self._facts = host.traced_facts(self._model, training=mirror is not None)
        self._versions = host.versions(self._tensors)
        self._host_may_be_edited = mirror is not None
        self._edit_overwritten = False
        self._warned = False
        self._executor: Any = None
        self._cleanup = contextlib.ExitStack()
        self.trace = self._graph.trace

    def compile(self, shards: Sequence[Shard]) -> None:
        """A failure leaves the model as it was."""
        try:
            # Tensors made in inference mode have no version, by which the trace finds the buffers that it edits.
            with explained_errors(self._poptorch), torch.inference_mode(False):
                if self._mirror is None:
                    self._compile_inference(shards)
                else:
                    self._compile_training(shards, self._mirror)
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

    def run(self, shards: Sequence[Shard]) -> list[Result]:
        with explained_errors(self._poptorch):
            self._upload_weights()
            if self._mirror is not None:  # after attaching, which restores the values of the last run
                self._executor.setOptimizer(self._mirror.refreshed())
            outputs = self._executor(*pack(shards))
        self._host_may_be_edited, self._versions = False, host.versions(self._tensors)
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
        self._free_device()
        # `destroy` restores no classes unless compiling succeeded.
        self._cleanup.callback(host.restore_classes, host.classes_of(self._model))
        self._executor = self._poptorch.trainingModel(self._graph, self._options, mirror.build())
        self._cleanup.callback(self._executor.destroy)
        self._executor.compile(*pack(shards))
        for handle in host.keep_state_dicts_plain(self._model):
            self._cleanup.callback(handle.remove)
        self._watch_downloads()

    def _compile_inference(self, shards: Sequence[Shard]) -> None:
        self._free_device()
        classes = host.classes_of(self._model)
        try:
            with eval_mode(self._model):
                self._executor = self._poptorch.inferenceModel(self._graph, self._options)
                self._cleanup.callback(self._executor.destroy)
                self._executor.compile(*pack(shards))
        finally:
            host.restore_classes(classes)  # compiling brings back those of a destroyed training executor

    def _watch_downloads(self) -> None:
        """Host access downloads the weights first, so a download is the sign of every edit that can be honoured."""
        download = self._executor.copyWeightsToHost

        def watched() -> None:
            if not self._host_may_be_edited and host.versions(self._tensors) != self._versions:
                self._edit_overwritten = True  # made through a plain alias, which downloads nothing
            download()
            self._host_may_be_edited = True
            if not self._warned and any(frame.f_code.co_name == "zero_grad" for frame, _ in traceback.walk_stack(None)):
                self._warned = True
                message = (
                    "zero_grad() downloads all the weights from the IPU, which zeroes its own gradients. Delete it."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)

        self._executor.copyWeightsToHost = watched

    def _upload_weights(self) -> None:
        if not self._executor.isAttachedToDevice():
            self._free_device()
            self._executor.attachToDevice()  # this uploads
        elif self._host_may_be_edited or host.versions(self._tensors) != self._versions:
            self._executor.copyWeightsToHostIfNeeded()  # an upload alone would discard training
            self._executor.copyWeightsToDevice()
        if self._edit_overwritten:
            self._edit_overwritten = False
            raise StepError(
                "A weight was edited through a tensor taken before the last window, such as an entry of an earlier "
                "`state_dict()`, and the device's weights have replaced that edit. Make it through the model, or "
                "take the `state_dict()` anew, and repeat this call."
            )

    def _free_device(self) -> None:
        for other in self._relatives():
            if other._executor.isAttachedToDevice():
                other._executor.detachFromDevice()  # this downloads weights, moments and the random state

    def _relatives(self) -> list[Program]:
        ours = {id(tensor) for _, tensor in self._tensors}
        others = (other for other in list(_OPEN) if other is not self)
        return [other for other in others if any(id(tensor) in ours for _, tensor in other._tensors)]
