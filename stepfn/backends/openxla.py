"""The XLA backend. Importing this module loads torch_xla, so it happens only once that backend is chosen."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ..body.mean import Mean, at_least_float32, share
from ..compiler.xla import ownership
from ..core import internals
from ..core.batches import Batch, place
from ..core.errors import StepError, bad_argument
from ..core.trees import leaves_of
from ..parts.backend import Backend, GraphCompiler
from ..parts.replicas import Place, Replicas
from .tpu import refuse_fp16

# A full batch, a short last one, and a few buckets of lengths.
MOST_SHAPES = 8


class Xla(Backend):
    def __init__(self, mesh: Any) -> None:
        if mesh is not None and not isinstance(mesh, xs.Mesh):
            raise bad_argument("mesh", mesh, "pass a torch_xla.distributed.spmd.Mesh, or None")
        if mesh is not None and not xr.is_spmd():
            raise StepError("mesh= needs SPMD mode. Call `torch_xla.runtime.use_spmd()` before making any XLA tensor.")
        self.device = torch_xla.device()
        self._mesh = mesh
        self._in_use: tuple[Sequence[nn.Module], Sequence[Optimizer]] = (), ()
        _check_autograd(self.device)

    def check_precision(self, precision: str) -> None:
        if xr.device_type() == "TPU":
            refuse_fp16(precision)

    def place(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if any(group.get("fused") for optimizer in optimizers for group in optimizer.param_groups):
            raise StepError("The optimizer has fused=True, which XLA lacks. Leave it out: XLA fuses the update itself.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise StepError("The model has lazy modules, which cannot start on XLA. Run one forward pass on the CPU.")
        super().place(model, optimizers)

    def batch_placer(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Batch]:
        watch = _ShapeWatch()

        def place_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
            watch(args, kwargs)
            return place(args, kwargs, self.device, None if self._mesh is None else self._upload)

        return place_batch

    def replicas(self) -> Replicas | None:
        return _Processes() if not xr.is_spmd() and xr.world_size() > 1 else None

    @contextlib.contextmanager
    def eager_context(self) -> Iterator[None]:
        gradients = torch.is_grad_enabled()
        # torch_xla cannot make a view of a weight under inference mode.
        with torch.inference_mode(False), torch.set_grad_enabled(gradients), _TorchsBatchNorm():
            yield

    def random_state(self) -> int:
        state: int = xm.get_rng_state()
        xm.set_rng_state(state)  # a replayed graph starts from the last seed set, not from the running one
        return state

    def set_random_state(self, state: int) -> None:
        xm.set_rng_state(state)

    def begin_call(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = ()) -> None:
        self._in_use = models, optimizers
        ownership.claim(_tensors_of(models, optimizers))

    def compute(self, values: Sequence[Any]) -> None:
        """Each read would compile a program of its own, with all the work that leads to it."""
        ownership.compute([value for value in values if isinstance(value, Tensor) and value.device == self.device])

    def barrier(self) -> None:
        in_use, self._in_use = self._in_use, ((), ())
        own = ownership.own_after_a_barrier(_tensors_of(*in_use))
        self.random_state()  # so that the next seed does not depend on whether a rule has saved the state
        torch_xla.sync()
        ownership.note(own)

    def graph_compiler(self) -> GraphCompiler:
        from ..compiler.openxla import XlaCompiler

        return XlaCompiler(self.device, replay=True)

    def eager_update_compiler(self) -> GraphCompiler:
        from ..compiler.openxla import XlaCompiler

        return XlaCompiler(self.device, replay=False)

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._mesh is None or tensor.ndim == 0:
            return tensor.to(self.device)
        names = self._mesh.axis_names or ()
        rows = ("data" if "data" in names else 0, *[None] * (tensor.ndim - 1))
        if tensor.device != self.device:
            tensor = tensor.to(self.device)
        elif torch_xla._XLAC._get_xla_sharding_spec(tensor) not in ("", "{replicated}"):
            return tensor  # the loader has sharded it
        else:
            tensor = tensor.clone()
        xs.mark_sharding(tensor, self._mesh, rows)
        return tensor


def _tensors_of(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """All on the device that a call may update in place."""
    holders = [slots for model in models for slots in internals.tensor_slots(model) if slots]
    for optimizer in optimizers:
        holders += [state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict)]
    held = [value for holder in holders for value in holder.values() if isinstance(value, Tensor)]
    return [tensor for tensor in held if torch._is_functional_tensor(tensor)]  # as torch_xla makes its own


def _check_autograd(device: torch.device) -> None:
    """Autograd counts the devices at its first backward pass, and fails with an internal assertion on later ones."""
    with torch.inference_mode(False), torch.enable_grad():
        try:
            torch.zeros((), device=device, requires_grad=True).neg().backward()
        except RuntimeError as error:
            raise StepError(
                "This process ran a backward pass before XLA's runtime started, so autograd does not know the XLA "
                "device. Call `torch_xla.device()` at the top of the script, or build this step first."
            ) from error


class _Processes(Replicas):
    """The processes of `torch_xla.launch`."""

    why_split = "the processes average each window's gradient in between"

    def __init__(self) -> None:
        self.size, self.rank = xr.world_size(), xr.global_ordinal()

    def sum_(self, tensors: list[Tensor]) -> None:
        xm.all_reduce(xm.REDUCE_SUM, tensors)

    @torch.no_grad()
    def average_(self, params: list[Tensor]) -> None:
        grads = [param.grad for param in params if param.grad is not None]
        self.sum_(grads)
        for grad in grads:
            grad.div_(self.size)

    def average(self, mean: Mean, params: list[Tensor], place: Place) -> Mean:
        loss = at_least_float32(mean.loss)
        items = mean.items if isinstance(mean.items, Tensor) else loss.new_zeros(()) + mean.items
        trained = [param for param in params if param.requires_grad]
        # Every replica must send the same tensors, whichever gradients it has.
        grads = [mean.grads[param] if param in mean.grads else torch.zeros_like(param) for param in trained]
        sums = [loss.new_tensor(self.votes()), items.clone(), loss * items]
        votes, total, loss, *grads = sums = [*sums, *(at_least_float32(grad) * items for grad in grads)]
        self.sum_(sums)
        if self.route != self.agreed_route:
            first, second = votes.tolist()
            self.count_votes(first, second, all_count=False)
        each = share(1.0, total)
        return Mean(loss * each, {param: (grad * each).to(param.dtype) for param, grad in zip(trained, grads)}, total)


class _ShapeWatch:
    """XLA compiles anew for every shape, which is easy to miss and very slow."""

    def __init__(self) -> None:
        self._seen: dict[object, set[Any]] | None = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._seen is None:
            return
        for name, value in (*enumerate(args), *kwargs.items()):
            leaves = [value] if isinstance(value, Tensor) else leaves_of(value)
            shapes = self._seen.setdefault(name, set())
            shapes.add(tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor)))
            if len(shapes) > MOST_SHAPES:
                self._seen = None
                warnings.warn(
                    f"Argument {name!r} of this step has had {len(shapes)} different shapes, and XLA compiles for "
                    "each. Pad it to a few fixed sizes.",
                    RuntimeWarning,
                    stacklevel=7,
                )
                return


class _TorchsBatchNorm(TorchFunctionMode):
    """torch_xla's own BatchNorm and InstanceNorm track the biased variance, and have no backward in eval mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NORMS.get(func, func)(*args, **(kwargs or {}))


