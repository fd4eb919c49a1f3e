"""The small launches at the two ends of a backward pass. Unlike PyTorch's, they overlap their neighbours."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flash3.kernels.backward.handover import PENDING
from flash3.kernels.hopper.dsl import jit, registers, select, start_after_previous_kernel, store_global
from flash3.kernels.quant.casts import read_floats, write_floats
from flash3.kernels.schedule import WARP

VECTOR = 8  # columns that a thread sums
THREADS = 256
IN_FLIGHT = 4  # parts


@dataclass(frozen=True)
class Pending:
    """Readies the handover's buffer."""

    @jit
    def launch(self, address: Int64, deltas: Int64, size: Int64, ctas: Int32, stream: CUstream) -> None:
        """The sizes of the deltas and of the whole are in bytes, and multiples of 16."""
        self.flash3_pending(address, deltas, size).launch(
            grid=[ctas], block=[WARP], stream=stream, use_pdl=True
        )

    @cute.kernel
    def flash3_pending(self, address: Int64, deltas: Int64, size: Int64) -> None:
        start_after_previous_kernel()
        offset = Int64(16 * (cute.arch.block_idx()[0] * WARP + cute.arch.lane_idx()))
        while offset < size:
            store_global(address + offset, [select(offset < deltas, PENDING, 0)] * 4, Boolean(True))
            offset += Int64(16 * WARP * cute.arch.grid_dim()[0])


class Summands(NamedTuple):
    """From contiguous (row, part, column) to contiguous (row, column)."""

    source: Int64
    target: Int64
    columns: Int32


@dataclass(frozen=True)
class PartSum:
    """Sums the parts of dK, and of dV, in float32 and in order."""

    dtype: str

    @jit
    def launch(self, dk: Summands, dv: Summands, rows: Int32, parts: Int32, stream: CUstream) -> None:
        vectors = rows * (cutlass.max(dk.columns, dv.columns) // VECTOR)
        kernel = self.flash3_part_sum(dk, dv, rows, parts)
        kernel.launch(grid=[(vectors + THREADS - 1) // THREADS], block=[THREADS], stream=stream, use_pdl=True)

    @cute.kernel
    def flash3_part_sum(self, dk: Summands, dv: Summands, rows: Int32, parts: Int32) -> None:
        start_after_previous_kernel()
        self._sum(dk, rows, parts)
        self._sum(dv, rows, parts)

    @jit
    def _sum(self, x: Summands, rows: Int32, parts: Int32) -> None:
        first = VECTOR * (cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0])
        row, total = first // x.columns, registers(VECTOR, Float32, 0)
        if row < rows:
            for part in cutlass.range(0, parts, IN_FLIGHT, unroll=1):
                self._add(
                    total, x.source, first + (row * (parts - 1) + part) * x.columns, x.columns, parts - part
                )
            write_floats(x.target, first, self.dtype, [total[i] for i in range(VECTOR)])

    def _add(self, total: cute.Tensor, source: Int64, first: Int32, stride: Int32, left: Int32) -> None:
        loaded = [
            read_floats(source, first + i * stride, self.dtype, VECTOR, i < left) for i in range(IN_FLIGHT)
        ]
        for i, values in enumerate(zip(*loaded, strict=True)):
            total[i] = sum(values, total[i])
