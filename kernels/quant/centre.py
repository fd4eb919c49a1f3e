"""Finds K's centre: a CTA for each sequence and KV head.

Softmax is blind to any vector that all keys share, so the mean of a sample serves as well as the true one.
It costs no pass over K, and its sum has a fixed order.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import (
    divide,
    global_array,
    jit,
    load_global,
    load_shared,
    registers,
    start_after_previous_kernel,
    store_shared,
    warp,
)
from flash3.kernels.hopper.fragment import unpack
from flash3.kernels.hopper.tma import Box
from flash3.kernels.quant.format import CENTRE_SAMPLES
from flash3.kernels.quant.layout import CENTRE_COLUMNS, Addresses, Call, Geometry

WARPS = CENTRE_COLUMNS // 32  # a lane sums 8 columns of its warp's rows; then a thread finishes one column
IN_FLIGHT = 16
SCRATCH_BYTES = WARPS * CENTRE_COLUMNS * 4


@dataclass(frozen=True)
class Centre:
    dtype: str

    @jit
    def launch(self, geometry: Geometry, at: Addresses, stream: CUstream) -> None:
        grid = [geometry.batch * geometry.k.heads]
        kernel = self.flash3_centre(Call(geometry, at))
        kernel.launch(grid=grid, block=[32 * WARPS], smem=SCRATCH_BYTES, stream=stream, use_pdl=True)

    @cute.kernel
    def flash3_centre(self, call: Call) -> None:
        partials = Arena(SCRATCH_BYTES).take(SCRATCH_BYTES)
        start_after_previous_kernel()
        index, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        sequence, head = divide(index, call.geometry.k.heads)
        span = call.keys.span(sequence)
        samples = cutlass.min(span.used, CENTRE_SAMPLES)
        sums = registers(8, Float32, 0.0)
        for first in cutlass.range(warp(), samples, WARPS * IN_FLIGHT, unroll=1):
            self._add(sums, call, Box(sequence, span.start, head, span.start + span.used), first)
        for i in cutlass.range_constexpr(8):
            store_shared(partials + 4 * (8 * column + i), [sums[i]])
        cute.arch.sync_threads()
        total = Float32(0.0)
        for i in cutlass.range_constexpr(WARPS):
            total += load_shared(partials + 4 * (i * CENTRE_COLUMNS + column), [Float32])[0]
        global_array(call.centre(sequence, head), Float32)[column] = total / Float32(cutlass.max(samples, 1))

    def _add(self, sums: cute.Tensor, call: Call, box: Box, first: Int32) -> None:
        layout, column, used = call.geometry.k, 8 * cute.arch.lane_idx(), box.end - box.row
        rows = []
        for sample in (first + WARPS * i for i in range(IN_FLIGHT)):
            row = Int32(Int64(sample) * Int64(cutlass.max(used, CENTRE_SAMPLES)) // CENTRE_SAMPLES)
            address = call.at.k + layout.offset(box._replace(row=box.row + row)) + Int64(2 * column)
            rows.append(load_global(address, 4, (row < used) & (column < layout.columns)))
        for words in rows:
            for i, value in enumerate(unpack(words, self.dtype)):
                sums[i] += value
