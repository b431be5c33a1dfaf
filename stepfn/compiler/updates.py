"""The update as a program of its own, and the optimizers and the window as any program takes them."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..body.average import Move
from ..body.close import Outcome
from ..body.health import Health
from ..body.mean import Mean
from ..body.norms import norm_of
from ..core.counts import Count
from ..core.devices import widest_float
from ..core.errors import is_out_of_memory
from ..core.gradients import Gradients
from ..core.shards import local_part
from ..core.trees import map_leaves
from ..parts.backend import Compilers, GraphCompiler
from ..parts.optimizers import Owned, step_each
from ..parts.plan import UPDATE, Planner
from ..parts.recipe import Recipe
from ..parts.replicas import Replicas
from . import bodies
from .bodies import FlatMean, UpdateState
from .check import next_check
from .check.foreign import foreign_fault
from .check.updates import rehearsed_fault
from .cuda import fused
from .foreign.program import ForeignUpdates, Found, Skipped, State
from .foreign.tracing import MoreVary
from .programs import Program, Programs, Ready, raised
from .trace.optimizers import ELEMENTWISE, TRACEABLE, Described, Describer, obstacle
from .trace.tracing import Call, NotYet

RANKS_DIFFER = "the ranks cannot all compile it in the same way"


class Updates(Programs):
    def __init__(self, recipe: Recipe, compilers: Compilers, planner: Planner, replicas: Replicas | None) -> None:
        super().__init__(compilers, planner)
        self.recipe = recipe
        self.describe = Describer(recipe.optimizers, compilers.plain.device, compilers.plain.upload)
        self.move: Move | None = None
        self._uploaded_rate = lru_cache(maxsize=1)(partial(_uploaded, compilers.plain))
        self._replicas = replicas
        self._runs = 0
        self._sharded = replicas is not None and replicas.sharded
        kinds = set(map(type, recipe.optimizers))
        self._trait = "elementwise" if kinds <= ELEMENTWISE else "traceable" if kinds <= TRACEABLE else "foreign"
        if planner.facts.in_bulk and all(map(fused.has_a_kernel, recipe.optimizers)):
            self._trait = "fusable"
        self._foreign = ForeignUpdates(recipe.optimizers, recipe.policy, planner.report)
        planner.learn(compiles_update=True)

    def read_optimizers(self, owned: Owned) -> None:
        """They may have gained or lost a hook, or parameters, since the last look."""
        trait, planner = self._trait, self._planner
        for optimizer in self.recipe.optimizers:
            if self.recipe.passes_closure:
                trait = "closure"
                planner.report.decline(UPDATE, f"{type(optimizer).__name__} is given a closure")
            elif reason := obstacle(optimizer, self._sharded, self._compilers.plain.device.type == "cpu"):
                trait = "opaque"
                planner.report.decline(UPDATE, reason)
        planner.learn(optimizer=trait, tensors=len(owned.params))
        if self._replicas is not None:
            planner.learn(in_buckets=bool(self._replicas.early(owned.params)))
            self._replicas.route = planner.plan.update_route

    def update(self, mean: Mean, owned: Owned, health: Health, tainted: Tensor | None) -> Outcome | None:
        self.read_optimizers(owned)
        route = self._planner.plan.update_route
        if not route:
            return None
        if self._replicas is not None and self._replicas.agreed_route != route:
            self._planner.report.decline(UPDATE, RANKS_DIFFER)
            return None
        if self._planner.plan.update == "pieces":
            ready, averages = self._find_pieces(mean, owned, health, tainted), False
        else:
            norm = norm_of(list(mean.grads.values())) if self._sharded else None
            averages = self._can_move(mean.grads, owned)
            key, tensors, call = self._request(self.describe_all(averages), mean, owned, health, tainted, norm)
            ready = self.find(UPDATE, key, (), tensors, call)
        self._runs += 1
        if ready is None or (ready.program.due <= self._clock() and not self._passes(ready, owned)):
            return None
        try:
            outcome: Outcome = ready.run()
        except Exception as error:
            # Memory may run out halfway, as a piece may fail, and other ranks have not stepped down.
            if self._replicas is not None or is_out_of_memory(error) or self._planner.plan.update == "pieces":
                raise
            self._planner.reject(UPDATE, raised(error))
            return None
        return outcome._replace(averaged=True) if averages else outcome

    def describe_all(self, averages: bool) -> Described:
        """The optimizers and, if the update `averages`, the coming move."""
        move, optimizers = self.move, self.describe()
        if move is None or not averages:
            return optimizers
        return optimizers.moving(move, move.rate if isinstance(move.rate, Tensor) else self._uploaded_rate(move.rate))

    def _can_move(self, grads: Gradients, owned: Owned) -> bool:
        """An update on its own passes over a parameter that has no gradient."""
        if self.move is None:
            return False
        return all(target is None or param in grads for param, target in zip(owned.params, self.move.targets))

    def _find_pieces(self, mean: Mean, owned: Owned, health: Health, tainted: Tensor | None) -> Ready | None:
        try:
            contents, reading = self._foreign.read(owned)
        except NotImplementedError as error:
            self._planner.decline(UPDATE, str(error))
            return None
        window = self.flat(mean, owned, weighted=False)
        tensors = [*owned.params, *reading.tensors, *window.tensors()]
        state = State(contents, reading, health, window, tainted, Found())
        key = (contents.outline, window.key(), (reading.surroundings, reading.sharing))
        try:
            return self.find(UPDATE, key, [state], tensors, partial(Call, step_each, state))
        except Skipped:
            return None
        except MoreVary:
            return self._find_pieces(mean, owned, health, tainted)

    def proven(self, *arguments: Any) -> Ready:
        """The update for the arguments of `_request`, provided that it is built and not due for a check."""
        key, tensors, call = self._request(*arguments)
        program = self.built(key, (), tensors)
        if program is None or program.run is None or program.due <= self._clock():
            raise NotYet("the update has yet to run on its own")
        return Ready(program, UPDATE, tensors, call)

    def _request(
        self,
        optimizers: Described,
        mean: Mean,
        owned: Owned,
        health: Health,
        tainted: Tensor | None,
        norm: Tensor | None = None,
    ) -> tuple[Hashable, list[Tensor], Callable[[], Call]]:
        window = self.flat(mean, owned, weighted=False)
        state = UpdateState(owned.params, health, optimizers.states, optimizers.scheduled, window, tainted, norm)
        tensors = [*owned.params, *health.tensors(), *optimizers.tensors, *window.tensors()]
        tensors += [tensor for tensor in (tainted, norm) if tensor is not None]
        if self._sharded:  # once the norm is known, the update of each element needs no other
            tensors, state = list(map(local_part, tensors)), map_leaves(local_part, state)
        call = partial(Call, partial(bodies.update_only, self.recipe.policy, optimizers.layout), state)
        return (optimizers.key, window.key(), (tainted is None, norm is None), self._planner.plan.update), tensors, call

    def _clock(self) -> int:
        """Ranks must check together, and one of them may have made a call that raised."""
        return self._planner.calls if self._replicas is None else self._runs

    def _passes(self, ready: Ready, owned: Owned) -> bool:
        if not self._planner.facts.compiles_loss:  # an eager step on XLA, which only traces its update
            return True
        state = ready.call().state
        if isinstance(state, State):
            fault, skipped = foreign_fault(self.recipe.policy, owned, ready, state)
        else:
            fault, skipped = rehearsed_fault(self.recipe, owned, ready, UpdateState(*state))
        if self._replicas is not None and not self._replicas.all_have(bool(fault), self._compilers.plain.device):
            fault = fault or "another rank's update differs from the eager one"
        if fault:
            self._planner.reject(UPDATE, fault)
        elif not skipped:
            ready.program.due = next_check(self._clock())
        return not fault

    def start_tensorwise(self, owned: Owned, health: Health) -> None:
        """So that its kernels are built in the background while the model's graph is compiled."""
        assert self._compilers.tuned is not None
        optimizers = self.describe_all(averages=True)
        grads = [torch.empty_like(param) if param.requires_grad else None for param in owned.params]
        state = UpdateState(
            owned.params, health, optimizers.states, optimizers.scheduled, FlatMean(health.alarm, grads)
        )
        with contextlib.suppress(Exception):  # `update` meets the same error, and reports it
            self._compilers.tuned.tensorwise(self.recipe.policy, optimizers.layout, state)

    def early(self, owned: Owned) -> tuple[int, ...]:
        """The places of the gradients that the ranks would like before backward ends. A CUDA graph cannot oblige."""
        wanted = () if self._replicas is None or self._planner.facts.records else self._replicas.early(owned.params)
        return tuple(place for place, param in enumerate(owned.params) if param in wanted) if wanted else ()

    def flat(self, mean: Mean, owned: Owned, weighted: bool) -> FlatMean:
        items = self.as_tensor(mean.items) if weighted or isinstance(mean.items, Tensor) else None
        return FlatMean(mean.loss, list(map(mean.grads.get, owned.params)), items)

    def as_tensor(self, count: Count) -> Tensor:
        return count if isinstance(count, Tensor) else _uploaded(self._compilers.plain, count)

    def _build(self, part: str, inputs: Sequence[Any], state: list[Tensor], call: Call) -> Program:
        """Ranks that have agreed on the route all come here at once. It may still fail on only some."""
        program = super()._build(part, inputs, state, call)
        route = 0 if program.run is None else self._planner.plan.update_route
        if self._replicas is None or self._replicas.all_have(route, self._compilers.plain.device):
            return program
        self._planner.decline(UPDATE, RANKS_DIFFER)
        return Program(state_fits=program.state_fits)

    def _compile(
        self, compiler: GraphCompiler, part: str, inputs: Sequence[Any], state: list[Tensor], call: Call
    ) -> Program:
        tuned = self._compilers.tuned
        if isinstance(call.state, State):
            return self._foreign.compile(compiler, call.state)
        if self._planner.plan.update == "fused" and fused.suits(self.recipe.optimizers, call.state):
            build = partial(super()._compile, compiler, part, inputs)
            return fused.program(build, self.recipe, self.describe().layout, call.state)
        if tuned is None or compiler is not tuned or self._planner.plan.update != "tensorwise":
            return super()._compile(compiler, part, inputs, state, call)
        update = tuned.tensorwise(self.recipe.policy, self.describe().layout, call.state)()
        return Program(lambda _, call: update(call().state), elementwise=True)


def _uploaded(compiler: GraphCompiler, number: float) -> Tensor:
    return compiler.upload(torch.scalar_tensor(number, dtype=widest_float(compiler.device), device="cpu"))
