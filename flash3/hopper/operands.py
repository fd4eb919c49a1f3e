"""Tensors as the kernels take them: an address, and a layout that TMA can walk."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from flash3.kernels.hopper.tma import Layout
from flash3.kernels.sequence import RowLayout
from flash3.problem import Problem

ALIGNMENT = 16  # bytes, for TMA

_counters: dict[tuple[int, int], Tensor] = {}


def is_walkable(x: Tensor) -> bool:
    *outer, (columns, step) = zip(x.shape, x.stride(), strict=True)
    unit = ALIGNMENT // x.itemsize
    aligned = all(size == 1 or stride % unit == 0 for size, stride in outer)
    return aligned and step == 1 and columns % unit == 0 and x.data_ptr() % ALIGNMENT == 0


def walkable(x: Tensor) -> Tensor:
    """The tensor itself if TMA can walk it, or else a copy with the head dim padded by zeros."""
    if is_walkable(x):
        return x
    copy = blank(x, x.shape, zeros=x.shape[-1] * x.itemsize % ALIGNMENT != 0)
    copy[..., : x.shape[-1]] = x
    return copy


def blank(like: Tensor, shape: tuple[int, ...], zeros: bool = False) -> Tensor:
    padded = (*shape[:-1], shape[-1] + -shape[-1] % (ALIGNMENT // like.itemsize))
    return like.new_zeros(padded) if zeros else like.new_empty(padded)


def trimmed(x: Tensor, like: Tensor) -> Tensor:
    """Undoes the padding of `blank`."""
    return x if x.shape == like.shape else x[..., : like.shape[-1]].contiguous()


def layout(x: Tensor) -> Layout:
    strides = [
        stride * x.itemsize if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)
    ]
    return Layout(*x.shape[-3:], *(0, *strides[:-1])[-3:])


def row_layout(problem: Problem) -> RowLayout:
    return RowLayout(0 if problem.packed_q else problem.heads * problem.rows_q, problem.rows_q)


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def launching(device: torch.device, launch: Callable[..., None], *arguments: object) -> None:
    """Calls launch(*arguments, counter, stream) with the device current. `torch.cuda.device` costs more."""
    previous = torch._C._cuda_exchangeDevice(device.index)
    try:
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        counter = _ticket_counter(device, stream)
        launch(*arguments, counter.data_ptr(), stream)
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)


def _ticket_counter(device: torch.device, stream: int) -> Tensor:
    """The scheduler's counter, which each launch leaves at zero, and which launches that may overlap must
    not share. Those on one stream do not overlap. A graph can be replayed on any stream, so it gets its own.
    """
    if torch._C._cuda_isCurrentStreamCapturing():  # which also gives a new thread its CUDA context
        return torch.zeros(1, dtype=torch.int32, device=device)
    counter = _counters.get((device.index, stream))
    if counter is None:
        # This thread's allocations may be going to a private pool that allows nothing to outlive the call,
        # as when torch.compile warms a CUDA graph up.
        with ThreadPoolExecutor(1) as other_thread:
            counter = other_thread.submit(_zero, torch.cuda.current_stream(device)).result()
        _counters[device.index, stream] = counter
    return counter


def _zero(stream: torch.cuda.Stream) -> Tensor:
    with torch.cuda.stream(stream):
        return torch.zeros(1, dtype=torch.int32, device=stream.device)
