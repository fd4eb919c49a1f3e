"""Captures calls in a CUDA graph, and leaves PyTorch usable when a capture fails."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor


class Graph(NamedTuple):
    replay: Callable[[], None]
    outputs: list[Tensor]  # each replay writes them anew


def capture(launch: Callable[[], list[Tensor]]) -> Graph:
    """`torch.cuda.graph` would stay on its own stream after a failed capture, and hide the first error."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with _no_collection(), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool)
        try:
            outputs = launch()
            graph.capture_end()
        except Exception:
            _abandon(graph, pool)
            raise
    return Graph(graph.replay, outputs)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a dead graph or kernel calls the driver, which can break the capture under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _abandon(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """Takes the stream, then the allocator, out of capture. Each step raises if it was already done."""
    with suppress(RuntimeError):
        graph.capture_end()
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
