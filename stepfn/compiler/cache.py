"""Mending Inductor's cache on disk, which a kill, a full disk or a cleaner of temporary files can damage."""

import contextlib
import functools
import struct
from pathlib import Path
from typing import Any

from torch._inductor import codecache
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.utils._filelock import FileLock

ELF_64 = b"\x7fELF\x02\x01"
HEADER = struct.Struct("<40xQ10xHH2x")  # where the table of sections starts, an entry's size, and how many there are


def drop_truncated_libraries() -> None:
    """Inductor takes any file of the right name for a finished library, and loading half of one kills the process."""
    _sweep(cache_dir())


def forget_files() -> None:
    """Inductor remembers the headers that it has precompiled and the builds that it has begun, though they be gone."""
    _sweep.cache_clear()
    drop_truncated_libraries()
    codecache._precompile_header.cache_clear()
    codecache.CppPythonBindingsCodeCache.cache.clear()
    codecache.PyCodeCache.cache_clear()


def load_source(source: str, constants: dict[str, Any]) -> Any:
    """The function that generated Python defines. Inductor takes any file of the right name for this text."""
    key, path = codecache.PyCodeCache.write(source)
    if Path(path).read_bytes() != source.encode():
        codecache.write_atomic(path, source.encode())
    return codecache.PyCodeCache.load_by_key_path(key, path, attrs=constants).call


@functools.cache
def _sweep(folder: str) -> None:
    for library in Path(folder).glob("*/*.so"):
        with contextlib.suppress(OSError):  # it has just gone, or another process is still building it
            if _is_truncated(library):
                with FileLock(Path(codecache.get_lock_dir(), f"{library.name.partition('.')[0]}.lock"), timeout=0):
                    if _is_truncated(library):
                        library.unlink()


def _is_truncated(library: Path) -> bool:
    with library.open("rb") as file:
        header = file.read(HEADER.size)
    if len(header) < HEADER.size or not any(header):  # the linker writes it last
        return True
    start, size, count = HEADER.unpack(header)
    return header.startswith(ELF_64) and library.stat().st_size < start + size * count
