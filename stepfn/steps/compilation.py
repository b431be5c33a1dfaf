"""When a step starts to compile. The choice depends on the calls so far, never on a clock."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any, ContextManager, Iterator, Literal, Union

import torch
from torch import Tensor

from ..body.average import Move
from ..body.close import Outcome
from ..body.health import Health
from ..body.mean import Mean
from ..core import bulk
from ..core.batches import Batch
from ..core.errors import StepError, cannot_compile, check_choice, first_line
from ..parts.backend import Backend, Compilers
from ..parts.losses import Forward, without_users_compile
from ..parts.optimizers import Owned
from ..parts.peculiar import eager_only
from ..parts.plan import LOSS, STEP, TUNING, UPDATE, Facts, Planner, why_apart
from ..parts.recipe import Recipe
from ..parts.replicas import Replicas
from ..parts.report import Report, logger

if TYPE_CHECKING:
    from ..compiler.captured import Captured
    from ..compiler.updates import Updates

CompileMode = Union[bool, Literal["auto", "graphs"]]

EAGER_CALLS = 2
OLDEST_TORCH = (2, 9)


def check_compile(compile: object) -> None:
    check_choice("compile", compile, ("auto", "graphs", True, False))


class Compilation:
    def __init__(
        self, mode: CompileMode, forward: Forward, backend: Backend, replicas: Replicas | None, recipe: Recipe | None
    ) -> None:
        if mode is True and replicas is not None and replicas.loss_obstacle is not None:
            raise cannot_compile(replicas.loss_obstacle)
        self.calls = 0
        self._report = Report()
        self._mode = mode
        self._forward, self._backend, self._replicas, self._recipe = forward, backend, replicas, recipe
        self._facts = Facts() if recipe is None else _facts_of(recipe, replicas)
        self._run_eagerly()

    @property
    def captured(self) -> Captured | None:
        return self._captured if self._planner.captures else None

    @property
    def replays_passes(self) -> bool:
        return self._planner.plan.loss == "replay"

    @property
    def replays_calls(self) -> bool:
        """Whether a whole call may be one CUDA graph."""
        return self._planner.plan.joined and self.replays_passes

    @property
    def is_pure(self) -> bool:
        return self._planner.facts.pure

    def around_python(self, batch: Batch) -> ContextManager[Any]:
        """Around the passes of a call whose loss runs as Python."""
        if self._captured is not None:
            return self._captured.around_python(batch)
        will_capture = self._waiting and (self._replicas is None or self._replicas.loss_obstacle is None)
        return without_users_compile(self._forward) if will_capture else contextlib.nullcontext()

    def learn(self, **facts: Any) -> None:
        if not facts.items() <= vars(self._facts).items():
            self._facts = dataclasses.replace(self._facts, **facts)
            self._planner.learn(**facts)

    def next_call(self, owned: Owned | None = None) -> None:
        self.calls += 1
        if self._waiting and (self._mode is True or self.calls > EAGER_CALLS):
            with self._report.busy():
                self._start()
        self._planner.calls = self.calls
        if self._updates is not None and owned is not None:
            self._updates.read_optimizers(owned)

    def offer(self, move: Move) -> None:
        """The coming update may take this on. Not on a GPU, where it is torch's fused kernel."""
        if self._updates is not None and not self._planner.facts.in_bulk:
            self._updates.move = move

    def update(self, mean: Mean, owned: Owned, health: Health, tainted: Tensor | None, routine: bool) -> Outcome | None:
        """The update on its own, compiled. `None` leaves it to the caller."""
        # A one-off is not worth a compile, unless running it eagerly would wait for an accelerator.
        if self._updates is None or not mean.grads or not (routine or self._backend.device.type != "cpu"):
            return None
        return self._updates.update(mean, owned, health, tainted)

    def resume_at(self, calls: int) -> None:
        self.calls = calls
        if calls < EAGER_CALLS and isinstance(self._mode, str):
            self._run_eagerly()

    def status(self) -> list[str]:
        plan = ", ".join(f"{name}={value}" for name, value in self._planner.plan._asdict().items())
        reason = self._mode is not False and why_apart(self._planner.facts)
        apart = [f"The update is apart from backward, since {reason}."] if reason else []
        waiting = f"compiles at call {1 if self._mode is True else EAGER_CALLS + 1}"
        return [waiting if self._waiting else self._report.summary(), f"Plan: {plan}", *apart, *self._report.lines()]

    def release(self) -> None:
        self._captured: Captured | None = None
        self._updates: Updates | None = None

    def _run_eagerly(self) -> None:
        self._waiting = self._mode is not False
        self._planner = Planner(self._facts, Report(quiet=True))
        self.release()
        if self._replicas is not None:
            self._replicas.route = 0
        if self._recipe is not None:
            with stepping_down(self._planner, UPDATE):
                compiler = self._backend.eager_update_compiler()
                if compiler is not None:
                    self._updates = self._make_updates(Compilers(compiler, None), self._planner)

    def _start(self) -> None:
        in_bulk = self._backend.device.type == bulk.DEVICE
        known = {"compiles_loss": True, "in_bulk": in_bulk, "records": in_bulk and self._mode == "graphs"}
        planner = Planner(dataclasses.replace(self._facts, **known), self._report, self._mode is True)  # type: ignore[arg-type]
        with stepping_down(planner, STEP):
            if torch.__version__ < OLDEST_TORCH:  # type: ignore[operator]
                raise RuntimeError(f"compiling needs torch 2.9 or later, and this is {torch.__version__}")
            if self._recipe is not None and (reason := eager_only(self._recipe.optimizers)):
                raise RuntimeError(reason)
            from ..compiler.captured import Captured

            compilers = Compilers(self._backend.graph_compiler(), None)
            planner.learn(tunable=self._backend.device.type == "cpu" and not in_bulk)
            with stepping_down(planner, TUNING):
                compilers = compilers._replace(tuned=self._backend.tuned_compiler(self._report))
            updates = self._make_updates(compilers, planner)
            self._captured = Captured(self._forward, self._backend, compilers, planner, updates)
            self._planner, self._updates = planner, updates
            if self._replicas is not None and self._replicas.loss_obstacle is not None:
                planner.decline(LOSS, self._replicas.loss_obstacle)
        self._waiting = False

    def _make_updates(self, compilers: Compilers, planner: Planner) -> Updates | None:
        from ..compiler.updates import Updates

        return None if self._recipe is None else Updates(self._recipe, compilers, planner, self._replicas)


@contextlib.contextmanager
def stepping_down(planner: Planner, part: str) -> Iterator[None]:
    try:
        yield
    except StepError:
        raise
    except Exception as error:  # a missing compiler, or a torch whose private names have moved
        logger.debug("Loading the compiler for %s failed", part, exc_info=True)
        planner.decline(part, first_line(error))


def _facts_of(recipe: Recipe, replicas: Replicas | None) -> Facts:
    return Facts(
        optimizer="closure" if recipe.passes_closure else "opaque",
        gradient_hooks=bool(recipe.hooks.after_backward or recipe.hooks.before_update),
        rule=recipe.grad_rule is not None,
        remembers=recipe.rule_state is not None,
        ranks=None if replicas is None else replicas.why_split,
        weights=0 if replicas is None else sum(param.numel() for param in recipe.forward.model.parameters()),
    )
