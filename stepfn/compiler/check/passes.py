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
from ...core.errors import first_line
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
from ..trace.tracing import memory_of
from .held import Held, held_tensors
from .rehearsal import Parked, Rehearsal, SameDraws
from .sketches import Sketches, distance, first_fault, sketch, sketches_of
from .updates import update_fault, updated_tensors

GRADIENT_OF = "the gradient of "
COUNT = "the count"
NEAR = 0.2  # the share by which an output may differ from a stored tensor and still be taken for it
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
    divisors: Sequence[Any]


class PassCheck:
    def __init__(self, trial: Trial, forward: Forward, backend: Backend, batch: Batch, training: Training | None):
        self._ready, self._graph, self._inputs, self._python_draws, self._counted = trial
        self._forward, self._backend, self._batch, self._training = forward, backend, batch, training
        self._params = training.owned.params if training else []
        self._streams = torch.get_rng_state(), backend.random_state()
        self._held = held_tensors(forward.model)
        self._weights = set(map(memory_of, self._params))
        watched = {held.name: held.tensor for held in self._held if held.is_buffer and self._is_own(held.tensor)}
        watched = {name: tensor for name, tensor in watched.items() if buffers.is_writable(tensor)}
        edited = [tensor for tensor in self._ready.edited() if tensor not in set(watched.values())]
        self._watched: dict[str, Any] = watched | {f"edited tensor {n}": tensor for n, tensor in enumerate(edited)}
        joined = self._ready.part == WHOLE_STEP
        self._rule = training.recipe.grad_rule if training and joined else None
        self._updated = updated_tensors(self._params, self._ready.call().state[2]) if joined else []
        self._same_draws = False
        # What the Python has left, in case it becomes the call's result:
        self._grads: Gradients = {}
        self._parked_grads = self._after = self._before = Parked({})

    def run(self) -> Finding:
        got, fault, part = self._rehearse()
        self._python_draws.rewind()
        if fault:
            self._rewind_device()
            return Finding(None, fault=fault, part=part)
        want, eager, streams = self._run_python()
        overflows = _overflowed(got) + _overflowed(want)
        # In fp16, rounding decides whether a gradient at the edge of the range overflows.
        if overflows != 1 or self._training is None or self._training.health.scale is None:
            try:
                stored = self._match_stored(got, want, eager.aux)
                fault = self._compare(*(_finite_part(side, want) if overflows == 2 else side for side in (got, want)))
            except Exception as error:
                fault = f"it cannot be compared with eager ({first_line(error)})"
            if not fault:
                return Finding(self._run_for_good(eager, stored), passed=not overflows)
        return Finding(self._keep(eager, streams[0], streams[1]), fault=fault, part=WHOLE_STEP if self._rule else LOSS)

    def _compare(self, got: Sketches, want: Sketches) -> str | None:
        if (COUNT in want) != (COUNT in got):  # what the user has compiled hides it
            got.pop(COUNT, None), want.pop(COUNT, None)
        want = want | {name: item for name, item in self._others_as_captured().items() if name in got}
        fault = first_fault(got, want, self._graph.rounding, self._run_captured)
        if fault and self._ready.program.effects.draws and not self._backend.draws_as_eager:
            return self._fault_apart_from_draws(want)
        return fault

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
            if not self._same_draws:
                self._before = Parked.of([*self._watched.values(), *self._ready.changed(), *self._updated])
            with self._from_the_start() as rehearsal:
                made: Made = self._ready.run()
            moved = set(map(id, self._updated))
            outputs = [self._before[output] if id(output) in moved else output for output in made.outputs]
            got = self._sketches(outputs, made.gradients(self._params), made.divisors)
            got |= self._effects(rehearsal.stream()) | _of_the_rule(made.remembered)
            return got, made.outcome and self._update_fault(made, made.outcome), UPDATE
        except Exception as error:
            return {}, raised(error), self._ready.part
        finally:
            self._before.restore()

    def _update_fault(self, made: Made, outcome: Outcome) -> str | None:
        assert self._training is not None
        (recipe, owned, _), params = self._training, self._params
        _, health, states, scheduled, earlier, items, _ = self._ready.call().state
        items = count_of(items, made.divisors, made.outputs[0])
        mean = merge(earlier and earlier.mean(params), FlatMean(made.outputs[0], made.grads, items).mean(params))
        mean = mean if self._rule else settled(mean, grad_scale(health, recipe.policy))
        window = FlatMean(
            mean.loss, list(map(mean.grads.get, params)), None if items is None else as_tensor(mean.items)
        )
        state = UpdateState(params, health, states, scheduled, window, made.tainted)
        return update_fault(recipe, owned, state, self._before, outcome)

    def _run_python(self) -> tuple[Sketches, Pass, list[Any]]:
        """What the user's Python gives, and where it leaves the host's and the device's streams."""
        auxes, streams = [], []

        def compute() -> Sequence[Any]:
            with holding(False):
                loss, aux = self._forward(*self._batch)
            auxes.append(detached(aux))
            return [loss, *values_in(aux)]

        def note(grads: Gradients, stream: Tensor) -> None:
            self._after, self._grads = Parked.of(self._watched.values()), grads
            streams.extend([stream, self._backend.random_state()])
            if self._rule:  # it uses them up
                self._parked_grads, self._grads = Parked(grads), {}

        want, values, divisors = self._run(compute, note)
        return want, Pass(detached_tensor(values[0]), auxes[0], {}, divisors=divisors), streams

    def _keep(self, eager: Pass, host_stream: Tensor, device_stream: Any) -> Pass:
        """Make the Python's run the call's."""
        self._after.restore()
        if not host_stream.equal(self._streams[0]):
            torch.set_rng_state(host_stream)
        if device_stream is not None:
            self._backend.set_random_state(device_stream)
        parked = {param: torch.empty_like(param).copy_(self._parked_grads[param]) for param in self._parked_grads.keys}
        return eager._replace(grads=self._grads or parked)

    def _run_captured(self, seed: int, strength: float) -> Sketches:
        """The captured graph rounds as the Python does, and has none of its side effects."""
        if self._grads:  # two sets at once would raise the peak of memory
            self._parked_grads, self._grads = Parked(self._grads), {}
        try:
            return self._run(partial(self._graph.module.forward, *self._inputs), None, seed, strength).sketches
        except (RuntimeError, IndexError):  # disturbed, an index may be out of range or a matrix singular
            return {}

    def _others_as_captured(self) -> Sketches:
        """Results that go into a side effect or an opaque object cannot all be found in what the Python gave."""
        if not self._graph.others:
            return {}
        with self._from_the_start(), self._backend.eager_context():
            outputs = self._graph.module.forward(*self._inputs)
        return {_name(index, self._graph.marked): sketch(outputs[index]) for index in self._graph.others}

    def _run(self, compute: Compute, note: Callable[[Gradients, Tensor], None] | None, *disturbance: Any) -> _Ran:
        """The Python comes with a `note`, which is told of its first pass."""
        values, grads, divisors, rehearsal = self._one_pass(compute, disturbance)
        if note is not None:
            note(grads, rehearsal.stream())
        effects = self._effects(rehearsal.stream())
        if self._rule and self._training:
            recipe, owned, health = self._training
            scale = grad_scale(health, recipe.policy)

            def replay(weights: Gradients) -> Mean:
                with rehearsal.paused(), swapped(weights):
                    values, grads, _, _ = self._one_pass(compute, disturbance)
                return settled(Mean(values[0], grads, 1), scale)

            settled(Mean(values[0], grads, 1), scale)
            memory = recipe.memory(owned)
            with rehearsal:
                apply_rule(self._rule, owned.names, replay, recipe.policy.skip_nonfinite, memory, grads)
            effects |= self._effects(rehearsal.stream(), changes=False) | _of_the_rule(
                memory.proposed if memory else ()
            )
            self._backend.compute(list(grads.values()))
        sketches = self._sketches(values, grads, divisors, captured=note is None) | effects
        return _Ran(sketches, values, divisors)

    def _one_pass(self, compute: Compute, disturbance: Any) -> tuple[Sequence[Any], Gradients, Any, Rehearsal]:
        with self._from_the_start(*disturbance) as rehearsal:
            with self._backend.eager_context(), watching(self._counted, self._forward.model) as divisors_of:
                values = compute()
            divisors, grads = divisors_of(values[0]), {}
            if self._training is not None:
                scale = grad_scale(self._training.health, self._training.recipe.policy)
                grads = gradients_of(values[0], self._params, scale)
        self._backend.compute([*values, *grads.values(), *self._watched.values()])
        return values, grads, divisors, rehearsal

    def _run_for_good(self, eager: Pass, stored: dict[int, int]) -> Pass:
        """The program's results take the place of the Python's: `stored` has their indices, by the Python's `id`."""
        self._grads = {}
        self.rewind()
        made: Made = self._ready.run()
        given = set(map(id, self._inputs))
        places = {**stored, **{id(value): index for index, value in enumerate(values_in(eager.aux), start=1)}}

        def compiled(tensor: Tensor) -> Tensor:
            output = made.outputs[places[id(tensor)]] if id(tensor) in places else None
            return output if isinstance(output, Tensor) and id(output) not in given else tensor

        for held in held_tensors(self._forward.model):
            if id(held.tensor) in stored:
                held.holder[held.key] = compiled(held.tensor).clone()
        return made.as_pass(made.outputs[0], map_tensors(compiled, eager.aux), self._params)

    def rewind(self) -> None:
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

        self.rewind()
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

    def _match_stored(self, got: Sketches, want: Sketches, aux: Any) -> dict[int, int]:
        """For a tensor that the Python has put in a module or an opaque object, the nearest output stands in."""
        matches, marked = {}, self._graph.marked
        outputs = {index: got[_name(index, marked)] for index in (*range(marked), *self._graph.others)}
        given = (*self._inputs, *leaves_of(self._batch, map_tensors), *(held.tensor for held in self._held))
        known = set(map(id, (*given, *values_in(aux))))
        inside = [Held("a tensor in aux", {}, "", tensor, False) for tensor in leaves_of(aux, map_tensors)]
        for number, held in enumerate([*held_tensors(self._forward.model), *inside]):
            if id(held.tensor) in known or not self._is_own(held.tensor):
                continue
            eager = sketch(held.tensor)
            apart, index = min((distance(output, eager), index) for index, output in outputs.items())
            # Code may store something only when it is not compiled, as a cache or a log.
            if held.is_buffer or (self._graph.others and apart <= NEAR * eager.values.norm()):
                name = f"{held.name} ({number})" if held.name in want.keys() - self._watched.keys() else held.name
                want[name], got[name], matches[id(held.tensor)] = eager, outputs[index], index
        return matches

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether it has ordinary values, and is no view of a weight."""
        plain = (
            type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
        )
        return plain and memory_of(tensor) not in self._weights


def _name(index: int, marked: int) -> str:
    if index >= marked:
        return f"stored tensor {index}"
    return f"value {index} of aux" if index else "the loss"


def _of_the_rule(state: Sequence[Tensor]) -> Sketches:
    return sketches_of({f"entry {place} of the rule's state": tensor for place, tensor in enumerate(state)})


def _overflowed(sketches: Sketches) -> bool:
    return any(item.flaws for name, item in sketches.items() if name.startswith(GRADIENT_OF))


def _finite_part(sketches: Sketches, eager: Sketches) -> Sketches:
    spoilt = {name for name, item in eager.items() if item.flaws or name.startswith(GRADIENT_OF)}
    return {name: item for name, item in sketches.items() if name not in spoilt}
