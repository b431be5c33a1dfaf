"""Gradient rules in one form, with a state and known traits, which is closed under `chain` and `only`."""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import reprlib
from typing import Any, Callable, Dict, Mapping, Sequence, Tuple, Union

from torch import Tensor, nn

from ..core.errors import StepError, bad_argument

Named = Dict[str, Tensor]
GradAt = Callable[[Named], Named]
GradRule = Callable[[Named, Named, GradAt], Named]
Update = Callable[[Named, Named, GradAt, Any], Tuple[Named, Any]]

READS_ITS_FRAME = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}


class Spare(Dict[str, Tensor]):
    """Gradients on the host that nothing else holds, which clipping may edit in place."""

    overflowed: bool | None = None  # once a rule has read them all

    def again(self) -> Spare:
        other = Spare(self)
        other.overflowed = self.overflowed
        return other


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """What `chain`, `only`, `stateful`, `sam` and the clipping rules return. One with no state can be called."""

    has_state: bool
    looks_again: bool  # it may call `grad_at`
    only_clips: bool  # its results are its arguments or new tensors, and it hides no overflow

    def init(self, params: Named) -> Any:
        """The first state, a tree of tensors."""
        return ()

    def update(self, params: Named, grads: Named, grad_at: GradAt, state: Any) -> tuple[Named, Any]:
        """The gradients to apply, and the next state."""
        return self.apply(dict(params), dict(grads), grad_at, state)

    def __call__(self, params: Named, grads: Named, grad_at: GradAt) -> Named:
        if self.has_state:
            raise StepError(
                "This rule has a state. Call `rule.update(params, grads, grad_at, rule.init(params))`, or join it to "
                "others with `stepfn.chain`."
            )
        return self.update(params, grads, grad_at, self.init(params))[0]

    def apply(self, params: Named, grads: Named, grad_at: GradAt, state: Any) -> tuple[Named, Any]:
        """`update`, which may empty the dicts that it is given, to free their tensors."""
        raise NotImplementedError

    def check(self, names: Sequence[str]) -> None:
        """Raise if it cannot be meant for parameters with these names."""

    def is_fixed(self) -> bool:
        """Whether it is all stepfn's own, and so reads no Python state that could change."""
        return False


AnyRule = Union[Rule, GradRule]


@dataclasses.dataclass(frozen=True, eq=False)
class _Plain(Rule):
    function: GradRule

    def apply(self, params: Named, grads: Named, grad_at: GradAt, state: Any) -> tuple[Named, Any]:
        return self.function(params, grads, grad_at), state

    def is_fixed(self) -> bool:
        return type(self.function).__module__.startswith(__package__)


@dataclasses.dataclass(frozen=True, eq=False)
class _Stateful(Rule):
    start: Callable[[Named], Any]
    function: Update

    def init(self, params: Named) -> Any:
        return self.start(dict(params))

    def apply(self, params: Named, grads: Named, grad_at: GradAt, state: Any) -> tuple[Named, Any]:
        result = self.function(params, grads, grad_at, state)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise StepError(f"A stateful rule returned a {type(result).__name__}. Return the pair `(grads, state)`.")
        return result[0], result[1]


@dataclasses.dataclass(frozen=True, eq=False)
class _Chain(Rule):
    links: tuple[Rule, ...]

    def init(self, params: Named) -> Any:
        return tuple(link.init(params) for link in self.links) if self.has_state else ()

    def apply(self, params: Named, grads: Named, grad_at: GradAt, state: Any) -> tuple[Named, Any]:
        states = []
        for place, link in enumerate(self.links):
            result, own = link.apply(dict(params), grads, grad_at, state[place] if self.has_state else ())
            check_like("What a rule in a chain returned", result, params)
            later, result = result.again() if isinstance(result, Spare) else dict(result), {}
            grads.clear()  # the caller still holds the first
            grads = later
            states.append(own)
        return grads, tuple(states) if self.has_state else state

    def check(self, names: Sequence[str]) -> None:
        for link in self.links:
            link.check(names)

    def is_fixed(self) -> bool:
        return all(link.is_fixed() for link in self.links)


