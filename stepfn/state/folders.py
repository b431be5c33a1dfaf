"""Folders of `torch.distributed.checkpoint`, saved atomically and loaded without running code.

A save writes its shards to a new subfolder, and then replaces the one file that says where the shards are.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import pickle
import re
import shutil
import uuid
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Iterator

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ..core.errors import StepError, first_line
from ..distributed.collectives import in_step
from .files import sync_folder, write_atomically

INDEX = ".metadata"
SHARDS = re.compile(r"shards-[0-9a-f]{32}|__\d+_\d+\.distcp")  # a save of this module's, or a file of torch's

RECORDS = [kind for kind in vars(records).values() if isinstance(kind, type) and kind.__module__ == records.__name__]
ALLOWED: dict[tuple[str, str], Any] = {
    **{(kind.__module__, kind.__name__): kind for kind in (*RECORDS, _StorageInfo, torch.Size)},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{
        (module, f"{kind}Path"): PurePosixPath
        for module in ("pathlib", "pathlib._local")
        for kind in ("Posix", "Windows", "PurePosix")
    },
    ("torch.serialization", "_get_layout"): torch.serialization._get_layout,
}


def save_folder(state: dict[str, Any], folder: Path) -> None:
    names = [f"shards-{uuid.uuid4().hex}"]
    if dist.is_initialized():
        with in_step():
            dist.broadcast_object_list(names, src=0)
    writer = _Writer(folder / names[0])
    try:
        with _explained(f"Saving to {folder} failed, and an earlier save there is whole"):
            dcp.save(state, storage_writer=writer, planner=_SavePlanner())  # type: ignore[attr-defined]
    except StepError:
        if not (dist.is_initialized() and dist.get_rank()) and not writer.has_committed:
            shutil.rmtree(writer.path, ignore_errors=True)
        raise


def load_folder(state: dict[str, Any], folder: Path) -> None:
    try:
        index = _read_index(folder)
    except Exception as error:
        raise StepError(f"{folder} holds no distributed checkpoint that is safe to load: {error}") from error
    with _explained(f"Loading {folder} failed"):
        dcp.load(state, storage_reader=_Reader(folder, index), planner=_LoadPlanner())  # type: ignore[attr-defined]


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        rank, (cause, _) = min(error.failures.items())
        raise StepError(f"{what}. On rank {rank}: {first_line(cause)}") from error


class _Writer(dcp.FileSystemWriter):  # type: ignore[name-defined,misc]
    has_committed = False

    def finish(self, metadata: Any, results: Any) -> None:
        """One rank runs this, once all have written."""
        super().finish(metadata, results)
        shards = Path(self.path)
        sync_folder(shards)
        sync_folder(shards.parent)
        index = _read_index(shards)
        index.storage_data = {
            key: dataclasses.replace(place, relative_path=f"{shards.name}/{place.relative_path}")
            for key, place in index.storage_data.items()
        }
        self.has_committed = True  # from here on the index may name these shards
        write_atomically(shards.parent / INDEX, partial(pickle.dump, index))
        for old in shards.parent.iterdir():
            if SHARDS.fullmatch(old.name) and old != shards:
                shutil.rmtree(old, ignore_errors=True) if old.is_dir() else old.unlink()


def _read_index(folder: Path) -> Any:
    with (folder / INDEX).open("rb") as file:
        return _Index(file).load()


class _Index(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED:
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}")
        return ALLOWED[module, name]


class _Reader(dcp.FileSystemReader):  # type: ignore[name-defined,misc]
    def __init__(self, folder: Path, index: Any) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._index


class _SavePlanner(dcp.DefaultSavePlanner):  # type: ignore[name-defined,misc]
    def transform_object(self, write_item: Any, value: Any) -> Any:
        """What a safe load would refuse must not replace a save that it takes."""
        data = super().transform_object(write_item, value)
        if isinstance(data, io.BytesIO):
            try:
                torch.load(io.BytesIO(data.getvalue()), weights_only=True)
            except pickle.UnpicklingError as error:
                raise TypeError(f"{write_item.index.fqn!r} could not be loaded safely; use plain numbers") from error
        return data


class _LoadPlanner(dcp.DefaultLoadPlanner):  # type: ignore[name-defined,misc]
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        place = self.mappings[read_item.dest_index.fqn]
        set_element(self.original_state_dict, place, torch.load(value, weights_only=True))
