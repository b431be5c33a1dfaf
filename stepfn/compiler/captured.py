"""Running a call's loss as the plan says. Whatever declines has changed nothing."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..body.health import Health
from ..body.memory import Memory
from ..core import bulk, internals
from ..core.batches import Batch
from ..core.counts import is_zero_on_host
from ..core.devices import widest_float
from ..core.errors import is_out_of_memory
from ..core.trees import detached
from ..parts.backend import Backend, Compilers
from ..parts.losses import Forward, without_users_compile
from ..parts.optimizers import Owned
from ..parts.plan import FORWARD, GRADIENT, REPLAY, RULE, WHOLE_STEP, Planner
from ..parts.recipe import Closing, Pass
from ..parts.replicas import Receive
from . import bodies
from .bodies import FlatMean, Made
from .check import next_check
from .check.passes import PassCheck, Training, Trial
from .cuda.calls import Calls, Request
from .cuda.recordings import Job, Recordings
from .dynamo.frontend import CapturedGraph
from .dynamo.graphs import LossGraphs, Traced, guards_work, is_watched
from .dynamo.rules import CapturedRule, RuleGraphs
from .handover import run_handing_over
from .modules.regions import Regions
from .programs import Programs, Ready, raised
from .trace.tracing import Call, memory_of
from .updates import Updates

# A program's edits to tensors up to this size are undone if it raises.
MOST_ELEMENTS_UNDONE = 2**16

Find = Callable[[CapturedGraph, Sequence[Any]], Ready | None]


class _Leave(Exception):
    """Ends Dynamo's call at its graph, before it replays the loss's side effects."""


class Captured:
    def __init__(
        self, forward: Forward, backend: Backend, compilers: Compilers, planner: Planner, updates: Updates | None
    ) -> None:
        self._forward = forward
        self._backend = backend
        self._graphs = LossGraphs(forward, planner)
        self._regions = Regions(forward.model, backend, compilers, planner)
        self._compilers = compilers
        self._planner = planner
        self._updates = updates
        self._programs: dict[tuple[CapturedGraph, ...], Programs] = {}
        self._suspect: tuple[str, str] | None = None  # a part that failed in this call, and how
        rule = None if updates is None else updates.recipe.grad_rule
        self._rules = None if rule is None else RuleGraphs(rule, planner)
        if planner.facts.records:
            self._recordings = Recordings(backend, planner)
            self._calls = updates and Calls(updates, self._recordings, planner)

    def ran_eagerly(self) -> bool:
        """Note that a call which was left to the eager path has worked. Returns whether that is now the rule."""
        self._graphs.confirm_failure()
        if self._suspect is not None:
            self._planner.reject(*self._suspect)
        return self._graphs.gave_up or not self._planner.plan.is_captured

    def around_python(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Around a call that is left to the eager path. If all calls will be, the model's modules are compiled."""
        planner, graphs = self._planner, self._graphs
        if planner.plan.is_captured and not graphs.has_failed:
            return without_users_compile(self._forward)
        suits = guards_work() and self._backend.device.type != "xla" and not (planner.distrusts_loss or is_watched())
        return self._regions.serving(not graphs.is_a_one_off(batch)) if suits else contextlib.nullcontext()

    def evaluate(self, batch: Batch) -> Pass | None:
        return self._run_loss(batch, self._find_forward, None)

    def train(
        self, batch: Batch, owned: Owned, health: Health, closing: Closing | None, receive: Receive | None = None
    ) -> Pass | None:
        assert self._updates is not None
        rule, memory, closing = None, None, None if self._planner.facts.in_bulk else closing
        if self._rules is not None and closing is not None and self._planner.plan.joined:
            memory = self._updates.recipe.memory(owned)
            rule = self._rules.current(owned, memory)  # first, since a capture cannot begin inside another's graph
        closing = closing if rule or self._rules is None else None
        find = partial(self._find_training, owned, health, closing, rule, memory)
        run = Ready.run if receive is None else partial(run_handing_over, params=owned.params, receive=receive)
        return self._run_loss(batch, find, Training(self._updates.recipe, owned, health), run=run)

    def replay_call(self, batch: Batch, owned: Owned, health: Health, closing: Closing, closes: bool) -> Pass | None:
        """The pass, its merging and, if it `closes` the window, the update, as one CUDA graph."""
        assert self._updates is not None
        pure, rule = (
            self._planner.facts.pure,
            self._rules and self._rules.current(owned, self._updates.recipe.memory(owned)),
        )
        if rule and any(extra is not None for extra in rule.extras):
            self._planner.decline(RULE, "the rule reads a tensor or a changing number, which a CUDA graph would fix")
        if self._rules and not (rule and self._planner.plan.joined):
            return None
        request = Request(owned, health, closing, closes, rule and rule.graph)

        def replay(ready: Ready, graph: CapturedGraph) -> Made | None:
            proven = ready.program.due > self._planner.calls and self._planner.plan.joined and graph.pure == pure
            if not (self._calls and proven and self._can_replay(ready)):
                return None
            return self._calls.replay(request, ready, graph.rounding)

        find = partial(self._find_training, owned, health, None, None, None)
        return self._run_loss(batch, find, Training(self._updates.recipe, owned, health), replay)

    def _run_loss(
        self, batch: Batch, find: Find, training: Training | None, replay: Any = None, run: Any = Ready.run
    ) -> Pass | None:
        ran: list[Any] = []
        self._suspect = None

        def execute(graph: CapturedGraph, inputs: Sequence[Any]) -> Sequence[Any]:
            ready = find(graph, inputs)
            if ready is not None and ready.program.due <= self._planner.calls and not replay:
                raise _Leave(Trial(ready, graph, inputs, self._graphs.python_draws(), self._planner.facts.counted))
            made = None if ready is None else replay(ready, graph) if replay else self._run_checked(ready, graph, run)
            if made is None:
                self._graphs.python_draws().rewind()
                raise _Leave(None)
            ran[:] = made, inputs
            return made.outputs

        try:
            traced = self._graphs.run(batch, execute, may_capture=not replay)
        except _Leave as leave:
            (trial,) = leave.args
        else:
            if traced is None:
                return None
            made, inputs = ran
            aux = None if traced.aux is None else _aux(traced, made.outputs, inputs)
            return made.as_pass(traced.loss, aux, training.owned.params if training else [])  # type: ignore[no-any-return]
        return trial and self._check(trial, batch, training)

    def _check(self, trial: Trial, batch: Batch, training: Training | None) -> Pass | None:
        check = PassCheck(trial, self._forward, self._backend, batch, training)
        with without_users_compile(self._forward):
            finding = check.run()
        if finding.fault and finding.result is None:  # the batch may be to blame
            self._suspect = finding.part, finding.fault
        elif finding.fault:
            if self._planner.required:  # the call raises
                check.rewind()
            self._planner.reject(finding.part, finding.fault)
        elif finding.passed:
            trial.ready.program.due = next_check(self._planner.calls)
        return finding.result

    def _run_checked(self, ready: Ready, graph: CapturedGraph, run: Callable[[Ready], Made]) -> Made | None:
        """Run a program that has passed its check. If it fails, the eager path shows whether the batch is to blame."""
        effects, undo, validates = ready.program.effects, _nothing, graph.validates
        if (effects.edited or effects.draws) and (validates or self._backend.device.type == "cpu"):
            undo = _undoing(ready)
        try:
            made = self._replay_pass(ready, graph) or run(ready)
            if validates and not made.outputs[-1]:  # then it has made no update
                raise ValueError("a distribution was given an argument or a sample outside its constraint")
        except Exception as error:
            if is_out_of_memory(error) or not undo():  # memory may run out in the middle of an update
                raise
            self._suspect = ready.part, raised(error)
            return None
        return made

    def _replay_pass(self, ready: Ready, graph: CapturedGraph) -> Made | None:
        plan = self._planner.plan
        if plan.loss != "replay" or plan.joined or not self._can_replay(ready):
            return None
        job = Job(lambda values: ready._replace(values=values).run(), ready.program.effects.changed, graph.rounding)
        return self._recordings.replay(ready.program, ready.values, lambda: job)  # type: ignore[no-any-return]

    def _can_replay(self, ready: Ready) -> bool:
        operation = ready.program.effects.on_host
        if operation is not None:
            self._planner.decline(REPLAY, f"the loss has work for the host, in {operation}")
        return operation is None

    def _uploaded(self, graph: CapturedGraph, inputs: Sequence[Any]) -> Sequence[Any]:
        if not (graph.floats and self._backend.uploads_floats):
            return inputs
        upload, dtype = self._compilers.plain.upload, widest_float(self._backend.device)
        return [upload(value.to(dtype)) if index in graph.floats else value for index, value in enumerate(inputs)]

    def _find_forward(self, graph: CapturedGraph, inputs: Sequence[Any]) -> Ready | None:
        programs = self._programs_of(graph)
        call = partial(Call, partial(bodies.forward_only, graph.module, self._planner.facts.counted), ())
        ready = programs.find(FORWARD, FORWARD, self._uploaded(graph, inputs), [], call)
        self._planner.learn(obstructed=FORWARD in programs.failed)
        return ready

    def _find_training(
        self,
        owned: Owned,
        health: Health,
        closing: Closing | None,
        rule: CapturedRule | None,
        memory: Memory | None,
        graph: CapturedGraph,
        inputs: Sequence[Any],
    ) -> Ready | None:
        planner, updates, first = self._planner, self._updates, not self._programs
        assert updates is not None
        programs, reason, policy = self._programs_of(graph), _needs_autograd(inputs), updates.recipe.policy
        if reason is not None:
            planner.decline(GRADIENT, reason)
        obstructed = bool(reason) or GRADIENT in programs.failed
        planner.learn(elements=graph.elements, pure=graph.pure, validates=graph.validates, obstructed=obstructed)
        if not planner.plan.is_captured:
            return None
        if first and planner.plan.update == "tensorwise":
            updates.start_tensorwise(owned, health)
        slots = tuple(map(owned.position.get, map(id, inputs)))
        others = [value if slot is None else None for value, slot in zip(self._uploaded(graph, inputs), slots)]
        state = [*owned.params, *health.tensors()]
        ready = None
        if closing is not None and planner.plan.joined:
            read = others + rule.extras if rule else others
            averages = updates.move is not None and _are_apart(updates.move.targets, read)
            optimizers, (earlier, items) = updates.describe_all(averages), _window(updates, closing, owned)
            counted, remembered = closing.items is None, memory.tensors if memory else []
            window = [*(earlier.tensors() if earlier else ()), *(() if items is None else (items,))]
            ready = (self._programs_of(graph, rule.graph) if rule else programs).find(
                WHOLE_STEP,
                (
                    slots,
                    optimizers.key,
                    (earlier and earlier.key(), len(window), counted),
                    rule and (rule.names, rule.roles),
                ),
                read,
                [*state, *optimizers.tensors, *window, *remembered],
                lambda: Call(
                    partial(bodies.whole_step, graph, counted, slots, policy, optimizers.layout, rule),
                    (owned.params, health, optimizers.states, optimizers.scheduled, earlier, items, remembered),
                ),
            )
        early = updates.early(owned)
        ready = ready or programs.find(
            GRADIENT,
            (slots, (len(state), early), planner.facts.counted),
            others,
            state,
            lambda: Call(
                partial(bodies.forward_backward, graph.module, planner.facts.counted, slots, policy, early=early),
                (owned.params, health),
            ),
        )
        if ready is not None and rule is None and planner.facts.records:
            planner.learn(draws=ready.program.effects.draws)
        return ready

    def _programs_of(self, *graphs: CapturedGraph) -> Programs:
        programs = self._programs.get(graphs)
        if programs is None:
            examples = [example for graph in graphs for example in graph.examples]
            cause = graphs[-1].cause or graphs[0].cause
            programs = self._programs[graphs] = Programs(self._compilers, self._planner, examples, cause)
        return programs


