"""Tracing: the torch calls of one `forward` are recorded and later replayed, so its Python never runs again."""

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from .machine import Error

MARKERS = {
    "identity_loss",
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "kl_div",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}


def identity_loss(x, reduction):
    assert reduction in ("sum", "mean", "none"), "Unsupported reduction"
    if has_torch_function((x,)):
        return handle_torch_function(identity_loss, (x,), x, reduction)
    return x.clone() if reduction == "none" else getattr(x, reduction)()


def mapped(change, tree):
    """PopTorch looks for tensors in dicts, lists and tuples, and nowhere else."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {key: mapped(change, value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)) and not isinstance(tree, torch.Size):
        items = [mapped(change, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def flat(tree):
    found = []
    mapped(found.append, tree)
    return found


class Tape(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.constants = {}
        self.marked = {}
        self.markers_behind = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in READS:
            raise Error(f"{name} cannot read a tensor while the model is traced")
        if name in ("cross_entropy", "nll_loss") and kwargs.get("weight") is not None:
            raise Error("Parameter 'weight' is unsupported")
        for tensor in flat((args, kwargs)):
            if id(tensor) not in self.markers_behind and id(tensor) not in self.constants:
                self.constants[id(tensor)] = (tensor, tensor.detach().clone())
        result = func(*args, **kwargs)
        if flat(result) or name == "__setitem__":
            self.calls.append((func, args, kwargs, flat(result), torch.is_grad_enabled()))
            behind = self._markers_behind((args, kwargs))
            if name in MARKERS:
                self.marked[id(result)] = (result, behind)
                behind = behind | {id(result)}
            self.markers_behind.update({id(tensor): behind for tensor in flat(result)})
        return result

    def final_loss(self, outputs):
        """The one marker that reaches an output and feeds no other. What is returned does not decide it."""
        live = self._markers_behind(outputs)
        final = live.difference(*(self.marked[marker][1] for marker in live))
        if len(final) != 1:
            raise Error("Multiple independent losses found" if final else "Couldn't find a loss in the graph")
        loss = self.marked[next(iter(final))][0]
        if loss.numel() != 1:
            raise Error("The final loss must have one element")
        return loss

    def replay(self, bindings):
        """`bindings` pairs traced tensors with their values. Returns a function from traced results to theirs."""
        values = {key: value.clone() for key, (_, value) in self.constants.items()}
        values.update({id(traced): value for traced, value in bindings})

        def look_up(tree):
            return mapped(lambda tensor: values.get(id(tensor), tensor), tree)

        for func, args, kwargs, results, grad_enabled in self.calls:
            with torch.set_grad_enabled(grad_enabled):
                values.update(zip(map(id, results), flat(func(*look_up(args), **look_up(kwargs)))))
        return look_up

    def _markers_behind(self, tree):
        return frozenset().union(*(self.markers_behind.get(id(tensor), ()) for tensor in flat(tree)))
