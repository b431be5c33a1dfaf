"""Putting together a train step's whole state, and taking it apart again."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from ..body.health import Health
from ..core.errors import check_choice
from ..parts.backend import Backend
from ..parts.optimizers import Trained
from ..parts.recipe import Recipe
from ..parts.replicas import Replicas
from ..state.checkpoint import check_objects, load_objects, objects_state, once_trained
from ..state.extras import Extras, check_extras, extras_state, load_extras
from ..state.progress import Progress, copied_to, decode, encode
from ..state.sharded_state import pack, unpack
from .averaging import Average


class Saver(NamedTuple):
    """It sees to all but the step's own `Progress`."""

    recipe: Recipe
    backend: Backend
    ranks: Replicas | None
    trained: Trained
    average: Average | None

    def state(self, progress: Progress, frozen: bool) -> dict[str, Any]:
        check_choice("frozen", frozen, (True, False))
        own = encode(progress, self.recipe, self.backend, self.ranks)
        objects = objects_state(self.recipe, self.trained.params, frozen)
        extras = extras_state(self._extras(), objects.get("frozen", {}))
        state: dict[str, Any] = copied_to("cpu", {**objects, **extras, **own})
        return pack(state, self.recipe.optimizers) if self._is_sharded() else state

    def load(self, state: Mapping[str, Any], health: Health) -> Progress:
        """If it raises, nothing has changed."""
        recipe, average, extras = self.recipe, self.average, self._extras()
        state = unpack(state) if self._is_sharded() else state
        check_objects(recipe, state)
        check_extras(extras, state)
        progress = decode(state, recipe, self.backend, self.ranks, health)
        restarts = "average" not in state and average is not None and average.is_a_copy()
        load_objects(recipe, state)
        self.trained.params.update(once_trained(recipe, state))
        if recipe.rule_state is not None and "rule" not in state:
            recipe.rule_state.forget()
        updates = load_extras(extras, state, recipe.forward.model if restarts else None)
        if average is not None:
            average.resume_at(updates, self.backend.device)
        return progress

    def _is_sharded(self) -> bool:
        return self.ranks is not None and self.ranks.sharded

    def _extras(self) -> Extras:
        rule = None if self.recipe.rule_state is None else self.recipe.rule_state.tensors
        if self.average is None:
            return Extras(rule, None, 0)
        self.average.rest()
        return Extras(rule, self.average.target, int(self.average.updates))
