"""Tracing torch.optim's own `step`, on a stand-in that has tensors where a schedule may change a number."""

import collections
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode

from ...body.average import Move, move_target_, targets_in, with_targets, without_target
from ...body.norms import Verdict, clip_
from ...core.devices import widest_float
from ...core.gradients import Gradients
from ...parts.peculiar import inner_optimizers
from ..patches import patched
from .tracing import NotYet, latest_node

# Exact classes: a subclass may count or decide things in Python.
ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop),
}
TRACEABLE = {*ELEMENTWISE, optim.Muon}
# Optimizers branch on whether these are 0, so 0 stays a constant.
SCHEDULED_UNLESS_ZERO = ("momentum", "weight_decay")
# These choose a kernel, not a result.
KERNEL_CHOICES = ("foreach", "fused", "capturable")
SCHEDULED = "scheduled"
UNDOES = "stepfn_undoes"  # in the `meta` of a node that puts a tensor back if the update is skipped

# For each optimizer its class, and for each of its groups the number of parameters and the settings.
Layout = tuple[tuple[type, tuple[tuple[int, tuple[tuple[str, Any], ...]], ...]], ...]


def obstacle(optimizer: Optimizer, sharded: bool, on_host: bool) -> str | None:
    """Why tracing `optimizer` would not do what its `step` does."""
    kind = type(optimizer)
    if not isinstance(optimizer, Optimizer):
        return f"{kind.__name__} is no torch.optim.Optimizer"
    if kind not in TRACEABLE and not on_host:
        return f"{kind.__module__}.{kind.__name__} is compiled only on the CPU"
    if sharded and kind not in ELEMENTWISE:
        return f"{kind.__name__} may need whole tensors, and these are sharded"
    if kind.__module__.startswith("torch.distributed"):
        return f"{kind.__name__} communicates with other ranks"
    for inner in () if kind in TRACEABLE else inner_optimizers(optimizer).values():
        if reason := obstacle(inner, sharded, on_host):
            return reason
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return f"{kind.__name__} has step hooks"
    step = vars(optimizer).get("step")
    if step is not None and not _is_a_schedulers_wrapper(step, kind):
        return f"{kind.__name__}.step has been replaced"
    return "the optimizer is differentiable" if optimizer.defaults.get("differentiable") else None


def _is_a_schedulers_wrapper(step: Any, kind: type[Optimizer]) -> bool:
    # An attribute would not do as a sign, since `functools.wraps` copies attributes.
    source = getattr(getattr(step, "__code__", None), "co_filename", None)
    return source == optim.lr_scheduler.__file__ and step.__wrapped__ is kind.step


class Described(NamedTuple):
    layout: Layout
    states: list[dict[str, Any]]  # one for each parameter
    scheduled: Tensor  # the values that `layout` marks as scheduled
    key: Hashable  # tells apart all descriptions whose tensors mean different things
    tensors: list[Tensor]

    def moving(self, move: Move, rate: Tensor) -> "Described":
        """For an update that also moves the average."""
        states = with_targets(self.states, move.targets, rate)
        key = (self.key, *[target is None for target in move.targets])
        return Described(self.layout, states, self.scheduled, key, [*self.tensors, *targets_in(states), rate])


class Describer:
    """Reads the optimizers afresh on each call, so that any edit to them takes effect."""

    def __init__(
        self, optimizers: Sequence[Optimizer], device: torch.device, upload: Callable[[Tensor], Tensor]
    ) -> None:
        self._optimizers = optimizers
        self._dtype = widest_float(device)
        self._device = device
        self._upload = upload
        self._on_host = device.type == "cpu"
        self._settings: list[Any] | None = None
        self._layout: Layout = ()
        self._scheduled = torch.empty(0)

    def __call__(self) -> Described:
        optimizers, settings, states = self._optimizers, [], []
        for optimizer in optimizers:
            state_of, names = optimizer.state.get, _names(optimizer)
            for group in optimizer.param_groups:
                settings.append((len(group["params"]), *map(group.get, names)))
                states += [state_of(param) or {} for param in group["params"]]
        if self._settings is None or settings != self._settings:
            self._settings = settings if self._read(optimizers) else None
        if not self._on_host:
            _move_counters(states, self._device)
        tensors = [self._scheduled]
        for state in states:
            tensors += state.values()
        return Described(self._layout, states, self._scheduled, (self._layout, *map(tuple, states)), tensors)

    def _read(self, optimizers: Sequence[Optimizer]) -> bool:
        """Returns whether the values read are immutable, so that a comparison will show any change."""
        numbers: list[Any] = []
        self._layout = tuple(
            (type(optimizer), tuple(_describe(group, optimizer, numbers) for group in optimizer.param_groups))
            for optimizer in optimizers
        )
        if any(isinstance(number, Tensor) for number in numbers):
            tensors = [torch.as_tensor(number, dtype=self._dtype).detach().reshape(()) for number in numbers]
            self._scheduled = torch.stack([self._upload(tensor) if tensor.is_cpu else tensor for tensor in tensors])
            return False
        self._scheduled = self._upload(torch.tensor(numbers, dtype=self._dtype, device="cpu"))
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        return not any(isinstance(group.get("betas"), list) for group in groups)


