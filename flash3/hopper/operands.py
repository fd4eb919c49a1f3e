"""Tensors as the kernels take them: an address, and a layout that TMA can walk."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import torch
from torch import Tensor

from flash3.hopper.counters import counters
from flash3.kernels.hopper.tma import Layout
from flash3.kernels.sequence import RowLayout
from flash3.problem import Problem

ALIGNMENT = 16  # bytes, for TMA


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
    return _layout(x.shape, x.stride(), x.itemsize, x.itemsize)


def tile_layout(x: Tensor) -> Layout:
    """Tiles count 16-bit columns, whatever the operand's type."""
    return _layout(x.shape, x.stride(), x.itemsize, 2)


@lru_cache(maxsize=256)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, column_bytes: int) -> Layout:
    steps = [stride * itemsize if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    rows, heads, columns = shape[-3:]
    return Layout(rows, heads, columns * itemsize // column_bytes, *(0, *steps[:-1])[-3:])


def row_layout(problem: Problem) -> RowLayout:
    return RowLayout(0 if problem.packed_q else problem.heads * problem.rows_q, problem.rows_q)


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def launching(device: torch.device, launch: Callable[..., None], *arguments: object) -> None:
    """Calls launch(*arguments, counters, stream) with the device current. `torch.cuda.device` costs more."""
    index = device.index
    previous = torch._C._cuda_exchangeDevice(index)
    try:
        stream = torch._C._cuda_getCurrentRawStream(index)
        held = counters(index, stream)
        launch(*arguments, held.data_ptr(), stream)
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)
