"""Finished programs on disk, so that a later process need not trace them again."""

import dataclasses
import hashlib
import pickle
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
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
    compiler: GraphCompiler, ingredients: Any, values: Sequence[Any], build: Callable[[], tuple[Facts, list[Pending]]]
) -> tuple[Facts, list[Pending]]:
    """The result of `build`, from disk if it is there. Any trouble with the disk only means building it.

    Args:
        ingredients: All that `build` depends on, besides the compiler, torch's settings and `values`.
        values: The arguments that it traces with.
    """
    path = None
    try:
        path = _path(compiler, ingredients, values)
        if path is not None and path.exists():
            facts, codes = _read(path)
            return facts, list(map(compiler.reload, codes))  # type: ignore[attr-defined]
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


def _path(compiler: GraphCompiler, ingredients: Any, values: Sequence[Any]) -> Path | None:
    switched_off = torch.compiler.config.force_disable_caches or not inductor_config.fx_graph_cache
    if switched_off or compiler.device.type != "cpu":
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
    data = pickle.dumps(entry)
    write_atomic(str(path), b"\n".join((_digest(path, data), data)), make_dirs=True)


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).hexdigest().encode()
