"""The two passes over memory that go around a sweep with a shared dQ.

The first computes delta and zeroes the workspace; the second turns the workspace into dQ. A warp's work
item is 16 or 32 rows. The first's CTAs are large, so that the few which stay leave the other SMs empty.
"""

from dataclasses import dataclass, field

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from flash3.kernels.backward import handover
from flash3.kernels.backward.handover import Place
from flash3.kernels.backward.layout import Addresses, Call, Geometry
from flash3.kernels.backward.statistics import RowStatistics
from flash3.kernels.backward.workspace import GROUP, SLAB, Workspace
from flash3.kernels.config import FUSED_ROWS, OPENING_WARPS, WARP_ROWS, Variant
from flash3.kernels.hopper.dsl import (
    ceil_div,
    divide,
    jit,
    load_global,
    select,
    store_global,
    warp,
)
from flash3.kernels.hopper.fragment import HALVES, Accumulator, own_row, transpose_matrix
from flash3.kernels.hopper.tma import Box
from flash3.kernels.output import Direct
from flash3.kernels.schedule import NO_TICKET, WARP, Assignment, Schedule, Tally
from flash3.kernels.sequence import OwnRows, Span
from flash3.kernels.terms import Terms
from flash3.kernels.work import Partition


@dataclass(frozen=True)
class Striding(Schedule):
    """All CTAs take the first rounds of tickets, and a few of them the rest. Those are spread over the grid,
    lest they all share one cluster's way to L2."""

    link: Place = field(kw_only=True)

    def draw(self) -> Int32:
        (_, _, warps, rounds, stayers), done = self.link, self.claims[0]
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        rank, offset = divide(cta, divide(ctas, stayers)[0])
        batch = select(done < rounds, done * ctas + cta, rounds * ctas + (done - rounds) * stayers + rank)
        self.claims[0] += 1
        takes = (done < rounds) | ((offset == 0) & (rank < stayers))
        return select(takes & (warp() < warps), batch * warps + warp(), NO_TICKET)


@dataclass(frozen=True)
class Stretch:
    """A warp's work item: the positions from `first` to `end` of one head of one sequence."""

    call: Call
    sequence: Int32
    head: Int32
    span: Span
    first: Int32
    end: Int32
    variant: Constexpr[Variant]

    @staticmethod
    def of(call: Call, item: Assignment, variant: Variant) -> "Stretch":
        span, rows = call.queries.span(item.sequence), call.partition.order.tile_rows
        end = cutlass.min((item.tile + 1) * rows, span.rows)
        return Stretch(call, item.sequence, item.unit, span, item.tile * rows, end, variant)

    @jit
    def open(self) -> None:
        for position in cutlass.range(self.first, self.end, WARP_ROWS, unroll=1):
            self._zero(position)
        for position in cutlass.range(self.first, self.end, WARP_ROWS, unroll=1):
            self._find_deltas(position)

    @jit
    def close(self) -> None:
        self._wait()
        for position in cutlass.range(self.first, self.end, WARP_ROWS, unroll=1):
            self._convert(position)

    def _zero(self, position: Int32) -> None:
        for address, inside in self._pieces(position):
            store_global(address, [Int32(0)] * 4, inside)

    def _find_deltas(self, position: Int32) -> None:
        call, rows, dim_v = self.call, OwnRows.unpacked(), self.variant.dim_v
        box = self._box(position - WARP_ROWS * (warp() & 3))  # the 64 rows of which this warp's are these
        statistics = RowStatistics.create(call, rows, self.variant.dtype, dim_v)
        statistics.request(box)
        dout = [rows.read(call.at.dout, call.geometry.dout, box, half, dim_v) for half in HALVES]
        handover.release(when=position == self.first)  # the zeros go before any delta
        statistics.compute(box, dout)

    def _wait(self) -> None:
        """For all tiles of keys that these rows may see, and for their zeros in case there is none."""
        call, geometry, position = self.call, self.call.geometry, self.first + cute.arch.lane_idx()
        row, used = self._box(position), position < self.span.used
        delta = call.deltas.read(row, used)
        group, parts = (divide(x.heads, geometry.k.heads)[0] for x in (geometry.q, geometry.dk))
        tiles = ceil_div(call.keys.span(self.sequence).rows, FUSED_ROWS) * parts
        handover.wait_for_count(call.finished(self.sequence, divide(self.head, group)[0]), tiles, used)
        handover.settled(call.deltas.locate(row), delta)
        handover.acquire()

    def _convert(self, position: Int32) -> None:
        call, span, dq = self.call, self.span, Accumulator.allocate(self.variant.dim)
        loads = (load_global(address, 4, inside) for address, inside in self._pieces(position))
        dq.assign([word.bitcast(Float32) for words in loads for word in words])
        dq.scale(call.geometry.scale)
        # The words are 8 x 8 pieces of dQ^T: transposes each, and puts them in a fragment's order.
        words = [transpose_matrix(word) for word in dq.rounded(self.variant.dtype)]
        words = [words[i + j] for i in range(0, len(words), 4) for j in (0, 2, 1, 3)]
        words = [select(position + own_row(i & 1) < span.used, word, 0) for i, word in enumerate(words)]
        box = self._box(position)._replace(end=span.start + span.rows)
        Direct(call.at.dq, call.geometry.dq, OwnRows.unpacked()).write(box, words)

    def _box(self, position: Int32) -> Box:
        return Box(self.sequence, self.span.start + position, self.head, self.span.start + self.span.used)

    def _pieces(self, position: Int32) -> list[tuple[Int64, Boolean]]:
        """This lane's address in each piece of 16 rows, and whether the workspace has that piece."""
        lane, rows = Int64(16 * cute.arch.lane_idx()), [position + GROUP * half for half in HALVES]
        workspace, span = Workspace(self.call, self.variant.dim), self.span
        return [
            (workspace.locate(self.sequence, span.start, row, self.head, slab) + lane, row < span.used)
            for slab in range(self.variant.dim // SLAB)
            for row in rows
        ]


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
        resident = 0 if self.closes else 1  # or ptxas would spill, to fit two to an SM
        kernel.launch(
            grid=[partition.ctas], block=[threads], stream=stream, min_blocks_per_mp=resident, use_pdl=True
        )

    @cute.kernel
    def flash3_bookend(self, call: Call) -> None:
        handover.start(call.place)
        schedule = self._schedule(call)
        item = schedule.claim()
        while item.valid:
            (Stretch.close if self.closes else Stretch.open)(Stretch.of(call, item, self.variant))
            item = schedule.claim()
        handover.finish()

    def _schedule(self, call: Call) -> Schedule:
        fields = call.partition.order, call.queries, call.counter, Tally.create(1), False
        return Schedule(*fields) if self.closes else Striding(*fields, link=call.place)
