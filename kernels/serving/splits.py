"""Split-KV, balanced on the device: each request's keys are cut in proportion to its share of the work.

Every CTA sums the same work from the same lengths, so all agree on the splits with no planning launch.
Rounding the count down keeps a small batch to one wave, and bounds the workspace by the number of CTAs.
"""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from flash3.kernels.config import ROWS, SLAB, SLABS_PER_CONSUMER, Tiling, Variant
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import ceil_div, clamp, divide, jit, ptx, registers, select, vector, warp
from flash3.kernels.schedule import WARP, Assignment, Schedule, Tally
from flash3.kernels.sequence import Packing, Sequences
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.layout import Geometry
from flash3.kernels.work import Dispatcher, Portion, Work

GOOD_FIT = 0.85  # share of the CTAs' time that is spent on keys


@dataclass(frozen=True)
class Split(Portion):
    """A work item over one of several ranges of its tile's keys."""

    entry: Int32  # of the cache
    index: Int32
    count: Int32
    slab: Int32  # where the tile's partial results start


def portion(total: Int32, index: Int32, count: Int32) -> tuple[Int32, Int32]:
    """The range that is the index-th of `count` nearly equal parts. Floats, as the products may overflow."""
    size = Float32(total) * _inverse(count)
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
    plan: Int32  # in shared memory, as registers are short: the keys that a CTA is to walk, and the waves
    drawn: cute.Tensor
    variant: Constexpr[Variant]
    tiling: Constexpr[Tiling]

    @staticmethod
    def create(
        arena: Arena,
        geometry: Geometry,
        queries: Sequences,
        cache: Cache,
        counter: Int64,
        variant: Variant,
        tiling: Tiling,
    ) -> "Splitter":
        partition = geometry.partition
        schedule = Schedule(partition.order, queries, counter, Tally.create(2), ascending=False)
        tiles = Dispatcher(partition, schedule, cache, registers(1, Int32, 0), tiling.row_groups(variant))
        return Splitter(tiles, geometry, cache, arena.take(8), registers(1, Int32, 0), variant, tiling)

    @jit
    def weigh(self, scratch: Int32, warps: Constexpr[int]) -> None:
        """The whole CTA sums the batch's work, in a fixed order."""
        keys, tiles, longest = Float32(0.0), Int32(0), Int32(0)
        for request in cutlass.range(
            cute.arch.thread_idx()[0], self.cache.paging.batch, WARP * warps, unroll=1
        ):
            _, count, length = self._measure(request)
            keys, tiles = keys + Float32(count) * Float32(length), tiles + select(length > 0, count, 0)
            longest = cutlass.max(longest, length)
        keys, tiles, longest = _over_warp(keys, tiles, longest)
        if self.cache.paging.batch > WARP:
            keys, tiles, longest = _over_warp(*_of_each_warp(scratch, warps, keys, tiles, longest))
        self._plan(keys * _inverse(cute.arch.grid_dim()[0]), tiles, Float32(longest))

    def _plan(self, share: Float32, tiles: Int32, longest: Float32) -> None:
        """Each wave of splits costs a merge, so more are taken only if the longest request fits one badly."""
        splits = Float32(cutlass.max(Int32(longest * _inverse(share)), 1))
        waves = ceil_div(tiles * Int32(splits), cute.arch.grid_dim()[0])
        fits = share * splits >= GOOD_FIT * longest * Float32(waves)
        waves = select(fits, 1.0, share * _inverse(self.geometry.wave_keys))
        ptx("@$3 st.shared.v2.f32 [$0], {$1, $2};", self.plan, share, waves, warp() == 0)

    @jit
    def claim(self) -> Split:
        schedule, order = self.tiles.schedule, self.geometry.partition.order
        ticket = cute.arch.block_idx()[0]  # a short call has no time for an atomic before its first load
        if self.drawn[0] != 0:
            ticket = schedule.draw() + cute.arch.grid_dim()[0]
        self.drawn[0] = 1
        request, (end, slab), count = schedule.tally.find(ticket, schedule.sequences.count, self._sizes)
        schedule.reset(ticket, end)

        valid = ticket < end
        request = select(valid, request, 0)
        queries = schedule.sequences.span(request)
        row_tiles = ceil_div(queries.rows, order.tile_rows)
        # Heads vary faster than splits, so that CTAs that run together read adjacent memory.
        index, remaining = divide(end - 1 - ticket, cutlass.max(row_tiles * order.units, 1))
        unit, tile = order.units - 1 - remaining, Int32(0)
        if cute.arch.vote_any_sync(row_tiles > 1):
            unit, tile = schedule.place(remaining, order.units, row_tiles)
        slab -= (remaining + 1) * count * self._slabs(queries.rows)
        work = self.tiles.describe(Assignment(valid, request, unit, tile), queries, self.cache.span(request))
        return Split(
            **vars(self._cut(work, index, count)),
            entry=self.cache.entry(request),
            index=index,
            count=count,
            slab=slab,
        )

    def _cut(self, work: Work, index: Int32, count: Int32) -> Work:
        """Starts where TMA can, if the window hides the keys that this adds."""
        size, excess = (
            self.tiling.block_keys,
            (work.walked_start + work.begin) & (self.geometry.alignment - 1),
        )
        aligns = (self.geometry.alignment > 0) & (excess <= work.begin) & (work.end > work.begin)
        work = replace(work, begin=work.begin - select(aligns, excess, 0))
        begin, end = (work.begin + size * block for block in portion(work.blocks(size), index, count))
        return replace(work, begin=cutlass.min(begin, work.end), end=cutlass.min(end, work.end))

    def _measure(self, request: Int32) -> tuple[Int32, Int32, Int32]:
        """The request's queries, its tiles, and the most keys that one of those walks."""
        window, order = self.geometry.partition.window, self.geometry.partition.order
        keys, queries = self.cache.span(request).used, self.tiles.schedule.sequences.span(request)
        keys = cutlass.min(keys, window.width + cutlass.min(queries.used, order.tile_rows))
        tiles = ceil_div(queries.rows, order.tile_rows) * order.units
        return queries.rows, tiles, select(queries.used > 0, keys, 0)

    def _sizes(self, request: Int32) -> tuple[list[Int32], Int32]:
        """The request's tickets and slabs of workspace, and the splits of each of its tiles."""
        rows, tiles, keys = self._measure(request)
        slabs = self._slabs(rows)
        room = (SLABS_PER_CONSUMER * self.tiling.warpgroups + 0.5) * _inverse(slabs)  # in waves
        share, waves = ptx("ld.shared.v2.f32 {$0, $1}, [$2];", self.plan, returns=[Float32] * 2)
        waves = cutlass.max(Int32(cute.arch.fmin(waves, room)), 1)
        balanced = Float32(keys) * Float32(waves) * _inverse(share)
        # One warpgroup merges a tile's splits. Past this many, that takes longer than they save.
        merged = cutlass.min(rows * self.geometry.partition.packing.heads, ROWS)
        useful = cute.math.sqrt(Float32(keys) * _inverse(merged), fastmath=True)
        most = cutlass.min(ceil_div(keys, self.tiling.block_keys), self.geometry.max_splits)
        count = cutlass.max(clamp(Int32(cute.arch.fmin(balanced, useful)), 0, most), 1)
        return [tiles * count, select(count > 1, tiles * count * slabs, 0)], count

    def _slabs(self, rows: Int32) -> Int32:
        """Of workspace, for one split of a tile."""
        packing, groups = self.geometry.partition.packing, self.tiling.row_groups(self.variant)
        busy = sum((Int32(rank * packing.positions < rows) for rank in range(1, groups)), Int32(1))
        return slabs_of(rows, packing) * busy * (self.tiling.warpgroups // groups)


def _inverse(value: Int32 | Float32) -> Float32:
    return cute.arch.rcp_approx(Float32(value))


def _over_warp(keys: Float32, tiles: Int32, longest: Int32) -> tuple[Float32, Int32, Int32]:
    (tiles,) = ptx("redux.sync.add.s32 $0, $1, -1;", tiles, returns=[Int32])
    (longest,) = ptx("redux.sync.max.s32 $0, $1, -1;", longest, returns=[Int32])
    return cute.arch.warp_reduction_sum(keys), tiles, longest


def _of_each_warp(scratch: Int32, warps: int, *values: Float32 | Int32) -> list[Float32 | Int32]:
    """Lane i gets the three values of warp i, or zeros."""
    ptx(f"st.shared.v4.b32 [$0], {vector(1, 4)};", scratch + 16 * warp(), *values, 0)
    cute.arch.sync_threads()
    lane, zeros = cute.arch.lane_idx(), [Float32(0.0), Int32(0), Int32(0), Int32(0)]
    return ptx(
        f"@$5 ld.shared.v4.b32 {vector(0, 4)}, [$4];", scratch + 16 * lane, lane < warps, updates=zeros
    )[:3]
