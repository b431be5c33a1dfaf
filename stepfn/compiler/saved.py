"""Finished programs on disk, so that a later process need not trace them again."""

import dataclasses
import hashlib
import io
import operator
import pickle
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch._inductor import config as inductor_config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir

from ..parts.backend import Compiled, GraphCompiler, Pending
from ..parts.report import logger

Facts = TypeVar("Facts")


class Code(NamedTuple):
    """What Inductor has generated for a graph, and what loading it needs."""

    source: str
    constants: dict[str, Any]
    leading: list[torch.Tensor]  # arguments before the caller's
    twins: list[tuple[str, bool, bool]]
    instructions: str  # the loops take the length of a vector for granted
    private: Collection[int]
    straight: bool


@dataclasses.dataclass(frozen=True)
class Started:
    """A compile whose kernels may still be building. It has `code` if that runs without anything around it."""

    finish: Pending
    code: Code | None

    def __call__(self) -> Compiled:
        return self.finish()


def saved_or_built(
    compiler: GraphCompiler | None,
    ingredients: Any,
    values: Sequence[Any],
    build: Callable[[], tuple[Facts, list[Pending]]],
) -> tuple[Facts, list[Pending]]:
    """The result of `build`, from disk if it is there. Any trouble with the disk only means building it.

    Args:
        compiler: `None` if `build` generates no code.
        ingredients: All that `build` depends on, besides the compiler, torch's settings and `values`.
        values: The arguments that it traces with.
    """
    path = None
    try:
        path = _path(compiler, ingredients, values)
        if path is not None and path.exists():
            facts, codes = _read(path)
            return facts, [compiler.reload(code) for code in codes]  # type: ignore[union-attr]
    except Exception as error:
        logger.debug("No saved program is used: %r", error)
    facts, pending = build()
    codes = [item.code if isinstance(item, Started) else None for item in pending]
    try:
        if path is not None and all(codes):
            _write(path, (facts, codes))
    except Exception as error:
        logger.debug("A program is not saved: %r", error)
    return facts, pending


def _path(compiler: GraphCompiler | None, ingredients: Any, values: Sequence[Any]) -> Path | None:
    switched_off = torch.compiler.config.force_disable_caches or not inductor_config.fx_graph_cache
    if switched_off or (compiler is not None and compiler.device.type != "cpu"):
        return None
    from .keys import key_of  # if its private names have moved, programs are only not saved

    # With each method's code, in case one has been replaced.
    return Path(cache_dir(), "stepfn", key_of((type(compiler).__mro__, ingredients), values))


def _read(path: Path) -> Any:
    digest, _, data = path.read_bytes().partition(b"\n")
    if digest != _digest(path, data):
        raise ValueError(f"{path} is damaged")
    return pickle.loads(data)


def _write(path: Path, entry: Any) -> None:
    _Pickler(buffer := io.BytesIO()).dump(entry)
    data = buffer.getvalue()
    write_atomic(str(path), b"\n".join((_digest(path, data), data)), make_dirs=True)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """torch would trace a graph again to load it, and so turn a random draw into a constant."""
        if isinstance(item, torch._ops.OpOverload):
            return _operation, (str(item),)
        if not isinstance(item, fx.GraphModule):
            return NotImplemented
        nodes = list(item.graph.nodes)
        constants = {node.target: getattr(item, node.target) for node in nodes if node.op == "get_attr"}
        operands = [fx.map_arg((node.args, node.kwargs), lambda source: _Name(source.name)) for node in nodes]
        return _graph, (constants, [(node.op, node.target, node.name, *given) for node, given in zip(nodes, operands)])


class _Name(str):
    pass


def _operation(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _graph(constants: dict[str, Any], lines: list[Any]) -> fx.GraphModule:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for op, target, name, *given in lines:
        operands: Any = fx.node.map_aggregate(given, lambda item: nodes[item] if isinstance(item, _Name) else item)
        nodes[name] = graph.create_node(op, target, operands[0], operands[1], name)
    return fx.GraphModule(constants, graph)


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).hexdigest().encode()
