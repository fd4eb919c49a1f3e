"""How many splits each request gets: its keys are cut in proportion to its share of the batch's work.

Every CTA sums the same work from the same lengths, so all agree on the splits with no planning launch.
Rounding the count down keeps a small batch to one wave, and bounds the workspace by the number of CTAs.

Equal tiles that just overflow some whole waves are cut otherwise. Only the surplus is split, and it goes
first: it is then spread over the card, and merged while the other tiles still load.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from flash3.kernels.config import SLAB, SLABS_PER_CONSUMER, Tiling, Variant
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import (
    ceil_div,
    clamp,
    divide,
    jit,
    load_shared,
    ptx,
    select,
    store_shared,
    warp,
)
from flash3.kernels.schedule import WARP
from flash3.kernels.sequence import Packing, Span
from flash3.kernels.serving.layout import Geometry
from flash3.kernels.serving.partials import merge_levels
from flash3.kernels.softmax import exp2

SUM_BYTES = 16  # of scratch memory, for each warp
GOOD_FIT = 0.85  # share of the CTAs' time that is spent on keys
# Merging a row takes about as long as walking a key, so the best count is a power of keys over rows.
USEFUL_POWER = {1: 0.5, 2: 0.6}  # by the merge's levels


class Request(NamedTuple):
    queries: Span
    keys: Span
    entry: Int32  # of the cache


class Plan(NamedTuple):
    share: Float32  # keys that a CTA is to walk
    waves: Float32  # of splits
    surplus: Int32  # if not 0, just so many of the first requests are split
    backwards: Int32  # whether the last CTAs take the first tickets


Reader = Callable[[Int32], Request]  # a whole warp calls it, each lane with any index


def portion(total: Int32, index: Int32, count: Int32) -> tuple[Int32, Int32]:
    """The range that is the index-th of `count` nearly equal parts. Floats, as the products may overflow."""
    size = Float32(total) * _inverse(count)
    begin, end = (cutlass.min(Int32((Float32(i) + 2**-10) * size), total) for i in (index, index + 1))
    return select(index == 0, 0, begin), select(index + 1 == count, total, end)


def slabs_of(rows: Int32, packing: Packing) -> Int32:
    """Of workspace, for one consumer's part of a tile of a request with this many queries."""
    return ceil_div(cutlass.min(rows, packing.positions) * packing.heads, SLAB)


