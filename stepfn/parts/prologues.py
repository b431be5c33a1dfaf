"""Most optimizers call their closure once, before they do anything else, and so need no batch to be kept for it."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from typing import Any

from torch.optim import Optimizer

from .peculiar import inner_optimizers

HARMLESS = re.compile(r"enable_grad|no_grad|set_grad_enabled|hasattr|get|_\w+_graph_capture_health_check")
REPEATING = (ast.For, ast.While, ast.Lambda, ast.FunctionDef, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)


def only_reads_its_closure(optimizer: Optimizer) -> bool:
    """Whether a third party's `step` takes a closure, and its source and any inner optimizer's show that much."""
    kind: Any = type(optimizer)
    if not takes_a_closure(kind):
        return False
    inner: list[Any] = list(map(type, inner_optimizers(optimizer).values()))
    return all(map(_is_plain, (kind, *inner)))


@functools.lru_cache(maxsize=None)
def takes_a_closure(kind: Any) -> bool:
    """torch's own do without, LBFGS aside."""
    is_torchs = inspect.unwrap(kind.step).__module__.startswith("torch.optim.")
    return not is_torchs and "closure" in inspect.signature(kind.step).parameters


@functools.lru_cache(maxsize=None)
def _is_plain(kind: type) -> bool:
    steps = [inspect.unwrap(vars(base)["step"]) for base in kind.__mro__ if "step" in vars(base)]
    ours = [step for step in steps if not step.__module__.startswith("torch.optim.")]
    return all(base.__name__ != "LBFGS" for base in kind.__mro__) and all(map(_calls_it_first, ours))


def _calls_it_first(step: Any) -> bool:
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(step))).body
    except (OSError, SyntaxError, TypeError):
        return False
    body = ast.Module(function.body, [])  # type: ignore[attr-defined]
    nodes = list(ast.walk(body))
    tests = {id(node.left) for node in nodes if isinstance(node, ast.Compare)}
    tests |= {id(node.test) for node in nodes if isinstance(node, (ast.If, ast.IfExp))}
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == "closure" and id(node) not in tests]
    if len(uses) != 1:
        return not uses
    (use,) = uses
    in_errors = {id(inner) for node in nodes if isinstance(node, ast.Raise) for inner in ast.walk(node)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and id(node) not in in_errors]
    own = [call for call in calls if call.func is use or (_name(call) == "step" and _passes(call, use))]
    if not own:
        return False
    earlier = [call for call in calls if call.lineno < own[0].lineno and not HARMLESS.fullmatch(_name(call))]
    loops = [node for node in nodes if isinstance(node, REPEATING) and node.lineno <= use.lineno]
    edits = [node for node in nodes if isinstance(node, ast.AugAssign) and node.lineno < use.lineno]
    return not (earlier or loops or edits)


def _passes(call: ast.Call, use: ast.Name) -> bool:
    return use in call.args or any(keyword.value is use for keyword in call.keywords)


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))
