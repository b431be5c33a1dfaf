"""Activation checkpointing inside a graph: backward traces the function again, as far as it needs it."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from ...core import internals
from ..patches import patched
from ..trace.opaque import define
from ..trace.tracing import Observer, Rewriting, edits, memory_of

CHECKPOINTS = (
    "a checkpoint is in a graph only on the CPU, with use_reentrant=False, and without autocast, a context_fn, "
    "random numbers or changes to any state"
)


def recomputed_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Around a capture."""
    call = CheckpointHigherOrderVariable.call_function

    def capture(variable: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return call(variable, tx, args, kwargs)
        is_plain = "use_reentrant" in kwargs and not kwargs["use_reentrant"].as_python_constant()
        if not is_plain or "context_fn" in kwargs or torch.is_autocast_enabled("cpu"):
            raise NotImplementedError(CHECKPOINTS)
        variable.allow_side_effects = True  # such as a flag that is put back; `refuse_repeats` sees to the others
        result = call(variable, tx, args, kwargs)
        node = next(node for node in reversed(tx.output.graph.nodes) if node.target is tag_activation_checkpoint)
        _replace(node, tx.output.nn_modules[node.args[0].target], tx.fake_mode)
        return result

    return patched(CheckpointHigherOrderVariable, "call_function", capture)


def refuse_repeats(module: fx.GraphModule) -> None:
    """For a capture that changes Python state, which an eager checkpoint may change a second time."""
    if any(node.target is recomputed for node in module.graph.nodes):
        raise NotImplementedError(CHECKPOINTS)


def _replace(node: fx.Node, function: fx.GraphModule, fake_mode: Any) -> None:
    values: list[Any] = list(fx.map_arg(node.args[1:], lambda source: source.meta["example_value"]))
    observer = Observer()
    with fake_mode, torch.no_grad(), Rewriting([observer]):
        function(*values)
    effects = observer.effects(values)
    if effects.changed or effects.draws or not all(value.is_cpu for value in values if isinstance(value, Tensor)):
        raise NotImplementedError(CHECKPOINTS)
    fresh = [isinstance(value, Tensor) and not isinstance(value, nn.Parameter) for value in values]
    node.target, node.args, node.kwargs = recomputed, (node.args[0], fresh, *node.args[1:]), {}


def recomputed(function: fx.GraphModule, fresh: list[bool], *values: Any) -> Any:
    """`fresh` marks the values that are not weights."""
    if not any(internals.is_being_traced(value) for value in values if isinstance(value, Tensor)):
        return checkpoint(function, *values, use_reentrant=False)
    return _Recomputed.apply(function, fresh, *values)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: fx.GraphModule, fresh: list[bool], *values: Any) -> tuple[Any, ...]:
        context.set_materialize_grads(False)
        context.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        context.given = function, fresh, [None if isinstance(value, Tensor) else value for value in values]
        _, results = _with_gradients(function, values, context.needs_input_grad[2:])
        outputs = [result.detach() if isinstance(result, Tensor) else result for result in results]
        context.mark_non_differentiable(
            *(
                output
                for output, result in zip(outputs, results)
                if isinstance(result, Tensor) and not result.requires_grad
            )
        )
        tensors = [value for value in (*values, *outputs) if isinstance(value, Tensor)]
        users = collections.Counter(map(memory_of, tensors))
        context.views = [(tensor.detach(), edits(tensor)) for tensor in tensors if users[memory_of(tensor)] > 1]
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a checkpoint's backward pass is not differentiated in a graph")
        if any(edits(view) != before for view, before in context.views):
            raise NotImplementedError("a checkpoint's output is edited, and another is a view of it")
        (function, fresh, others), wanted = context.given, context.needs_input_grad[2:]
        arrived = {at: grad for at, grad in enumerate(grads) if grad is not None}
        if not arrived:
            return (None,) * (2 + len(wanted))
        saved = zip(context.saved_tensors, fresh, others)
        values = [_after(x, list(arrived.values())) if new else other if x is None else x for x, new, other in saved]
        leaves, results = _with_gradients(function, values, wanted)
        trained = [leaf for leaf, needed in zip(leaves, wanted) if needed]
        found = iter(
            torch.autograd.grad([results[at] for at in arrived], trained, list(arrived.values()), allow_unused=True)
        )
        return None, None, *(next(found) if needed else None for needed in wanted)


def _with_gradients(function: fx.GraphModule, values: Sequence[Any], wanted: Sequence[bool]) -> tuple[list[Any], Any]:
    leaves = [x.detach().requires_grad_(needed) if isinstance(x, Tensor) else x for x, needed in zip(values, wanted)]
    with torch.enable_grad():
        return leaves, function(*leaves)


# Without it the compiler would merge the second pass with the first, or run it before backward has reached it.
_after = define("after", "(Tensor tensor, Tensor[] earlier) -> Tensor", lambda tensor, earlier: tensor.clone())
