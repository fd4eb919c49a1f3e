"""Split-KV, balanced on the device: each request's keys are cut in proportion to its share of the work.

Every CTA sums the same work from the same lengths, so all agree on the splits with no planning launch.
Rounding the count down keeps a small batch to one wave, and bounds the workspace by the number of CTAs.
"""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from flash3.kernels.config import ROWS, SLAB, SLABS_PER_CONSUMER, Tiling, Variant
from flash3.kernels.hopper.dsl import ceil_div, clamp, divide, jit, ptx, registers, select, warp
from flash3.kernels.schedule import Assignment, Schedule, Tally
from flash3.kernels.sequence import Packing, Sequences
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.layout import Geometry
from flash3.kernels.work import Dispatcher, Partition, Share, Work


@dataclass(frozen=True)
class Split(Work):
    """A work item over one of several ranges of its tile's keys."""

    entry: Int32  # of the cache
    index: Int32
    count: Int32
    slab: Int32  # where the tile's partial results start

    def share(self, rank: Int32 | int, partition: Partition) -> Share:
        share = super().share(rank, partition)
        return replace(
            share, begin=cutlass.max(share.begin, self.begin), end=cutlass.min(share.end, self.end)
        )


def portion(total: Int32, index: Int32, count: Int32) -> tuple[Int32, Int32]:
    """The range that is the index-th of `count` nearly equal parts. Floats, as the products may overflow."""
    size = Float32(total) * cute.arch.rcp_approx(Float32(count))
    begin, end = (cutlass.min(Int32((Float32(i) + 2**-10) * size), total) for i in (index, index + 1))
    return select(index == 0, 0, begin), select(index + 1 == count, total, end)


def slabs_of(rows: Int32, packing: Packing) -> Int32:
    """Of workspace, for one consumer's part of a tile of a request with this many queries."""
    return ceil_div(cutlass.min(rows, packing.positions) * packing.heads, SLAB)


@dataclass(frozen=True)
class Splitter:
    """Hands out Splits, as a Dispatcher hands out whole tiles."""

    tiles: Dispatcher
    geometry: Geometry
    cache: Cache
    share: cute.Tensor  # keys that each CTA would walk, were the balance perfect
    drawn: cute.Tensor
    variant: Constexpr[Variant]
    tiling: Constexpr[Tiling]

    @staticmethod
    def create(
        geometry: Geometry, queries: Sequences, cache: Cache, counter: Int64, variant: Variant, tiling: Tiling
    ) -> "Splitter":
        partition = geometry.partition
        schedule = Schedule(partition.order, queries, counter, Tally.create(2), ascending=False)
        tiles = Dispatcher(partition, schedule, cache, registers(1, Int32, 0), tiling.row_groups(variant))
        return Splitter(
            tiles, geometry, cache, registers(1, Float32, 0), registers(1, Int32, 0), variant, tiling
        )

    @jit
    def weigh(self, scratch: Int32, warps: Constexpr[int]) -> None:
        """The whole CTA sums the batch's work, in a fixed order."""
        own = Float32(0.0)
        for request in cutlass.range(
            cute.arch.thread_idx()[0], self.cache.paging.batch, 32 * warps, unroll=1
        ):
            _, tiles, keys = self._measure(request)
            own += Float32(tiles) * Float32(keys)
        ptx("st.shared.f32 [$0], $1;", scratch + 4 * warp(), cute.arch.warp_reduction_sum(own))
        cute.arch.sync_threads()
        sums = [ptx("ld.shared.f32 $0, [$1];", scratch + 4 * i, returns=[Float32])[0] for i in range(warps)]
        self.share[0] = sum(sums, Float32(0.0)) * cute.arch.rcp_approx(Float32(cute.arch.grid_dim()[0]))

    @jit
    def claim(self) -> Split:
        schedule, order = self.tiles.schedule, self.geometry.partition.order
        ticket = cute.arch.block_idx()[0]  # a short call has no time for an atomic before its first load
        if self.drawn[0] != 0:
            ticket = schedule.draw() + cute.arch.grid_dim()[0]
        self.drawn[0] = 1
        request, (begin, slab), end = schedule.tally.find(ticket, schedule.sequences.count, self._sizes)
        schedule.reset(ticket, end)

        valid = ticket < end
        request = select(valid, request, 0)
        rows = schedule.sequences.span(request).rows
        row_tiles = ceil_div(rows, order.tile_rows)
        # Heads vary faster than splits, so that CTAs that run together read adjacent memory.
        tiles = cutlass.max(row_tiles * order.units, 1)
        index, place = divide(ticket - begin, tiles)
        count, unit, tile = divide(end - begin, tiles)[0], place, Int32(0)
        if row_tiles > 1:
            unit, tile = schedule.place(tiles - 1 - place, order.units, row_tiles)
        work = self._cut(self.tiles.describe(Assignment(valid, request, unit, tile)), index, count)
        return Split(*work, self.cache.entry(request), index, count, slab + place * count * self._slabs(rows))

    def _cut(self, work: Work, index: Int32, count: Int32) -> list[Int32]:
        size = self.tiling.block_keys
        begin, end = (work.begin + size * block for block in portion(work.blocks(size), index, count))
        work = replace(work, begin=cutlass.min(begin, work.end), end=cutlass.min(end, work.end))
        return list(vars(work).values())

    def _measure(self, request: Int32) -> tuple[Int32, Int32, Int32]:
        """The request's queries, its tiles, and the most keys that one of those walks."""
        (left, right), order = self.geometry.partition.window, self.geometry.partition.order
        keys, queries = self.cache.span(request).used, self.tiles.schedule.sequences.span(request)
        keys = cutlass.min(keys, left + right + cutlass.min(queries.used, order.tile_rows))
        tiles = ceil_div(queries.rows, order.tile_rows) * order.units
        return queries.rows, tiles, select(queries.used > 0, keys, 0)

    def _sizes(self, request: Int32) -> list[Int32]:
        """The request's tickets, and its slabs of workspace."""
        rows, tiles, keys = self._measure(request)
        slabs, share, inverse = self._slabs(rows), self.share[0], cute.arch.rcp_approx
        # More waves even out the tail, if each is long enough and the partial results stay small.
        room = (SLABS_PER_CONSUMER * self.tiling.warpgroups + 0.5) * inverse(Float32(slabs))
        waves = cutlass.max(Int32(cute.arch.fmin(share * inverse(Float32(self.geometry.wave_keys)), room)), 1)
        balanced = Float32(keys) * Float32(waves) * inverse(share)
        # One warpgroup merges a tile's splits. Past this many, that takes longer than they save.
        merged = cutlass.min(rows * self.geometry.partition.packing.heads, ROWS)
        useful = cute.math.sqrt(Float32(keys) * inverse(Float32(merged)), fastmath=True)
        most = cutlass.min(ceil_div(keys, self.tiling.block_keys), self.geometry.max_splits)
        count = cutlass.max(clamp(Int32(cute.arch.fmin(balanced, useful)), 0, most), 1)
        return [tiles * count, select(count > 1, tiles * count * slabs, 0)]

    def _slabs(self, rows: Int32) -> Int32:
        """Of workspace, for one split of a tile."""
        packing, groups = self.geometry.partition.packing, self.tiling.row_groups(self.variant)
        busy = sum((Int32(rank * packing.positions < rows) for rank in range(1, groups)), Int32(1))
        return slabs_of(rows, packing) * busy * (self.tiling.warpgroups // groups)