@dataclass(frozen=True)
class Balance:
    geometry: Geometry
    plan: Int32  # the address of a Plan in shared memory, as registers are short
    variant: Constexpr[Variant]
    tiling: Constexpr[Tiling]

    @staticmethod
    def create(arena: Arena, geometry: Geometry, variant: Variant, tiling: Tiling) -> "Balance":
        return Balance(geometry, arena.take(4 * len(Plan._fields)), variant, tiling)

    @jit
    def weigh(self, read: Constexpr[Reader], scratch: Int32, warps: Constexpr[int]) -> None:
        """Sums the work in a fixed order. That takes the whole CTA, unless one warp has lanes enough."""
        keys, tiles, longest = Float32(0.0), Int32(0), Int32(0)
        for first in cutlass.range(WARP * warp(), self.geometry.paging.batch, WARP * warps, unroll=1):
            more_keys, more_tiles, length = self._work(read, first + cute.arch.lane_idx())
            keys, tiles, longest = keys + more_keys, tiles + more_tiles, cutlass.max(longest, length)
        keys, tiles, longest = _over_warp(keys, tiles, longest)
        if self.geometry.paging.batch > WARP:
            keys, tiles, longest = _over_warp(*_of_each_warp(scratch, warps, keys, tiles, longest))
        self._plan(keys, tiles, longest)

    def first_ticket(self) -> Int32:
        """It goes by the CTA's index, as a short call has no time for an atomic before its first load.

        The first CTAs get the SMs that the launch before left idle, and so start early. But where most SMs
        have work, that would crowd it into whole GPCs, each of which has one way to L2.
        """
        cta = cute.arch.block_idx()[0]
        return select(self._recall().backwards == 0, cta, cute.arch.grid_dim()[0] - 1 - cta)

    def sizes(self, read: Reader, index: Int32) -> tuple[list[Int32], Int32]:
        """The request's tickets and slabs of workspace, and the splits of each of its tiles."""
        request = read(index)
        (tiles, keys), slabs = self._measure(request), self.slabs(request.queries.rows)
        count = self._worthwhile(self._fair_splits(index, tiles, keys, slabs), request.queries.rows, keys)
        return [tiles * count, select(count > 1, tiles * count * slabs, 0)], count

    def slabs(self, rows: Int32) -> Int32:
        """Of workspace, for one split of a tile."""
        packing, groups = self.geometry.partition.packing, self.tiling.row_groups(self.variant)
        busy = sum((Int32(rank * packing.positions < rows) for rank in range(1, groups)), Int32(1))
        return slabs_of(rows, packing) * busy * (self.tiling.warpgroups // groups)

    def _fair_splits(self, index: Int32, tiles: Int32, keys: Int32, slabs: Int32) -> Float32:
        """Either way, the workspace has room for all requests' splits."""
        plan = self._recall()
        room = (SLABS_PER_CONSUMER * self.tiling.warpgroups + 0.5) * _inverse(slabs)  # in waves
        waves = cutlass.max(Int32(cute.arch.fmin(plan.waves, room)), 1)
        in_proportion = Float32(keys) * Float32(waves) * _inverse(plan.share)
        ctas = Float32(cute.arch.grid_dim()[0])
        to_one_wave = (ctas + 0.5) * _inverse(Float32(plan.surplus) * Float32(tiles))
        return select(plan.surplus == 0, in_proportion, select(index < plan.surplus, to_one_wave, 1.0))

    def _worthwhile(self, splits: Float32, rows: Int32, keys: Int32) -> Int32:
        """So many splits, or fewer if their merge would take longer than they save."""
        merged = cutlass.min(rows * self.geometry.partition.packing.heads, self.tiling.rows)
        power, cost = USEFUL_POWER[merge_levels(self.tiling.warpgroups)], self.geometry.merge_keys
        useful = exp2(power * cute.math.log2(Float32(keys) * _inverse(merged), fastmath=True))
        shortest = cutlass.max(cost >> 1, self.tiling.block_keys)
        most = cutlass.min(ceil_div(keys, shortest), self.geometry.max_splits)
        count = cutlass.max(clamp(Int32(cute.arch.fmin(splits, useful)), 0, most), 1)
        return select(Float32(keys) * (1.0 - _inverse(count)) > Float32(cost), count, 1)

    def _measure(self, request: Request) -> tuple[Int32, Int32]:
        """The request's tiles, and the most keys that one of them walks."""
        window, order, queries = (
            self.geometry.partition.window,
            self.geometry.partition.order,
            request.queries,
        )
        keys = cutlass.min(request.keys.used, window.width + cutlass.min(queries.used, order.tile_rows))
        return ceil_div(queries.rows, order.tile_rows) * order.units, select(queries.used > 0, keys, 0)

    def _work(self, read: Reader, index: Int32) -> tuple[Float32, Int32, Int32]:
        """The keys of all of a request's tiles, the tiles that have any, and the keys of one."""
        batch = self.geometry.paging.batch
        tiles, keys = self._measure(read(cutlass.min(index, batch - 1)))
        keys = select(index < batch, keys, 0)
        return Float32(tiles) * Float32(keys), select(keys > 0, tiles, 0), keys

    def _plan(self, keys: Float32, tiles: Int32, longest: Int32) -> None:
        """Each wave of splits costs a merge, so more are taken only if the longest request fits one badly."""
        ctas = cute.arch.grid_dim()[0]
        share = keys * _inverse(ctas)
        splits = cutlass.max(Int32(Float32(longest) * _inverse(share)), 1)
        fits = share * Float32(splits) >= GOOD_FIT * Float32(longest) * Float32(
            ceil_div(tiles * splits, ctas)
        )
        waves = select(fits, 1.0, share * _inverse(self.geometry.wave_keys))
        tickets = tiles * self._worthwhile(Float32(splits), Int32(1), longest)  # if all requests are alike
        backwards = Int32((ctas < 2 * tickets) & (tickets < ctas))
        store_shared(
            self.plan, Plan(share, waves, self._surplus(keys, tiles, longest), backwards), warp() == 0
        )

    def _recall(self) -> Plan:
        return Plan(*load_shared(self.plan, list(Plan.__annotations__.values())))

    def _surplus(self, keys: Float32, tiles: Int32, longest: Int32) -> Int32:
        """The requests past the last whole wave, if all are alike and long, and these are few."""
        ctas, units = cute.arch.grid_dim()[0], self.geometry.partition.order.units
        requests = ceil_div(divide(tiles, ctas)[1], units)
        decodes = tiles == self.geometry.paging.batch * units
        alike = keys >= GOOD_FIT * Float32(longest) * Float32(tiles)
        few, long = (tiles > ctas) & (2 * requests * units <= ctas), longest > 2 * self.geometry.merge_keys
        return select(decodes & alike & few & long, requests, 0)


def _inverse(value: Int32 | Float32) -> Float32:
    return cute.arch.rcp_approx(Float32(value))


def _over_warp(keys: Float32, tiles: Int32, longest: Int32) -> tuple[Float32, Int32, Int32]:
    (tiles,) = ptx("redux.sync.add.s32 $0, $1, -1;", tiles, returns=[Int32])
    (longest,) = ptx("redux.sync.max.s32 $0, $1, -1;", longest, returns=[Int32])
    return cute.arch.warp_reduction_sum(keys), tiles, longest


def _of_each_warp(scratch: Int32, warps: int, *values: Float32 | Int32) -> list[Float32 | Int32]:
    """Lane i gets the three values of warp i, or zeros."""
    store_shared(scratch + SUM_BYTES * warp(), [*values, 0])
    cute.arch.sync_threads()
    lane = cute.arch.lane_idx()
    sums = load_shared(scratch + SUM_BYTES * cutlass.min(lane, warps - 1), [Float32, Int32, Int32, Int32])
    return [select(lane < warps, x, type(x)(0)) for x in sums[:3]]
