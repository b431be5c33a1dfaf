"""All that a recording asks of CUDA itself."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

# A graph's memory is lost to all other work, such as a check or an eval step, so it may be this share of what is left.
MOST_OF_FREE_MEMORY = 0.25


class Capturer:
    """Its graphs share their memory, so a replay's results must be copied before the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes = 0

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._device.index)

    def capture(self, function: Callable[[], Any], sibling: Any) -> tuple[Any, Any]:
        """A graph of what `function` launches, none of which runs, and its result. `sibling` is any live graph."""
        before, graph = torch.cuda.memory_reserved(self._device), torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
        # `torch.cuda.graph` would also empty the allocator's cache, and wait for the device.
        usual, side = torch.cuda.current_stream(self._device), _side_stream(self._device, self.stream())
        side.wait_stream(usual)  # a capture begins by resetting the random offset, which a replay may still be reading
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(side):
                graph.capture_begin(pool, capture_error_mode="relaxed")  # a loader's thread may pin memory meanwhile
                try:
                    result = function()
                finally:
                    self._end(graph, pool)
        finally:
            usual.wait_stream(side)
        reserved = torch.cuda.memory_reserved(self._device)
        self._bytes = max(reserved - before, 0) + (0 if sibling is None else self._bytes)
        cached = reserved - torch.cuda.memory_allocated(self._device) - self._bytes
        if self._bytes > MOST_OF_FREE_MEMORY * (torch.cuda.mem_get_info(self._device)[0] + cached):
            raise MemoryError(f"they would keep {self._bytes / 1e9:.1f} GB, which other work may need")
        return graph, result

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_end()
            except Exception:
                # torch leaves its allocator and its generator in the capture, and every later draw would raise.
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, pool)
                    torch._C._cuda_releasePool(self._device.index, pool)
                empty = torch.cuda.CUDAGraph()
                empty.capture_begin(capture_error_mode="relaxed")
                empty.capture_end()
                raise


@functools.cache
def _side_stream(device: torch.device, replayed_on: int) -> torch.cuda.Stream:
    """cuBLAS has a workspace for each stream, which graphs may share only if they run one after another."""
    return torch.cuda.Stream(device)