@dataclasses.dataclass(frozen=True, eq=False)
class _Only(Rule):
    select: Callable[[str], Any]
    link: Rule

    def init(self, params: Named) -> Any:
        return self.link.init(self._selected(params)) if self.has_state else ()

    def apply(self, params: Named, grads: Named, grad_at: GradAt, state: Any) -> tuple[Named, Any]:
        own = self._selected(params)
        if not own:
            return grads, state

        def own_grad_at(other: Named) -> Named:
            check_like("What a rule inside `only` passed to grad_at", other, own)
            return self._selected(grad_at({**params, **other}))

        result, state = self.link.apply(dict(own), {name: grads.pop(name) for name in own}, own_grad_at, state)
        check_like("What a rule inside `only` returned", result, own)
        return {name: result[name] if name in own else grads[name] for name in params}, state

    def check(self, names: Sequence[str]) -> None:
        selected = list(filter(self.select, names))
        if not selected:
            raise StepError(f"The `select` of `only` accepts no parameter. Their names are {reprlib.repr(names)}.")
        self.link.check(selected)

    def _selected(self, tensors: Named) -> Named:
        return {name: tensor for name, tensor in tensors.items() if self.select(name)}


def chain(*rules: AnyRule) -> Rule:
    """A rule that applies `rules` in order. Each gets the one before's gradients, and the window's own `grad_at`."""
    links = tuple(as_rule("rule", rule) for rule in rules)
    has_state, looks_again = any(link.has_state for link in links), any(link.looks_again for link in links)
    return _Chain(has_state, looks_again, all(link.only_clips for link in links), links)


def only(select: Callable[[str], Any], rule: AnyRule) -> Rule:
    """`rule` for the parameters whose name `select` accepts. The others keep their gradients."""
    if not callable(select):
        raise bad_argument("select", select, 'pass a function of a name, such as `lambda name: "head" in name`')
    link = as_rule("rule", rule)
    return _Only(link.has_state, link.looks_again, link.only_clips, select, link)


def stateful(init: Callable[[Named], Any], update: Update) -> Rule:
    """A rule with memory, which a step keeps on the device, leaves alone in a skipped window, and saves.

    Args:
        init: `init(params)` gives the first state, a tree of tensors.
        update: `update(params, grads, grad_at, state)` returns `(grads, state)`.
    """
    _check_takes("init", init, "params")
    _check_takes("update", update, "params", "grads", "grad_at", "state")
    return _Stateful(True, _uses_argument(update, 2), False, init, update)


def as_rule(name: str, rule: Any, only_clips: bool = False) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if inspect.isfunction(rule) and str(rule.__module__).startswith("stepfn.body"):
        raise bad_argument(name, rule, f"call it, as in `{name}={rule.__name__}(...)`")
    if isinstance(rule, (list, tuple)):
        raise bad_argument(name, rule, "join several rules with `stepfn.chain(*rules)`")
    _check_takes(name, rule, "params", "grads", "grad_at")
    return _Plain(False, _uses_argument(rule, 2), only_clips, rule)


def check_like(what: str, given: Any, params: Named) -> None:
    fix = "It must be a dict with the keys and shapes of `params`."
    if not isinstance(given, Mapping):
        raise StepError(f"{what} is a {type(given).__name__}. {fix}")
    for name in given:
        if name not in params:
            raise StepError(f"{what} has the unknown key {name!r}. {fix}")
    for name, param in params.items():
        if name not in given:
            raise StepError(f"{what} lacks the key {name!r}. {fix}")
        value = given[name]
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise StepError(f"{what} has {found} under the key {name!r}, not shape {tuple(param.shape)}. {fix}")


def _check_takes(name: str, function: Any, *arguments: str) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        raise bad_argument(name, function, f"pass a function of `({', '.join(arguments)})`") from None
    except ValueError:  # it has no signature to look at
        pass


def _uses_argument(function: Any, place: int) -> bool:
    """False only where its code shows that it never reads the argument at that place."""
    if isinstance(function, functools.partial):
        return _uses_argument(function.func, place + len(function.args))
    if inspect.ismethod(function):
        return _uses_argument(function.__func__, place + 1)
    if isinstance(function, nn.Module):
        return _uses_argument(function.forward, place)
    if not inspect.isfunction(function):
        return not inspect.ismethod(function.__call__) or _uses_argument(function.__call__, place)
    if function.__globals__.get("__name__") == "torch.utils._contextlib":  # `no_grad` and its like
        return _uses_argument(vars(function)["__wrapped__"], place)
    code = function.__code__
    name = code.co_varnames[place if place < code.co_argcount else code.co_argcount + code.co_kwonlyargcount]
    reads = (item.argval for item in dis.get_instructions(code) if "LOAD_FAST" in item.opname)
    is_read = any(name in (read if isinstance(read, tuple) else (read,)) for read in reads)
    return is_read or name in code.co_cellvars or not READS_ITS_FRAME.isdisjoint(code.co_names)
