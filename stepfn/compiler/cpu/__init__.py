"""Optional speed on the CPU. If any of it cannot be imported, or raises, the step compiles without all of it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._inductor import config as inductor_config

from ...body.close import Outcome
from ...body.norms import Policy
from ...parts.backend import Compiled
from ...parts.report import Report
from ..bodies import UpdateState
from ..inductor import Inductor
from ..layouts import use_channels_last
from ..trace.optimizers import Layout
from ..trace.tracing import Rewrite
from .activations import CrossEntropy, GeluSlopes, RecomputedSilu
from .bundles import bundled_kernels, start_preparing, wait_for_kernels
from .kernels import FastKernels
from .pooling import MaxPooling
from .products import has_onednn, is_small
from .rows import Rows
from .tensorwise import start_update
from .update_kernels import Kernels
from .workspace import Workspace

# Settings that older versions of torch lack. Its inline `exp` is within two roundings.
FASTER_FORMS = ("cpp.vec_exp_u20", "cpp.force_inline_welford")


class TunedInductor(Inductor):
    def __init__(self, device: torch.device, report: Report) -> None:
        super().__init__(device)
        del self._settings["layout_optimization"]
        self._settings.update({name: True for name in FASTER_FORMS if name in inductor_config.get_config_copy()})
        self._kernels = Kernels(report)
        start_preparing()
        # glibc hands freed memory back to the system, to be faulted in again on every step, until it has seen a
        # block of about that size freed. This is the largest that it learns from. No page of it is touched.
        torch.empty(2**25 - 2**16, dtype=torch.uint8, device=device)

    def rewrites(self) -> Sequence[Rewrite]:
        return (
            Rows(),
            *super().rewrites(),
            MaxPooling(),
            RecomputedSilu(),
            GeluSlopes(),
            CrossEntropy(),
            FastKernels(),
        )

    def tensorwise(self, policy: Policy, layout: Layout, state: UpdateState) -> Callable[[], Callable[[Any], Outcome]]:
        return start_update(partial(self._kernels.find, self), policy, layout, state)

    def _generate(self, functional: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if has_onednn():
            use_channels_last(functional.graph)
            functional.recompile()
        with inductor_config.patch({"cpp.threads": 1} if is_small(functional.graph) else {}):
            return super()._generate(functional, *args, **kwargs)

    def _building(self) -> AbstractContextManager[Any]:
        return bundled_kernels()

    def _built(self, code: Compiled, private: Collection[int], straight: bool) -> Compiled:
        wait_for_kernels(code)
        return Workspace(code, private) if straight and Workspace.suits(code) else code
