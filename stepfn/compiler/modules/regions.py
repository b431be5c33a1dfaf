"""For a loss that cannot be one graph: its Python runs as it is, and the largest modules that can be are compiled.

Modules of one class and size share their graphs, so a deep model compiles as fast as one of its blocks.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core import internals
from ...core.errors import first_line
from ...core.shards import is_sharded
from ...parts.backend import Backend, Compilers
from ...parts.plan import Planner
from ...parts.report import logger
from ..check import next_check
from ..check.modules import module_fault
from ..dynamo.frontend import CapturedGraph, CaptureError, Frontend, mark
from ..dynamo.graphs import FREE_CAPTURES, has_lazy_tensors, is_watched, objection, shapes_in, values_in
from ..programs import compiling
from ..trace.tracing import in_backward
from .calls import ModuleCall
from .halves import Halves, compile_halves
from .tails import Cut, Tied, cut_at

# With fewer operations, a graph gains less than its call costs.
FEWEST_OPERATIONS = 3

# By `id`, here and below, since a torchmetrics module's hash changes with its state.
_serving: dict[int, "Regions"] = {}


class _Leave(Exception):
    """Ends Dynamo's call at a graph that has no program."""


@dataclasses.dataclass(eq=False)
class _Variant:
    halves: Halves
    due: int = 0


@dataclasses.dataclass(eq=False)
class _Region:
    frontend: Frontend = dataclasses.field(default_factory=lambda: Frontend(_entry))
    captures: int = 0
    shapes: list[Any] | None = None
    failed: bool = False