def _batch_norm(input: Tensor, mean: Any, variance: Any, *, training: bool, momentum: float, **rest: Any) -> Tensor:
    if not training:
        per_channel = (-1, *[1] * (input.ndim - 2))
        factor = (variance + rest["eps"]).rsqrt() * (1 if rest["weight"] is None else rest["weight"])
        shift = (0 if rest["bias"] is None else rest["bias"]) - mean * factor
        result: Tensor = input * factor.view(per_channel) + shift.view(per_channel)
        return result.to(input.dtype)
    if variance is not None:
        with torch.no_grad():
            values = input.to(variance.dtype).transpose(0, 1).flatten(1)
            mean.lerp_(values.mean(1), momentum)
            variance.lerp_(values.var(1), momentum)
    return F.batch_norm(input, None, None, training=True, momentum=momentum, **rest)


def _instance_norm(input: Tensor, running_mean: Any, running_var: Any, use_input_stats: bool, **rest: Any) -> Tensor:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, training=False, **rest)
    if running_var is not None:
        with torch.no_grad():
            values = input.to(running_var.dtype).flatten(2)
            running_mean.lerp_(values.mean(2).mean(0), rest["momentum"])
            running_var.lerp_(values.var(2).mean(0), rest["momentum"])
    return F.instance_norm(input, **rest)


NORMS: dict[Any, Callable[..., Tensor]] = {F.batch_norm: _batch_norm, F.instance_norm: _instance_norm}
