"""The two passes over memory that go around a sweep with a shared dQ.

The first computes delta and zeroes the workspace; the second turns the workspace into dQ. A warp's work
item is 16 or 32 rows. The first's CTAs are large, so that the few which stay leave the other SMs empty.

Each item is first asked of L2: an SM that is set up for a sweep has too little L1 to hide DRAM's latency.
"""

from dataclasses import dataclass, field

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flash3.kernels.backward import handover
from flash3.kernels.backward.handover import Place
from flash3.kernels.backward.layout import Addresses, Call, Geometry
from flash3.kernels.backward.statistics import RowStatistics
from flash3.kernels.backward.workspace import GROUP, PIECE_BYTES, SLAB, Workspace
from flash3.kernels.config import FUSED_ROWS, OPENING_WARPS, WARP_ROWS, Variant
from flash3.kernels.hopper.dsl import (
    ceil_div,
    divide,
    jit,
    load_global,
    prefetch,
    registers,
    select,
    store_global,
    warp,
)
from flash3.kernels.hopper.fragment import HALVES, Accumulator, own_row, transpose_matrix
from flash3.kernels.hopper.tma import Box
from flash3.kernels.output import Direct
from flash3.kernels.schedule import NO_TICKET, WARP, Assignment, Schedule, Tally
from flash3.kernels.sequence import OwnRows, Sequences, Span
from flash3.kernels.terms import Terms
from flash3.kernels.work import Partition


@dataclass(frozen=True)
class Striding(Schedule):
    """All CTAs take the first rounds of tickets, and a few of them the rest. Those are spread over the grid,
    as neighbours would be on neighbouring SMs, which share their way to L2."""

    link: Place = field(kw_only=True)
    claims: cute.Tensor = field(default_factory=lambda: registers(1, Int32, 0))

    def draw(self) -> Int32:
        (_, _, rounds, stayers), done = self.link, self.claims[0]
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        rank, offset = divide(cta, divide(ctas, stayers)[0])
        batch = select(done < rounds, done * ctas + cta, rounds * ctas + (done - rounds) * stayers + rank)
        self.claims[0] += 1
        takes = (done < rounds) | ((offset == 0) & (rank < stayers))
        return select(takes, batch * OPENING_WARPS + warp(), NO_TICKET)

    def reset(self, ticket: Int32, end: Int32) -> None:
        """The counter is never used."""


@dataclass(frozen=True)
class Bookend:
    variant: Variant
    closes: bool

    @jit
    def launch(
        self,
        geometry: Geometry,
        partition: Partition,
        place: Place,
        at: Addresses,
        terms: Terms | None,
        stream: CUstream,
    ) -> None:
        """Takes the arguments of a sweep."""
        kernel = self.flash3_bookend(Call(geometry, partition, at, place))
        threads = WARP * (1 if self.closes else OPENING_WARPS)
        kernel.launch(grid=[partition.ctas], block=[threads], stream=stream, use_pdl=True)

    @cute.kernel
    def flash3_bookend(self, call: Call) -> None:
        handover.start(call.place)
        order, schedule = call.partition.order, self._schedule(call)
        item = schedule.claim()
        while item.valid:
            span = Sequences.span(call.queries, item.sequence)
            first = item.tile * order.tile_rows
            (self._close if self.closes else self._open)(
                call, item, span, first, cutlass.min(first + order.tile_rows, span.rows)
            )
            item = schedule.claim()
        handover.finish()

    def _schedule(self, call: Call) -> Schedule:
        fields = call.partition.order, call.queries, call.counter, Tally.create(1), False
        return Schedule(*fields) if self.closes else Striding(*fields, link=call.place)

    @jit
    def _open(self, call: Call, item: Assignment, span: Span, first: Int32, end: Int32) -> None:
        self._prefetch_rows(call, item, span, first + cute.arch.lane_idx(), cutlass.min(end, span.used))
        for position in cutlass.range(first, end, WARP_ROWS, unroll=1):
            self._zero(call, item, span, position)
        for position in cutlass.range(first, end, WARP_ROWS, unroll=1):
            self._find_deltas(call, item, span, position, position == first)

    @jit
    def _close(self, call: Call, item: Assignment, span: Span, first: Int32, end: Int32) -> None:
        self._wait(call, item, span, first)
        self._prefetch_sums(call, item, span, first, cutlass.min(end, span.used))
        for position in cutlass.range(first, end, WARP_ROWS, unroll=1):
            self._convert(call, item, span, position)

    def _prefetch_rows(self, call: Call, item: Assignment, span: Span, position: Int32, end: Int32) -> None:
        row = Box(item.sequence, span.start + position, item.unit, Int32(0))
        for address, layout in ((call.at.out, call.geometry.out), (call.at.dout, call.geometry.dout)):
            prefetch(address + layout.offset(row), 2 * layout.columns, position < end)

    def _prefetch_sums(self, call: Call, item: Assignment, span: Span, first: Int32, end: Int32) -> None:
        slab = cute.arch.lane_idx()
        address = Workspace(call, self.variant.dim).locate(item.sequence, span.start, first, item.unit, slab)
        wanted = (slab < self.variant.dim // SLAB) & (first < end)
        prefetch(address, ceil_div(end - first, GROUP) * PIECE_BYTES, wanted)

    def _zero(self, call: Call, item: Assignment, span: Span, position: Int32) -> None:
        for address, inside in self._pieces(call, item, span, position):
            store_global(address, [Int32(0)] * 4, inside)

    def _find_deltas(self, call: Call, item: Assignment, span: Span, position: Int32, first: Boolean) -> None:
        rows, dim_v = OwnRows.unpacked(), self.variant.dim_v
        top = position - WARP_ROWS * (warp() & 3)  # of the 64 rows among which this warp's would be these
        box = Box(item.sequence, span.start + top, item.unit, span.start + span.used)

        def read_dout() -> list[list[Int32]]:
            dout = [rows.read(call.at.dout, call.geometry.dout, box, half, dim_v) for half in HALVES]
            handover.release(when=first)  # the zeros go before any delta
            return dout

        RowStatistics.create(call, rows, self.variant.dtype, dim_v).compute(box, read_dout)

    def _wait(self, call: Call, item: Assignment, span: Span, first: Int32) -> None:
        """For all tiles of keys that the item's rows may see, and for their zeros in case there is none."""
        geometry, position = call.geometry, first + cute.arch.lane_idx()
        row, used = Box(item.sequence, span.start + position, item.unit, Int32(0)), position < span.used
        delta = call.deltas.read(row, used)
        group, parts = (divide(x.heads, geometry.k.heads)[0] for x in (geometry.q, geometry.dk))
        tiles = ceil_div(call.keys.span(item.sequence).rows, FUSED_ROWS) * parts
        handover.wait_for_count(call.finished(item.sequence, divide(item.unit, group)[0]), tiles, used)
        handover.settled(call.deltas.locate(row), delta)
        handover.acquire()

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
    ) -> list[tuple[Int64, Boolean]]:
        """This lane's address in each piece of the 16 rows, and whether the workspace has that piece."""
        workspace, lane = Workspace(call, self.variant.dim), Int64(16 * cute.arch.lane_idx())
        rows = [position + GROUP * half for half in HALVES]
        return [
            (workspace.locate(item.sequence, span.start, row, item.unit, slab) + lane, row < span.used)
            for slab in range(self.variant.dim // SLAB)
            for row in rows
        ]
