"""The two passes over memory that go around a sweep with a shared dQ.

The first computes delta and zeroes the workspace; the second turns the workspace into dQ. Each CTA is one
warp, which takes 16 rows at a time.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.backward.layout import Addresses, Call, Geometry
from flash3.kernels.backward.statistics import RowStatistics
from flash3.kernels.backward.workspace import GROUP, SLAB, Workspace
from flash3.kernels.config import Variant
from flash3.kernels.hopper.dsl import jit, load_global, select, start_after_previous_kernel, store_global
from flash3.kernels.hopper.fragment import HALVES, Accumulator, own_row, transpose_matrix
from flash3.kernels.hopper.tma import Box
from flash3.kernels.output import Direct
from flash3.kernels.schedule import Assignment, Schedule
from flash3.kernels.sequence import OwnRows, Sequences, Span
from flash3.kernels.terms import Terms
from flash3.kernels.work import Partition

WARP_ROWS = 16


@dataclass(frozen=True)
class Bookend:
    variant: Variant
    closes: bool

    @jit
    def launch(
        self, geometry: Geometry, partition: Partition, at: Addresses, terms: Terms | None, stream: CUstream
    ) -> None:
        """Takes the arguments of a sweep."""
        kernel = self.flash3_bookend(Call(geometry, partition, at))
        kernel.launch(grid=[partition.ctas], block=[32], stream=stream, use_pdl=True)

    @cute.kernel
    def flash3_bookend(self, call: Call) -> None:
        start_after_previous_kernel()
        order = call.partition.order
        schedule = Schedule.create(order, call.queries, call.at.counter)
        item = schedule.claim()
        while item.valid:
            span = Sequences.span(call.queries, item.sequence)
            first = item.tile * order.tile_rows
            for position in cutlass.range(
                first, cutlass.min(first + order.tile_rows, span.rows), WARP_ROWS, unroll=1
            ):
                (self._convert if self.closes else self._prepare)(call, item, span, position)
            item = schedule.claim()

    def _prepare(self, call: Call, item: Assignment, span: Span, position: Int32) -> None:
        rows, dim_v = OwnRows.unpacked(), self.variant.dim_v
        box = Box(item.sequence, span.start + position, item.unit, span.start + span.used)
        dout = [rows.read(call.at.dout, call.geometry.dout, box, half, dim_v) for half in HALVES]
        RowStatistics.create(call, rows, self.variant.dtype, dim_v).compute(box, lambda: dout)
        for address, inside in self._pieces(call, item, span, position):
            store_global(address, [Int32(0)] * 4, inside)

    def _convert(self, call: Call, item: Assignment, span: Span, position: Int32) -> None:
        pieces = self._pieces(call, item, span, position)
        dq = Accumulator.allocate(self.variant.dim)
        dq.assign([word.bitcast(Float32) for at, inside in pieces for word in load_global(at, 4, inside)])
        dq.scale(call.geometry.scale)
        # The words are 8 x 8 pieces of dQ^T: transposes each, and puts them in a fragment's order.
        words = [transpose_matrix(word) for word in dq.rounded(self.variant.dtype)]
        words = [words[i + j] for i in range(0, len(words), 4) for j in (0, 2, 1, 3)]
        words = [select(position + own_row(i & 1) < span.used, word, 0) for i, word in enumerate(words)]
        box = Box(item.sequence, span.start + position, item.unit, span.start + span.rows)
        Direct(call.at.dq, call.geometry.dq, OwnRows.unpacked()).write(box, words)

    def _pieces(
        self, call: Call, item: Assignment, span: Span, position: Int32
    ) -> list[tuple[Int64, cutlass.Boolean]]:
        """This lane's address in each piece of the 16 rows, and whether the workspace has that piece."""
        workspace, lane = Workspace(call, self.variant.dim), Int64(16 * cute.arch.lane_idx())
        rows = [position + GROUP * half for half in HALVES]
        return [
            (workspace.locate(item.sequence, span.start, row, item.unit, slab) + lane, row < span.used)
            for slab in range(self.variant.dim // SLAB)
            for row in rows
        ]