def _nothing() -> bool:
    return True


def _undoing(ready: Ready) -> Callable[[], bool]:
    """What takes back a program's edits and draws, and returns whether it could."""
    edited = ready.edited()
    copies = bulk.clones([tensor for tensor in edited if tensor.numel() <= MOST_ELEMENTS_UNDONE])
    stream = torch.get_rng_state() if ready.program.effects.draws else None

    def undo() -> bool:
        if len(copies) < len(edited):
            return False
        for tensor, values in zip(edited, copies):
            tensor.detach().copy_(values)
        if stream is not None:
            torch.set_rng_state(stream)
        return True

    return undo


def _window(updates: Updates, closing: Closing, owned: Owned) -> tuple[FlatMean | None, Tensor | None]:
    earlier, items = closing
    if earlier is None or is_zero_on_host(earlier.items):
        return None, items if isinstance(items, Tensor) else None
    return updates.flat(earlier, owned, weighted=True), None if items is None else updates.as_tensor(items)


def _are_apart(targets: Sequence[Tensor | None], inputs: Sequence[Any]) -> bool:
    """A graph cannot write to a tensor that it also reads under another name, as it would a teacher's weight."""
    read = {memory_of(value) for value in inputs if isinstance(value, Tensor) and value.layout is torch.strided}
    return read.isdisjoint(memory_of(target) for target in targets if target is not None)


def _needs_autograd(inputs: Sequence[Any]) -> str | None:
    for value in inputs:
        if getattr(value, "requires_grad", False):
            if not value.is_leaf:
                return "a tensor that the loss reads was computed, with a gradient, outside the step"
            if internals.has_gradient_hooks(value):
                return "a parameter has a gradient hook"
    return None


def _aux(traced: Traced, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    given = set(map(id, inputs))
    safe = {id(output): output for output in outputs if id(output) not in given}
    safe.update({id(weight): copy.detach() for weight, copy in traced.weights_in_aux})
    return detached(traced.aux, safe)
