"""Checking a program that runs the loss.

The program is rehearsed and undone. Then the user's Python runs, once, so its side effects are this call's. If the two
agree the program runs for good, so that no result depends on which calls are checked.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, as_tensor

from ...body.close import Outcome, grad_scale, settled
from ...body.health import Health
from ...body.mean import Mean, merge
from ...body.rules import apply_rule
from ...core import buffers
from ...core.batches import Batch
from ...core.divisors import watching
from ...core.gradients import Gradients, gradients_of, swapped
from ...core.interrupts import holding
from ...core.trees import detached, detached_tensor, leaves_of, map_tensors
from ...parts.backend import Backend
from ...parts.losses import Forward
from ...parts.optimizers import Owned
from ...parts.plan import LOSS, UPDATE, WHOLE_STEP
from ...parts.recipe import Pass, Recipe
from ..bodies import FlatMean, Made, UpdateState, count_of
from ..dynamo.frontend import CapturedGraph, PythonDraws
from ..dynamo.graphs import values_in
from ..programs import Ready, raised
from .rehearsal import Parked, Rehearsal, SameDraws
from .sketches import Sketches, distance, first_fault, sketch, sketches_of
from .updates import update_fault, updated_tensors

GRADIENT_OF = "the gradient of "
COUNT = "the count"
HOST_STREAM = "torch's random stream"
# The loss, and then the values in `aux`.
Compute = Callable[[], Sequence[Any]]


class Training(NamedTuple):
    recipe: Recipe
    owned: Owned
    health: Health


class Trial(NamedTuple):
    """A call that has left Dynamo before any side effect but its draws from Python's streams."""

    ready: Ready
    graph: CapturedGraph
    inputs: Sequence[Any]
    python_draws: PythonDraws
    counted: bool


class Finding(NamedTuple):
    result: Pass | None  # `None` leaves the call to the eager path, with nothing changed
    passed: bool = False  # it has neither passed nor a fault if the gradient overflowed
    fault: str | None = None
    part: str = LOSS


class _Ran(NamedTuple):
    sketches: Sketches
    values: Sequence[Any]
    grads: Gradients
    divisors: Sequence[Any]
    stream: Tensor