def _names(optimizer: Optimizer) -> dict[str, Any]:
    """Of its settings. Copying or loading an optimizer adds this one, if it lacks it."""
    return {**optimizer.defaults, "differentiable": None}


def _describe(group: dict[str, Any], optimizer: Optimizer, numbers: list[Any]) -> Any:
    settings = []
    for name in _names(optimizer):
        value = group.get(name)
        if name == "betas" and value is not None:
            numbers += value
            value = (SCHEDULED,) * len(value)
        elif name == "lr" or (name in SCHEDULED_UNLESS_ZERO and (isinstance(value, Tensor) or value)):
            numbers.append(value)
            value = SCHEDULED
        elif isinstance(value, list):
            value = tuple(value)
        settings.append((name, value))
    return len(group["params"]), tuple(settings)


def _move_counters(states: list[dict[str, Any]], device: torch.device) -> None:
    """torch keeps step counts on the host, where the graph could not skip them without waiting for the device."""
    for state in states:
        for name, value in state.items():
            if isinstance(value, Tensor) and value.device != device:
                state[name] = value.to(device)


def traced_step(
    layout: Layout,
    params: list[Tensor],
    states: list[dict[str, Any]],
    scheduled: Tensor,
    grads: Gradients,
    verdict: Verdict | None,
) -> None:
    skipped = None if verdict is None else verdict.skipped
    if verdict is not None:
        clip_(grads.values(), verdict)
    whole, states = states, list(map(without_target, states))
    changing: list[Tensor] = optree.tree_leaves([item for item in zip(params, states) if item[0] in grads])  # type: ignore[arg-type]
    changing += targets_in(whole)
    values = scheduled.unbind()
    remaining_params, remaining_values = iter(zip(params, states)), iter(values)
    sizes = [len(state) for state in states]
    with torch.no_grad():
        before = [] if skipped is None else [tensor.clone() for tensor in changing]
        for param, grad in grads.items():
            param.grad = grad
        with _Scheduled(values), patched(torch.compiler, "is_compiling", lambda: True):
            for kind, groups in layout:
                inspect.unwrap(kind.step)(_stand_in(kind, groups, remaining_params, remaining_values))  # type: ignore[attr-defined]
        if sizes != [len(state) for state in states]:
            raise NotYet("the optimizer creates its state on a parameter's first update")
        for param, state in zip(params, whole):
            move_target_(param, state)
        if skipped is not None:
            for tensor, old in zip(changing, before):
                tensor.copy_(torch.where(skipped, old, tensor))
                latest_node().meta[UNDOES] = True


def _stand_in(kind: Any, groups: Any, params: Iterator[Any], values: Iterator[Tensor]) -> Optimizer:
    stand_in: Optimizer = kind.__new__(kind)
    stand_in.param_groups, stand_in.state = [], collections.defaultdict(dict)
    for size, settings in groups:
        group = {name: _fill(value, values) for name, value in settings}
        # The capturable form of Adam gives NaN at a learning rate of 0. Only RAdam needs one, to avoid a branch.
        group.update(dict.fromkeys(KERNEL_CHOICES, False), capturable=kind is optim.RAdam)
        owned = [next(params) for _ in range(size)]
        stand_in.param_groups.append({**group, "params": [param for param, _ in owned]})
        stand_in.state.update(owned)
    stand_in.defaults = stand_in.param_groups[0]
    return stand_in


def _fill(setting: Any, values: Iterator[Tensor]) -> Any:
    if isinstance(setting, tuple):
        return tuple(_fill(item, values) for item in setting)
    return next(values) if setting is SCHEDULED else setting


class _Scheduled(TorchFunctionMode):
    """Makes the scheduled tensors act like the positive Python floats that they stand for."""

    def __init__(self, values: Sequence[Tensor]) -> None:
        super().__init__()
        self._values = set(values)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and args[0] in self._values:
            name = func.__name__.strip("_")
            if name in ("ne", "gt") and isinstance(args[1], (int, float)) and args[1] == 0:
                return True
            if name == "to":  # Adam would round a beta to the parameter's dtype
                return args[0]
        return func(*args, **(kwargs or {}))
