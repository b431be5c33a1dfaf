"""Checking an update that runs as pieces against the optimizers' own `step`. Both run on twins of the optimizers."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ...body.norms import Policy
from ...parts.optimizers import Owned, step_eagerly
from ..foreign.contents import Contents, spread
from ..foreign.program import State
from ..programs import Ready, raised
from .rehearsal import WIDE_NOISE, Parked, Rehearsal
from .sketches import Sketches, first_fault, sketch
from .updates import ROUNDING


def foreign_fault(policy: Policy, owned: Owned, ready: Ready, state: State) -> tuple[str | None, bool]:
    """What is wrong with the program, and whether its update is skipped. Nothing is changed."""
    contents, reading, _, window, *_ = state
    mean, names = window.mean(owned.params), list(owned.names.values())
    verdict = state.verdict(policy)
    if verdict.skipped:
        return None, True
    trained = [param for param in owned.params if param.requires_grad]
    touched, stream = [*trained, *reading.tensors, *mean.grads.values()], torch.get_rng_state()

    def outcome(twin: Contents) -> Sketches:
        found = {f"the update of {owned.names[param]}": sketch(param, before[param]) for param in trained}
        if twin.changes() is None:
            return {**found, "the optimizer's entries": sketch("others")}
        for place in (*contents.tensors, *contents.numbers):
            holder, key, name, owner = twin.slots[place]
            old = before[reading.values[place]] if isinstance(reading.values[place], Tensor) else None
            for number, value in enumerate(spread([holder[key]])):
                label = f"the update of {name}" + ("" if owner is None else f" for {names[owner]}")
                found[f"{label} ({place}.{number})" if label in found else label] = sketch(value, old)
        return found

    @contextlib.contextmanager
    def on_a_twin() -> Iterator[Contents]:
        places = [tensor.data for tensor in touched]  # the optimizer may give them other memory
        try:
            yield contents.twin(reading.values, owned.params)
        finally:
            for tensor, place in zip(touched, places):
                tensor.data = place
            before.restore()

    def compiled() -> Sketches:
        with on_a_twin() as twin:
            with Rehearsal(stream):
                ready._replace(call=lambda: ready.call()._replace(state=state._replace(contents=twin))).run()
            return outcome(twin)

    def eager(seed: int, strength: float) -> Sketches:
        with on_a_twin() as twin:
            for grad in mean.grads.values() if strength else ():  # so that a sign on its edge falls both ways
                grad.mul_(1 + strength * WIDE_NOISE * torch.finfo(torch.float32).eps)
            with Rehearsal(stream, seed, strength):
                step_eagerly(twin.optimizers, mean.loss, mean.grads.copy(), verdict)
            return outcome(twin)

    try:
        before = Parked.of(touched)
        dtypes = {tensor.dtype for tensor in (*trained, *reading.tensors) if tensor.is_floating_point()}
        rounding = max(ROUNDING, *(4 * torch.finfo(dtype).eps for dtype in dtypes))
        return first_fault(compiled(), eager(0, 0), rounding, eager), False
    except Exception as error:
        return raised(error), False
