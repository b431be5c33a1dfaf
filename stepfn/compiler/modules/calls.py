"""One call of a compiled module, as a node in autograd's graph."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from ...core import bulk, internals
from ...core.errors import StepError
from ...core.gradients import Takers
from ...parts.backend import Backend
from ..dynamo.frontend import CapturedGraph
from ..handover import listening
from .halves import Halves, gradients

MOST_ELEMENTS_COPIED = 2**12


@dataclasses.dataclass
class ModuleCall:
    """It remembers enough to run again, in case backward is not the one that was compiled."""

    graph: CapturedGraph
    halves: Halves
    inputs: list[Any]
    backend: Backend
    halves_for: Callable[[list[Any], list[int]], Halves | None]  # given the inputs and the roots
    layouts: dict[int, Sequence[int]] = dataclasses.field(default_factory=dict)  # of the outputs
    takers: Takers = dataclasses.field(default_factory=dict)

    def run(self) -> list[Any]:
        halves = self.halves
        if not halves.differentiable:
            return halves.forward(self.inputs)[0]
        small = [at for at, value in enumerate(self.inputs) if _is_small_state(value) or at in halves.effects.changed]
        self._before = dict(zip(small, bulk.clones([self.inputs[at] for at in small])))
        self._streams = (torch.get_rng_state(), self.backend.random_state()) if halves.effects.draws else None
        self._autocast = torch.is_autocast_enabled(device := self.backend.device.type), torch.get_autocast_dtype(device)
        self._places = [at for at, value in enumerate(self.inputs) if getattr(value, "requires_grad", False)]
        # A checkpoint must get to drop these. Without one, autograd would refuse an edit that only a second run minds.
        self.packed = [
            at for at in self._places if not self.inputs[at].is_leaf and _top_saved_tensors_default_hooks(True)
        ]
        others = (at for at, value in enumerate(self.inputs) if isinstance(value, Tensor) and not value.is_inference())
        self._held = [at for at in others if at not in self._before and at not in self.packed]
        self._stamp = self._current_stamp()
        made = dict(zip(halves.differentiable, _Node.apply(self, *(self.inputs[at] for at in self._places))))
        outputs = vars(self).pop("outputs")
        return [made.get(first, output) for first, output in zip(halves.firsts, outputs)]  # type: ignore[arg-type]

    def let_go(self) -> None:
        for at in self.packed:
            self.inputs[at] = None

    def backward(self, kept: list[Any], given: Sequence[Tensor | None]) -> list[Tensor | None]:
        arriving = {at: grad for at, grad in zip(self.halves.differentiable, given) if grad is not None}
        is_plain = not torch.is_grad_enabled() and not any(map(_is_batched, arriving.values()))
        if is_plain and list(arriving) == self.halves.roots:
            found = self._through(self.halves, kept, arriving)
        else:
            kept.clear()
            found = self._from_the_start(arriving, is_plain) if arriving else {}
        return [found.get(at) for at in self._places]

    def _through(self, halves: Halves, kept: list[Any], arriving: dict[int, Tensor]) -> dict[int, Tensor]:
        kept += (_laid_out(grad, self.layouts[at]) for at, grad in arriving.items())
        if not self.takers:
            return dict(zip(halves.reached, halves.backward(kept)))
        taken = set()

        def hand_over(at: int, grad: Tensor, _: object) -> None:
            if (take := self.takers.get(self.inputs[at])) is not None:
                taken.add(at)
                take(grad)

        with listening(halves.backward, hand_over) as grads:
            grads.update(zip(halves.reached, halves.backward(kept)))
        return {at: grad for at, grad in grads.items() if at not in taken}

    def _from_the_start(self, arriving: dict[int, Tensor], is_plain: bool) -> dict[int, Tensor]:
        """For other roots, or for a backward pass that is batched or itself differentiated."""
        if self._stamp != self._current_stamp():
            raise StepError("The loss has edited a module's argument in place since the call. Edit a copy of it.")
        twice = torch.is_grad_enabled()
        inputs = [self._before[at].clone() if at in self._before else value for at, value in enumerate(self.inputs)]
        with self._as_it_was():
            halves = self.halves_for(inputs, list(arriving)) if is_plain else None
            if halves is not None:
                return self._through(halves, halves.forward(inputs)[1], arriving)
            for at in self._places:  # or the gradient would go on to other inputs that this one was made from
                inputs[at] = inputs[at].view_as(inputs[at])
            outputs = self.graph.module.forward(*inputs)
        return gradients([outputs[at] for at in arriving], inputs, list(arriving.values()), create_graph=twice)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        enabled, dtype = self._autocast
        now = torch.get_rng_state(), self.backend.random_state()
        try:
            self._set_streams(self._streams)
            with torch.enable_grad(), torch.autocast(self.backend.device.type, dtype, enabled):
                yield
        finally:
            self._set_streams(self._streams and now)

    def _set_streams(self, streams: Any) -> None:
        if streams:
            torch.set_rng_state(streams[0])
            self.backend.set_random_state(streams[1])

    def _current_stamp(self) -> list[tuple[int, int]]:
        return internals.edit_stamp(self.inputs[at] for at in self._held)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Any, *_: Tensor) -> tuple[Tensor, ...]:
        call.outputs, kept = call.halves.forward(call.inputs)
        results = tuple(call.outputs[at].detach() for at in call.halves.differentiable)
        call.layouts = {at: result.stride() for at, result in zip(call.halves.differentiable, results)}
        context.set_materialize_grads(False)  # a weight that only feeds an unused output must get no gradient
        context.save_for_backward(*(x for x in kept if isinstance(x, Tensor)), *(call.inputs[at] for at in call.packed))
        call.let_go()
        context.takers = call.takers
        context.call, context.sizes = call, [None if isinstance(value, Tensor) else value for value in kept]
        return results

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors = context.call, iter(context.saved_tensors)
        kept = [next(tensors) if size is None else size for size in context.sizes]
        call.inputs = [next(tensors) if at in call.packed else value for at, value in enumerate(call.inputs)]
        del tensors
        context.maybe_clear_saved_tensors()  # so that each is freed after its last use
        try:
            return None, *call.backward(kept, grads)
        finally:
            call.let_go()


def _is_small_state(value: Any) -> bool:
    """Such as a buffer, which the loss may edit before backward."""
    return type(value) is Tensor and not value.requires_grad and value.numel() <= MOST_ELEMENTS_COPIED


def _is_batched(grad: Tensor) -> bool:
    return is_legacy_batchedtensor(grad) or is_batchedtensor(grad)


def _laid_out(grad: Tensor, strides: Sequence[int]) -> Tensor:
    return grad if grad.stride() == strides else grad.new_empty_strided(grad.shape, strides).copy_(grad)
