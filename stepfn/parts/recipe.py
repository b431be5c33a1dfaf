"""What to train, whichever backend does it, and the records of a window on its way."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..body.close import Outcome
from ..body.links import Rule
from ..body.mean import Mean
from ..body.memory import Memory, RuleState
from ..body.norms import Policy
from ..core import buffers
from ..core.batches import Batch
from ..core.counts import Basis, Count, CountFn
from ..core.gradients import Gradients
from .hooks import HookLists
from .losses import Forward
from .optimizers import Owned, Scheduler
from .peculiar import Histories
from .streams import Streams


class Recipe(NamedTuple):
    forward: Forward
    optimizer: Any  # as it was passed, for hook events
    optimizers: tuple[Optimizer, ...]
    schedulers: tuple[Scheduler, ...]
    count_fn: CountFn | None
    grad_rule: Rule | None
    rule_state: RuleState | None
    passes_closure: bool
    hooks: HookLists
    policy: Policy

    @property
    def replays(self) -> bool:
        """Whether a window may have to run again."""
        return (self.grad_rule is not None and self.grad_rule.looks_again) or self.passes_closure

    def memory(self, owned: Owned) -> Memory | None:
        return None if self.rule_state is None else self.rule_state.memory(owned.names)


class Closing(NamedTuple):
    """What a graph needs to end the window with the micro-batch in hand."""

    earlier: Mean | None
    items: Count | None  # `None` stands for the divisor of the loss


class Pass(NamedTuple):
    """A micro-batch that has run as far as its gradients, or as the update, or, in an eval step, only forward."""

    loss: Tensor
    aux: Any
    grads: Gradients
    outcome: Outcome | None = None
    routine: bool = True  # false if it ran in a way that later calls probably will not
    shared: Mean | None = None  # what it adds to the window, if replicas have a say; from a CUDA graph, the window
    divisors: Sequence[Count] = ()
    items: Count = 1
    history: Gradients | None = None  # its gradients as they can be differentiated again

    def mean(self) -> Mean:
        return self.shared or Mean(self.loss, self.grads, self.items)


class Recorded(NamedTuple):
    """A micro-batch as it was passed, and the random streams and the modules' modes as it found them."""

    batch: Batch
    items: Count
    streams: Streams
    modes: list[bool]


class Window(NamedTuple):
    """A window so far."""

    number: int
    mean: Mean
    micro_batches: int
    last_loss: Tensor
    buffers_before: buffers.Snapshot
    recorded: tuple[Recorded, ...]  # empty unless the window may be replayed
    basis: Basis | None = None  # the scale of its default weights
    histories: Histories = ()