class Regions:
    def __init__(self, model: nn.Module, backend: Backend, compilers: Compilers, planner: Planner) -> None:
        self._model, self._backend, self._compilers, self._planner = model, backend, compilers, planner
        self._by_kind: dict[Hashable, _Region] = {}
        self._regions: dict[int, _Region] = {}
        self._forwards: dict[int, Any] = {}
        self._variants: dict[tuple[CapturedGraph, Any], list[_Variant]] = {}
        self._roots: dict[CapturedGraph, tuple[int, ...]] = {}  # where the first guess was wrong
        self._cuts: dict[CapturedGraph, Cut] = {}  # by the whole graph, and by its head
        # Of the call in progress. A checkpoint's second pass must take the route of its first.
        self._chosen: dict[Hashable, Halves | None] = {}
        self._failing: set[_Region] = set()
        self._thread, self._may_capture, self._busy = 0, False, False

    @contextlib.contextmanager
    def serving(self, may_capture: bool) -> Iterator[None]:
        """Around a forward pass and its backward pass, which may run modules again."""
        self._thread, self._may_capture, self._chosen, self._failing = threading.get_ident(), may_capture, {}, set()
        modules = [module for module in _candidates(self._model) if _serving.setdefault(id(module), self) is self]
        try:
            for module in modules:
                vars(module)["forward"] = self._forwards.get(id(module)) or self._stand_in(module)
            yield
        finally:
            for module in modules:
                del _serving[id(module)]
                if vars(module).get("forward") is self._forwards.get(id(module), ...):
                    del vars(module)["forward"]
        for region in self._failing:  # only now is it clear that the batch was not to blame
            region.failed = True

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, in a tuple. `None` leaves the call to the module's Python, and then nothing has run."""
        if self._busy or not (threading.get_ident() == self._thread or in_backward()):
            return None
        region = self._regions.get(id(module)) or self._regions.setdefault(id(module), self._region_of(module))
        if region.failed or torch._C._are_functorch_transforms_active():
            return None
        arguments = (module, args, kwargs)
        execute = partial(self._execute, region, arguments)
        try:
            with internals.without_own_modes():
                if is_watched():  # by a mode that the loss has entered, such as selective checkpointing's
                    return None
                result = region.frontend.run_cached(arguments, execute) if region.captures else None
                return result or self._capture(region, arguments, execute)
        except _Leave:
            return None

    def _stand_in(self, module: nn.Module) -> Any:
        forward = self._forwards[id(module)] = partial(_forward, module)
        vars(forward)["__wrapped__"] = module.forward  # transformers reads its signature
        return forward

    def _region_of(self, module: nn.Module) -> _Region:
        kind = type(module), *((name, getattr(param, "shape", None)) for name, param in _sized(module))
        return self._by_kind.get(kind) or self._by_kind.setdefault(kind, _Region())

    def _capture(self, region: _Region, arguments: tuple[Any, ...], execute: Any) -> Any:
        module, shapes = arguments[0], shapes_in(arguments[1:])
        members = sum(other is region for other in self._regions.values())
        if not self._may_capture or region in self._failing or region.captures >= FREE_CAPTURES + members:
            return None
        if has_lazy_tensors(module):
            return None
        region.captures, region.shapes = region.captures + 1, region.shapes or shapes
        try:
            if any(map(is_sharded, module.parameters())):
                raise CaptureError("its children gather their weights in hooks")
            with self._planner.report.busy():
                usual, objects = shapes == region.shapes, partial(self._objection, module)
                return region.frontend.capture_and_run(arguments, execute, usual, objection=objects)
        except CaptureError as error:
            logger.debug("%s is not captured: %s", type(module).__name__, error)
            self._failing.add(region)
            return None

    def _objection(self, module: nn.Module, graph: CapturedGraph) -> str | None:
        if not graph.pure or graph.validates:
            return "it changes Python state, or validates a distribution"
        if any("autograd_function_apply" in getattr(part, "code", "") for part in graph.module.modules()):
            return "Dynamo's form of an autograd.Function cannot be differentiated twice"
        if self._planner.facts.counted and graph.reduces:
            return "the count is read from its means"
        if sum(node.op.startswith("call") for node in graph.module.graph.nodes) < FEWEST_OPERATIONS:
            return "it is too small"
        return objection(module, graph)

    def _execute(self, region: _Region, arguments: Any, graph: CapturedGraph, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._planner.facts.counted and graph.reduces:  # it was captured before `accumulate` grew
            self._failing.add(region)
            raise _Leave
        if graph not in self._cuts:
            try:
                return self._run(region, arguments, graph, inputs)
            except Tied as tied:
                if (cut := cut_at(graph, tied)) is None:
                    logger.debug("%s is not compiled: %s", type(arguments[0]).__name__, tied)
                    self._failing.add(region)
                    raise _Leave from None
                self._cuts[graph] = self._cuts[cut.head] = cut
        cut = self._cuts[graph]
        return cut.tail.forward(*inputs, *self._run(region, arguments, cut.head, inputs))  # type: ignore[no-any-return]

    def _run(self, region: _Region, arguments: Any, graph: CapturedGraph, inputs: Sequence[Any]) -> Sequence[Any]:
        module, key = arguments[0], (graph, *[value for value in inputs if type(value) is int])
        if key not in self._chosen:
            self._chosen[key] = self._proven(region, module, arguments, graph, inputs, self._roots.get(graph))
        halves = self._chosen[key]
        if halves is None:
            raise _Leave

        def halves_for(inputs: list[Any], roots: list[int]) -> Halves | None:
            self._roots[graph] = tuple(roots)
            with internals.without_own_modes():
                return self._proven(region, module, None, graph, inputs, tuple(roots))

        return ModuleCall(graph, halves, list(inputs), self._backend, halves_for).run()

    def _proven(
        self,
        region: _Region,
        module: nn.Module,
        arguments: Any,
        graph: CapturedGraph,
        inputs: Sequence[Any],
        roots: Any,
    ) -> Halves | None:
        variants, name = self._variants.setdefault((graph, roots), []), type(module).__name__
        variant = next((x for x in variants if x.halves.sizes_fit is None or x.halves.sizes_fit(inputs)), None)
        if variant is not None and variant.due > self._planner.calls:
            return variant.halves
        if region in self._failing or (variant is None and len(variants) >= FREE_CAPTURES):
            return None
        with self._apart():
            if variant is None and (halves := self._compile(f"the module {name}", graph, inputs, roots)):
                variants.append(variant := _Variant(halves))
            python = partial(_python, self._cuts.get(graph))
            fault = variant and module_fault(graph, variant.halves, inputs, python, arguments, self._backend)
        if variant is None or fault:
            self._failing.add(region)
            if fault:
                self._planner.report.reject(f"the module {name}", f"{fault}, in {name}")
            return None
        variant.due = next_check(self._planner.calls)
        self._planner.learn(in_modules=True)
        return variant.halves

    def _compile(self, part: str, graph: CapturedGraph, inputs: Sequence[Any], roots: Any) -> Halves | None:
        for compiler in self._compilers.in_order(self._planner.plan.tuned):
            try:
                with compiling(self._planner.report, part, graph.cause):
                    halves = compile_halves(compiler, graph, inputs, roots, self._planner.facts.in_buckets)
                tail_edits = graph in self._cuts and self._cuts[graph].changed != halves.effects.changed
                return None if tail_edits else halves  # the check could not undo that
            except Exception as error:
                if isinstance(error, Tied) and graph not in self._cuts:
                    raise
                logger.debug("Compiling %s failed: %s", part, first_line(error), exc_info=True)
        return None

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """From a checkpoint that may be in progress, from autocast's cache, and from the modules inside."""
        caches, self._busy = torch.is_autocast_cache_enabled(), True
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                yield
        finally:
            self._busy = False
            torch.set_autocast_cache_enabled(caches)


def _candidates(model: nn.Module) -> list[nn.Module]:
    """What the user has compiled is left to that."""
    modules = internals.submodules(model)
    compiled = {inner for module in filter(internals.is_compiled, modules) for inner in internals.submodules(module)}
    return [module for module in modules if module not in compiled and _has_code_of_its_own(module)]


def _has_code_of_its_own(module: nn.Module) -> bool:
    is_torchs_own = not module._modules and type(module).__module__.startswith("torch.")
    return not is_torchs_own and "forward" not in vars(module) and type(module).forward is not nn.Module.forward


def _sized(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, None if nn.parameter.is_lazy(param) else param) for name, param in module.named_parameters())


def _python(cut: Cut | None, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    outputs = [value for value in values_in(type(module).forward(module, *args, **kwargs)) if isinstance(value, Tensor)]
    return outputs if cut is None else [outputs[at] for at in cut.places]


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """In a module's place for a while. A copy that is made meanwhile keeps it, and only runs its Python."""
    if not torch.compiler.is_dynamo_compiling():
        regions = _serving.get(id(module))
        if result := regions and regions.call(module, args, kwargs):
            return result[0]
    return type(module).forward(module, *args, **kwargs)


def _entry(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no cached graph fits
    result = type(module).forward(module, *args, **kwargs)
    return result, mark(*[value for value in values_in(result) if isinstance(value, Tensor)])
