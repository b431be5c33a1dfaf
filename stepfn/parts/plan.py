"""The route that a step's calls take, chosen in one place from plain facts."""

from __future__ import annotations

import dataclasses
from typing import Any, Collection, Literal, NamedTuple

from ..core.errors import StepError, cannot_compile
from .report import Report

# The parts that can be declined, in the user's words.
STEP = "the step"
LOSS = "the loss as one graph"
WHOLE_STEP = "the whole step (forward, backward and update)"
GRADIENT = "forward and backward"
FORWARD = "the forward pass"
UPDATE = "the update"
RULE = "the rule together with its passes"
TUNING = "its faster CPU forms"
FUSED = "the update as torch's fused kernel"
REPLAY = "its CUDA graphs"

# Up to this many parameters one graph is quick enough to compile, and in this little work a call for each would show.
FEW_TENSORS = 16
FEW_ELEMENTS = 2**21


class Plan(NamedTuple):
    """A one-off, such as a rare shape or the first update, runs eagerly and leaves this alone."""

    loss: Literal["eager", "modules", "graph", "replay"]
    update: Literal["eager", "closure", "graph", "tensorwise", "fused", "pieces"] | None
    joined: bool  # the last backward and `close_window` are one graph
    tuned: bool  # `compiler/cpu`, the first thing that a failure drops

    @property
    def is_captured(self) -> bool:
        return self.loss in ("graph", "replay")

    @property
    def update_route(self) -> int:
        """A number on which ranks must agree, or rounding drives their weights apart. 0 is eager."""
        return {"graph": 1 + self.tuned, "tensorwise": 3, "fused": 4, "pieces": 5 + self.tuned}.get(
            self.update or "", 0
        )


@dataclasses.dataclass(frozen=True)
class Facts:
    compiles_loss: bool = False
    compiles_update: bool = False
    tunable: bool = False
    in_bulk: bool = False  # the device is one for `core/bulk.py`
    records: bool = False
    optimizer: Literal["closure", "opaque", "foreign", "traceable", "elementwise", "fusable"] | None = None
    retuned: bool = False  # a setting that a fused kernel takes as a number changes at every update
    tensors: int = 0  # that the optimizers own
    gradient_hooks: bool = False
    rule: bool = False
    remembers: bool = False  # the rule has a state
    accumulates: bool = False
    counted: bool = False  # a micro-batch's weight is read from its loss
    weighs_on_host: bool = False
    in_modules: bool = False  # a module has been compiled on its own
    ranks: str | None = None  # what they do between backward and the update
    in_buckets: bool = False  # they want gradients before backward ends
    weights: int = 0  # known only with ranks, whose graphs may differ in size
    # Of the latest loss graph:
    elements: int = 0
    pure: bool = True
    obstructed: bool = False  # it has no program, though a later graph may
    validates: bool = False
    draws: bool = False


def choose(facts: Facts, declined: Collection[str]) -> Plan:
    tuned = facts.tunable and TUNING not in declined
    eager = not facts.compiles_loss or LOSS in declined or facts.obstructed
    replays = facts.records and REPLAY not in declined
    plan = Plan("replay" if replays else "graph", "graph", joined=False, tuned=tuned)
    if eager:
        plan = plan._replace(loss="modules" if facts.in_modules else "eager")
    if facts.optimizer is None or facts.optimizer == "closure":
        return plan._replace(update=facts.optimizer)
    if not facts.compiles_update or facts.optimizer == "opaque" or UPDATE in declined:
        return plan._replace(update="eager")
    if facts.optimizer == "foreign" or (facts.optimizer == "traceable" and _is_large(facts)):
        return plan._replace(update="pieces")
    if tuned and facts.optimizer == "elementwise" and _is_large(facts):
        return plan._replace(update="tensorwise")
    if facts.optimizer == "fusable" and FUSED not in declined:
        plan = plan._replace(update="fused")
    failed = WHOLE_STEP in declined or RULE in declined
    joinable = plan.loss == ("replay" if facts.in_bulk else "graph")
    return plan._replace(joined=joinable and not failed and why_apart(facts) is None)


def why_apart(facts: Facts) -> str | None:
    """Why backward and the update are not to be one graph."""
    reasons = [
        (facts.ranks, facts.ranks),
        (facts.gradient_hooks, "hooks see the gradients in between"),
        (facts.optimizer == "closure", "the optimizer is given a closure"),
        (facts.optimizer == "foreign", "the optimizer does some of its arithmetic in Python"),
        (facts.rule and facts.accumulates, "a rule joins only a window of one micro-batch"),
        (facts.weighs_on_host, "the loss is not one mean, so its count is worked out in between"),
        (_is_large(facts), "that compiles sooner for a model of this size"),
        (facts.rule and not facts.pure, "the loss changes Python state, so it must really be called for each pass"),
        (facts.in_bulk and not facts.records, "that compiles sooner for a GPU"),
        (facts.records and facts.remembers, "the rule has a state, which a CUDA graph does not keep"),
        (facts.records and facts.validates, "the host must first see that a distribution's arguments were valid"),
        (facts.records and facts.rule and facts.draws, "the host must rewind the random stream for each pass"),
        (facts.records and facts.retuned, "a CUDA graph would fix the betas, momentum or decay, which keep changing"),
    ]
    return next((reason for holds, reason in reasons if holds), None)


def _is_large(facts: Facts) -> bool:
    heavy = (facts.weights if facts.ranks else facts.elements) > FEW_ELEMENTS
    rule_joins = facts.rule and not facts.gradient_hooks  # which gains more
    return facts.tunable and (facts.tensors > FEW_TENSORS or (heavy and not rule_joins))


class Planner:
    """Chooses again whenever a fact changes or a part is declined."""

    def __init__(self, facts: Facts, report: Report, required: bool = False) -> None:
        self.facts, self.report, self.required = facts, report, required
        self.calls = 0
        self.distrusts_loss = False
        self._declined: set[str] = set()
        self.plan = choose(facts, self._declined)

    @property
    def captures(self) -> bool:
        return self.facts.compiles_loss and LOSS not in self._declined

    def learn(self, **news: Any) -> None:
        if not news.items() <= vars(self.facts).items():
            self.facts = dataclasses.replace(self.facts, **news)
            self.plan = choose(self.facts, self._declined)

    def decline(self, part: str, reason: str) -> None:
        if self.required and part in (STEP, LOSS, GRADIENT, FORWARD):
            raise cannot_compile(reason)
        self.report.decline(part, reason)
        self._drop(part)

    def reject(self, part: str, fault: str) -> None:
        """A program for `part` has parted from the eager step."""
        if self.required:
            raise StepError(f'compile=True, but {fault}. No weight was changed. Use compile="auto" or compile=False.')
        if part == UPDATE and self.plan.update == "fused":
            part = FUSED
        elif part != REPLAY and (part, self.plan.update) != (UPDATE, "pieces"):
            part = TUNING if self.plan.tuned else LOSS if part in (GRADIENT, FORWARD) else part
        self.distrusts_loss |= part == LOSS
        self.report.reject(part, fault)
        self._drop(part)

    def _drop(self, part: str) -> None:
        self._declined.add(part)
        self.plan = choose(self.facts, self._declined)
