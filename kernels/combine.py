"""Merges partial results in one pass over memory. A thread takes 8 columns of one row of one head."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.hopper.dsl import divide, jit, load_or, select, start_after_previous_kernel
from flash3.kernels.hopper.tma import Box, Layout
from flash3.kernels.quant.casts import read_floats, write_floats
from flash3.kernels.sequence import RowLayout, RowValues
from flash3.kernels.softmax import Merger, Part

THREADS = 256
IN_FLIGHT = 4  # parts


class Geometry(NamedTuple):
    part: Layout
    out: Layout
    lse: RowLayout  # of the result and of a part
    part_stride: Int64  # in bytes
    lse_stride: Int64
    parts: Int32
    threads: Int32


@dataclass(frozen=True)
class Combine:
    dtype: str

    @jit
    def launch(
        self, geometry: Geometry, outs: Int64, lses: Int64, out: Int64, lse: Int64, stream: CUstream
    ) -> None:
        kernel = self.flash3_combine(geometry, outs, lses, out, lse)
        kernel.launch(
            grid=[(geometry.threads + THREADS - 1) // THREADS], block=[THREADS], stream=stream, use_pdl=True
        )

    @cute.kernel
    def flash3_combine(self, geometry: Geometry, outs: Int64, lses: Int64, out: Int64, lse: Int64) -> None:
        start_after_previous_kernel()
        index, layout = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0], geometry.out
        if index < geometry.threads:
            rest, chunk = divide(index, layout.columns >> 3)
            rest, head = divide(rest, layout.heads)
            box, merger = Box(*divide(rest, layout.rows), head, layout.rows), Merger.create(8)
            row, row_lse = outs + geometry.part.offset(box), RowValues(lses, geometry.lse).locate(box)
            for first in cutlass.range(0, geometry.parts, IN_FLIGHT, unroll=1):
                merger.add(self._read(geometry, row, row_lse, 8 * chunk, first))
            values, total = merger.finish()
            write_floats(out + layout.offset(box), 8 * chunk, self.dtype, values)
            RowValues(lse, geometry.lse).store(box, total, chunk == 0)

    def _read(self, geometry: Geometry, row: Int64, lse: Int64, column: Int32, first: Int32) -> list[Part]:
        parts = [
            (
                read_floats(
                    row + geometry.part_stride * Int64(part), column, self.dtype, 8, part < geometry.parts
                ),
                load_or(lse + geometry.lse_stride * Int64(part), Float32(-math.inf), part < geometry.parts),
            )
            for part in (first + i for i in range(IN_FLIGHT))
        ]
        return [Part([select(lse == -math.inf, 0.0, x) for x in values], lse) for values, lse in parts]
