"""Eager backward, and lending gradients to `.grad`.

Between calls a step keeps its gradients to itself and every `.grad` is `None`. So a stray `zero_grad`, a second step
or a backward that fails halfway cannot reach them.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Dict, Iterable, Iterator

import optree
import torch
from torch import Tensor

from .errors import StepError
from .shards import is_sharded

Gradients = Dict[Tensor, Tensor]
# A node of autograd's graph that has these as `takers` may give a leaf's gradient to them, instead of returning it.
Takers = Dict[Tensor, Callable[[Tensor], None]]


def gradients_of(loss: Tensor, params: list[Tensor], scale: Tensor | None) -> Gradients:
    """The gradients of `loss * scale` for those of `params` that it reaches."""
    try:
        with owning_gradients(params):
            backward_into(loss if scale is None else loss * scale, params)
    finally:
        grads = take_gradients(params)
    return _apart(grads)


def _apart(grads: Gradients) -> Gradients:
    """Autograd may give two parameters views of one gradient, which would then be scaled twice."""
    seen = set()
    for param, grad in grads.items():
        if type(grad) is Tensor and grad.layout is torch.strided and grad.device.type != "xla":
            memory = grad.untyped_storage().data_ptr()
            grads[param] = grad.clone() if memory in seen else grad
            seen.add(memory)
    return grads


@contextlib.contextmanager
def owning_gradients(params: list[Tensor]) -> Iterator[None]:
    """Around backward passes, so that no `.grad` is a broadcast, which an edit in place would add up once per element.

    Autograd copies one if its strides show it, and on XLA they never do.
    """
    hooks = []
    for param in params if params and params[0].device.type == "xla" else ():
        trainable = param.requires_grad  # a manual step may unfreeze it
        if trainable or param.is_floating_point():
            hooks.append(param.requires_grad_().register_hook(lambda grad: grad if grad is None else grad.clone()))
            param.requires_grad_(trainable)
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def backward_into(loss: Tensor, params: list[Tensor], whole_graph: bool = False, **keywords: Any) -> None:
    """Backpropagate into the `.grad` of `params`, or of torch's keyword `inputs`, and of nothing else.

    `whole_graph` also runs the nodes that lead to none of `params`, for the sake of their hooks.
    """
    if keywords.get("inputs") is not None:
        loss.backward(**keywords)
        return
    keywords.pop("inputs", None)
    leaves, checkpoints = _walk([loss])
    owned = set(map(id, params))
    ours = [leaf for leaf in leaves if id(leaf) in owned]
    if not ours and not checkpoints:
        raise no_gradient(loss)
    if not (checkpoints or whole_graph):
        loss.backward(inputs=None if len(ours) == len(leaves) else ours, **keywords)
        return
    # A reentrant checkpoint forbids `inputs=`, and shows its leaves only when it is recomputed.
    set_aside: dict[Tensor, Tensor | None] = {}

    def protect(leaves: list[Tensor], checkpoints: list[Any]) -> None:
        for leaf in leaves:
            if id(leaf) not in owned and leaf not in set_aside:
                set_aside[leaf], leaf.grad = leaf.grad, None
        for checkpoint in checkpoints:
            checkpoint.run_function = _observed(checkpoint.run_function, protect)

    protect(leaves, checkpoints)
    try:
        loss.backward(**keywords)
    finally:
        for leaf, grad in set_aside.items():
            leaf.grad = grad


def no_gradient(loss: Tensor) -> StepError:
    if not torch.is_grad_enabled():
        fix = "The step was called under no_grad or inference_mode; use make_eval_step to evaluate."
    elif not loss.requires_grad:
        fix = "Look for `.detach()`, `.item()`, `argmax` or `no_grad` in loss_fn, or unfreeze a parameter."
    else:
        fix = "If the model's parameters were replaced, build a new optimizer and a new step."
    return StepError(f"The loss has no gradient for any parameter of the optimizer. {fix}")


def take_gradients(params: Iterable[Tensor]) -> Gradients:
    taken = {}
    for param in params:
        grad = param.grad
        if grad is not None:
            taken[param], param.grad = grad, None
    return taken


@contextlib.contextmanager
def lent(grads: Gradients, params: list[Tensor]) -> Iterator[None]:
    """Show `grads` in `.grad` for a while. What is there afterwards replaces them, so edits count."""
    for param, grad in grads.items():
        param.grad = grad
    try:
        yield
    finally:
        grads.clear()
        grads.update(take_gradients(params))


@contextlib.contextmanager
def shielded(params: list[Tensor]) -> Iterator[None]:
    """Whatever is added to these parameters' `.grad` meanwhile is dropped."""
    before = take_gradients(params)
    try:
        yield
    finally:
        for param in params:
            param.grad = before.get(param)


@contextlib.contextmanager
def swapped(weights: Gradients) -> Iterator[None]:
    """Give the parameters other values for a while."""
    originals = {param: param.detach().clone() if is_sharded(param) else param.data for param in weights}
    try:
        _put_in_place(weights)
        yield
    finally:
        _put_in_place(originals)


def _put_in_place(weights: Gradients) -> None:
    # Swapping the memory, where adding and subtracting would round and copying would need a third set.
    for param, values in weights.items():
        if is_sharded(param):  # FSDP gathers from the memory that it has always had
            param.detach().copy_(values)
        else:
            param.data = values


def leaves_behind(loss: Tensor) -> list[Tensor]:
    return _walk([loss])[0]


def sole_sources(loss: Tensor) -> dict[Tensor, Any]:
    """For each leaf that gets its whole gradient from one node behind `loss`, that node."""
    sources: dict[Tensor, list[Any]] = {}
    for node in history([loss]):
        for child, _ in node.next_functions:
            if hasattr(child, "variable") and not child.next_functions:
                sources.setdefault(child.variable, []).append(node)
    return {leaf: nodes[0] for leaf, nodes in sources.items() if len(nodes) == 1}


def history(roots: Iterable[Tensor]) -> list[Any]:
    """The nodes of the autograd graph behind `roots`."""
    nodes: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def _walk(roots: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """The leaves and the reentrant checkpoints behind `roots`."""
    nodes = history(roots)
    leaves = [root for root in roots if root.requires_grad and root.is_leaf]
    leaves += [node.variable for node in nodes if hasattr(node, "variable") and not node.next_functions]
    return leaves, [node for node in nodes if hasattr(node, "run_function")]


def _observed(recompute: Callable[..., Any], protect: Callable[[list[Tensor], list[Any]], None]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        outputs = recompute(*inputs)
        results: list[Any] = optree.tree_leaves(outputs)
        leaves, checkpoints = _walk([result for result in results if isinstance(result, Tensor)])
        # The checkpoint reads the gradients of its own inputs from their `.grad`.
        protect([leaf for leaf in leaves if not any(leaf is given for given in inputs)], checkpoints)
        return outputs

    return run
