"""A CUDA driver that describes an H100 and runs no kernels, and the counts of what is asked of it."""

import contextlib
import ctypes
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEEDS_VALUES = Path(__file__).with_name("needs_values.txt")  # the contract suite's tests that cannot run on it
IS_LOADED = hasattr(ctypes.pythonapi, "null_cuda_counts")
# A launch is a kernel, a library call, a memset or a copy within the device. What a capture records is not counted.
COUNTED = ("launches", "waits", "uploads", "downloads", "graph_launches")


@contextlib.contextmanager
def counting():
    """The counts of all threads, filled in when the block ends."""
    totals = (ctypes.c_int64 * len(COUNTED)).in_dll(ctypes.pythonapi, "null_cuda_counts")
    counts, before = types.SimpleNamespace(), list(totals)
    yield counts
    vars(counts).update({name: end - start for name, start, end in zip(COUNTED, before, totals)})