class PassCheck:
    def __init__(self, trial: Trial, forward: Forward, backend: Backend, batch: Batch, training: Training | None):
        self._ready, self._graph, self._inputs, self._python_draws, self._counted = trial
        self._forward, self._backend, self._batch, self._training = forward, backend, batch, training
        self._params = training.owned.params if training else []
        self._streams = torch.get_rng_state(), backend.random_state()
        places = buffers.places(forward.model).items()
        self._buffers = {f"the buffer {name}": (slots, key, slots[key]) for name, (slots, key) in places}
        held = {name: tensor for name, (_, _, tensor) in self._buffers.items() if _is_watchable(tensor)}
        edited = [tensor for tensor in self._ready.edited() if tensor not in set(held.values())]
        self._watched: dict[str, Any] = held | {f"edited tensor {n}": tensor for n, tensor in enumerate(edited)}
        self._same_draws = False
        joined = self._ready.part == WHOLE_STEP
        self._rule = training.recipe.grad_rule if training and joined else None
        updated = updated_tensors(self._params, self._ready.call().state[2]) if joined else []
        self._before = Parked([*self._watched.values(), *self._ready.changed(), *updated])

    def run(self) -> Finding:
        got, fault, part = self._rehearse()
        want, eager, keep = self._run_python()
        overflows = _overflowed(got) + _overflowed(want)
        # In fp16, rounding decides whether a gradient at the edge of the range overflows.
        undecided = overflows == 1 and self._training is not None and self._training.health.scale is not None
        if not (fault or undecided):
            want |= self._others_as_captured()
            if (COUNT in want) != (COUNT in got):  # what the user has compiled hides it
                got.pop(COUNT, None), want.pop(COUNT, None)
            rebound = self._match_rebound(got, want)
            if overflows == 2:
                got, want = _finite_part(got, want), _finite_part(want, want)
            fault = first_fault(got, want, self._graph.rounding, self._run_captured)
            if fault and self._ready.program.effects.draws and not self._backend.draws_as_eager:
                fault = self._fault_apart_from_draws(want)
            part = WHOLE_STEP if self._rule else LOSS
            if not fault:
                return Finding(self._run_for_good(eager, rebound), passed=not overflows)
        return Finding(keep(), fault=fault, part=part)

    def _fault_apart_from_draws(self, want: Sketches) -> str | None:
        """The captured graph is the go-between: it draws as the Python does, and can run again with the program's."""
        captured, rounding = self._run_captured(0, 0), self._graph.rounding
        shared = {name: item for name, item in want.items() if name in captured}
        if fault := first_fault({name: captured[name] for name in shared}, shared, rounding, self._run_captured):
            return fault
        self._same_draws = True
        (got, fault, _), captured = self._rehearse(), self._run_captured(0, 0)
        fault = fault or first_fault(got, captured | {HOST_STREAM: got[HOST_STREAM]}, rounding, self._run_captured)
        self._same_draws = False
        return fault

    def _rehearse(self) -> tuple[Sketches, str | None, str]:
        """What the program gives, a fault that needs no comparison with the loss, and the part that has it."""
        try:
            with self._from_the_start() as rehearsal:
                made: Made = self._ready.run()
            got = self._sketches(made.outputs, made.gradients(self._params), made.divisors) | self._effects(
                rehearsal.stream()
            )
            return got, made.outcome and self._update_fault(made, made.outcome), UPDATE
        except Exception as error:
            return {}, raised(error), self._ready.part
        finally:
            self._before.restore()

    def _update_fault(self, made: Made, outcome: Outcome) -> str | None:
        assert self._training is not None
        (recipe, owned, _), params = self._training, self._params
        _, health, states, scheduled, earlier, items = self._ready.call().state
        items = count_of(items, made.divisors, made.outputs[0])
        mean = merge(earlier and earlier.mean(params), FlatMean(made.outputs[0], made.grads, items).mean(params))
        mean = mean if self._rule else settled(mean, grad_scale(health, recipe.policy))
        window = FlatMean(
            mean.loss, list(map(mean.grads.get, params)), None if items is None else as_tensor(mean.items)
        )
        state = UpdateState(params, health, states, scheduled, window, made.tainted)
        return update_fault(recipe, owned, state, self._before, outcome)

    def _run_python(self) -> tuple[Sketches, Pass, Callable[[], Pass | None]]:
        """What the user's Python gives, and a function that makes that the call's result."""
        auxes = []

        def compute() -> Sequence[Any]:
            loss, aux = self._forward(*self._batch)
            auxes.append(detached(aux))
            return [loss, *values_in(aux)]

        self._python_draws.rewind()
        with holding(False):
            want, values, grads, divisors, stream = self._run(compute, captured=False)
        eager = Pass(detached_tensor(values[0]), auxes[0], {}, divisors=divisors)
        if self._graph.pure:  # it can run again, so its gradients need no memory meanwhile
            return want, eager, self._rewind
        after, device_stream = Parked(self._watched.values()), self._backend.random_state()

        def keep() -> Pass:
            after.restore()
            if not stream.equal(self._streams[0]):
                torch.set_rng_state(stream)
            if device_stream is not None:
                self._backend.set_random_state(device_stream)
            return eager._replace(grads=grads)

        return want, eager, keep

    def _run_captured(self, seed: int, strength: float) -> Sketches:
        """The captured graph rounds as the Python does, and has none of its side effects."""
        try:
            return self._run(partial(self._graph.module.forward, *self._inputs), True, seed, strength).sketches
        except (RuntimeError, IndexError):  # disturbed, an index may be out of range or a matrix singular
            return {}

    def _others_as_captured(self) -> Sketches:
        """Results that go only into a side effect or an opaque object cannot be found in what the Python gave."""
        if not self._graph.others:
            return {}
        with self._from_the_start(), self._backend.eager_context():
            outputs = self._graph.module.forward(*self._inputs)
        return {_name(index, self._graph.marked): sketch(outputs[index]) for index in self._graph.others}

    def _run(self, compute: Compute, captured: bool, *disturbance: Any) -> _Ran:
        values, grads, divisors, rehearsal = self._one_pass(compute, disturbance)
        effects = self._effects(rehearsal.stream())
        if self._rule and self._training:
            recipe, owned, health = self._training
            scale = grad_scale(health, recipe.policy)

            def replay(weights: Gradients) -> Mean:
                with swapped(weights):
                    values, grads, _, _ = self._one_pass(compute, disturbance)
                return settled(Mean(values[0], grads, 1), scale)

            settled(Mean(values[0], grads, 1), scale)
            with rehearsal:
                apply_rule(self._rule, owned.names, replay, recipe.policy.skip_nonfinite, grads)
            effects |= self._effects(rehearsal.stream(), changes=False)
        sketches = self._sketches(values, grads, divisors, captured) | effects
        return _Ran(sketches, values, grads, divisors, rehearsal.stream())

    def _one_pass(self, compute: Compute, disturbance: Any) -> tuple[Sequence[Any], Gradients, Any, Rehearsal]:
        with self._from_the_start(*disturbance) as rehearsal:
            with self._backend.eager_context(), watching(self._counted, self._forward.model) as divisors_of:
                values = compute()
            divisors = divisors_of(values[0])
            if self._training is None:
                return values, {}, divisors, rehearsal
            scale = grad_scale(self._training.health, self._training.recipe.policy)
            return values, gradients_of(values[0], self._params, scale), divisors, rehearsal

    def _run_for_good(self, eager: Pass, rebound: dict[Tensor, int]) -> Pass:
        self._rewind()
        made: Made = self._ready.run()
        for tensor, index in rebound.items():
            tensor.detach().copy_(made.outputs[index])
        given = set(map(id, self._inputs))
        pairs = zip(values_in(eager.aux), made.outputs[1:])
        ours = {id(old): new for old, new in pairs if isinstance(new, Tensor) and id(new) not in given}
        aux = map_tensors(lambda tensor: ours.get(id(tensor), tensor), eager.aux)
        return made.as_pass(made.outputs[0], aux, self._params)

    def _rewind(self) -> None:
        self._before.restore(self._watched.values())
        self._rewind_device()

    def _rewind_device(self) -> None:
        if self._streams[1] is not None:
            self._backend.set_random_state(self._streams[1])

    @contextlib.contextmanager
    def _from_the_start(self, seed: int = 0, strength: float = 0) -> Iterator[Rehearsal]:
        def rewind_streams() -> None:
            rehearsal.rewind()
            self._rewind_device()

        self._rewind()
        rehearsal = Rehearsal(self._streams[0], seed, strength, self._watched.values())
        with rehearsal, SameDraws(rewind_streams) if self._same_draws else contextlib.nullcontext():
            yield rehearsal

    def _sketches(self, values: Sequence[Any], grads: Gradients, divisors: Any, captured: bool = True) -> Sketches:
        marked = self._graph.marked if captured else len(values)
        indices = (*range(marked), *(self._graph.others if captured else ()))
        count = {COUNT: divisors[0]} if divisors else {}
        names = self._training.owned.names if self._training else {}
        gradients = {GRADIENT_OF + name: grads[param] for param, name in names.items() if param in grads}
        return sketches_of({_name(index, marked): values[index] for index in indices} | gradients | count)

    def _effects(self, stream: Tensor, changes: bool = True) -> Sketches:
        streams = {HOST_STREAM: stream, "Python's random stream": self._python_draws.position()}
        watched = self._watched.items() if changes else ()
        return {name: sketch(tensor, self._before[tensor]) for name, tensor in watched} | sketches_of(streams)

    def _match_rebound(self, got: Sketches, want: Sketches) -> dict[Tensor, int]:
        """Where the Python has assigned a new tensor to a buffer, the program's nearest output stands for it."""
        matches, marked = {}, self._graph.marked
        given = set(map(id, (*self._inputs, *leaves_of(self._batch, map_tensors))))
        outputs = {index: got[_name(index, marked)] for index in (*range(marked), *self._graph.others)}
        for name, (slots, key, old) in self._buffers.items():
            new = slots.get(key)
            if new is not None and new is not old and id(new) not in given:
                want[name] = sketch(new)
                _, matches[new] = min((distance(output, want[name]), index) for index, output in outputs.items())
                got[name] = outputs[matches[new]]
        return matches


def _is_watchable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.layout == torch.strided and buffers.is_writable(tensor)


def _name(index: int, marked: int) -> str:
    if index >= marked:
        return f"stored tensor {index}"
    return f"value {index} of aux" if index else "the loss"


def _overflowed(sketches: Sketches) -> bool:
    return any(item.flaws for name, item in sketches.items() if name.startswith(GRADIENT_OF))


def _finite_part(sketches: Sketches, eager: Sketches) -> Sketches:
    spoilt = {name for name, item in eager.items() if item.flaws or name.startswith(GRADIENT_OF)}
    return {name: item for name, item in sketches.items() if name not in spoilt}
