"""Loads blocks from the cache's pages. Slots outside the work's keys, or with no page, arrive as zeros."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.config import PIECE
from flash3.kernels.hopper.dsl import divide, jit, ptx, registers, select
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tile import ROW_BYTES, Tile
from flash3.kernels.hopper.tma import Box, Tma, cache_policy
from flash3.kernels.schedule import WARP
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.layout import Geometry
from flash3.kernels.serving.splits import Split, ask_for_more

NOTICE = 1  # blocks still to load when the next item is claimed


@dataclass(frozen=True)
class Pages:
    """K or V. TMA copies a block in pieces that each lie in one page; where none would, lanes gather it.

    They also gather a block that starts before the window does, as TMA cuts off only a box's end.
    """

    cache: Cache
    tma: Tma
    geometry: Geometry
    address: Int64
    tiles: TileRing
    asks: Constexpr[bool] = False  # for the next work item

    @jit
    def serve(self, work: Split) -> None:
        """Last block first, as the consumers take them."""
        gathered = cute.arch.make_warp_uniform(self._gathered(work))
        if self.tma.box_rows == self.tiles.first.rows:
            self._copy(work, gathered, self.tiles.first.rows)
        else:
            self._copy(work, gathered, PIECE)
        for block in cutlass.range(gathered - 1, -1, -1, unroll=1):
            self._gather(work, work.begin + block * self.tiles.first.rows)
            self.tiles.ring.publish_copies()
            self._give_notice(work, block)
        if cutlass.const_expr(self.asks):
            ask_for_more(work.end == work.begin)

    def prefetch(self, work: Split, lap: int) -> None:
        """Brings as many blocks as may be in flight to L2, a piece to a lane: the first to be loaded, or on
        lap 1 the next. The work may be a guess and the cache still changing, but L2 holds no stale data."""
        size, piece = self.tiles.first.rows, self.tma.box_rows
        top = work.blocks(size) - lap * self.geometry.in_flight
        key = work.begin + top * size - (cute.arch.lane_idx() + 1) * piece
        lowest = work.begin + cutlass.max(top - self.geometry.in_flight, 0) * size
        wanted = (work.sequence >= 0) & (key >= lowest) & (key < work.end)
        box = replace(self, cache=replace(self.cache, fresh=True))._piece(work, key, piece, wanted)
        box = box._replace(end=cutlass.min(box.end, self.cache.paging.page_size))  # it need not be aligned
        self.tma.prefetch(self.tiles.first.columns, box, by_lanes=box.end > box.row)

    def _gathered(self, work: Split) -> Int32:
        """How many of the first blocks TMA cannot copy."""
        blocks, alignment = work.blocks(self.tiles.first.rows), self.geometry.alignment
        aligned = (alignment > 0) & ((work.walked_start + work.begin) & (alignment - 1) == 0)
        return select(aligned, cutlass.min(Int32(work.begin < self._lowest(work)), blocks), blocks)

    def _lowest(self, work: Split) -> Int32:
        return self.geometry.partition.window.band(work.position, work.used, work.walked_used).begin(0)

    @jit
    def _copy(self, work: Split, last: Int32, piece: Constexpr[int]) -> None:
        """Each instruction here delays the consumers, so lanes locate many blocks' pieces at once."""
        size, policy = self.tiles.first.rows, cache_policy(self._read_once(work))
        # Hidden from ptxas, which would work the descriptor's address out anew for every copy.
        tma = replace(self.tma, descriptor=cute.arch.shuffle_sync(self.tma.descriptor, 0), policy=policy)
        places, lane = registers(3, Int32, 0), Int32(WARP)
        for block in cutlass.range(work.blocks(size) - 1, last - 1, -1, unroll=1):
            if lane + size // piece > WARP:
                places[0], places[1], places[2] = self._locate_pieces(work, block, piece)
                lane = Int32(0)
            pieces = _of_lanes(work.head_kv, places, lane, size // piece)
            tma.fill_in_pieces(self._acquire(work), piece, pieces, self.tiles.ring)
            self.tiles.ring.publish()
            self._give_notice(work, block)
            lane += size // piece

    def _locate_pieces(self, work: Split, top: Int32, piece: int) -> list[Int32]:
        size = self.tiles.first.rows
        top = cute.arch.make_warp_uniform(top)  # or the compiler keeps a running value for each term below
        back, index = divide(cute.arch.lane_idx(), size // piece)
        key = work.begin + (top - back) * size + index * piece
        return self.tma.locate(self._piece(work, key, piece, (back <= top) & (key < work.end)))[1:]

    def _piece(self, work: Split, key: Int32, keys: Int32 | int, wanted: Boolean) -> Box:
        """It is empty if it has no page."""
        page, row = self.cache.locate(work.entry, work.walked_start + key, wanted)
        end = row + select(page < 0, 0, cutlass.min(work.end - key, keys))
        return Box(cutlass.max(page, 0), row, work.head_kv, end)

    def _read_once(self, work: Split) -> Boolean:
        return work.rows <= self.geometry.partition.order.tile_rows

    @jit
    def _acquire(self, work: Split) -> Tile:
        """Keys that no other tile reads come from DRAM, which is fastest with few loads in flight."""
        if self._read_once(work):
            self.tiles.ring.wait_behind(self.geometry.in_flight)
        return self.tiles.acquire()

    def _give_notice(self, work: Split, block: Int32) -> None:
        if self.asks:
            ask_for_more(block == cutlass.min(NOTICE, work.blocks(self.tiles.first.rows) - 1))

    @jit
    def _gather(self, work: Split, key: Int32) -> None:
        """Each lane finds a few rows, all at once. Then eight lanes copy each row's 128 bytes of a panel."""
        sources = self._find_rows(work, key)
        tile = self._acquire(work)
        for first in cutlass.range(0, tile.rows, WARP, unroll=1):
            self._gather_rows(tile.from_row(first), tile.rows - first, sources[0])
            for i in cutlass.range_constexpr(1, cute.size(sources)):
                sources[i - 1] = sources[i]

    def _find_rows(self, work: Split, key: Int32) -> cute.Tensor:
        """Their addresses, or 0."""
        keys = [key + first + cute.arch.lane_idx() for first in range(0, self.tiles.first.rows, WARP)]
        wanted = ((key >= self._lowest(work)) & (key < work.end) for key in keys)
        found = [
            self.cache.locate(work.entry, work.walked_start + x, y) for x, y in zip(keys, wanted, strict=True)
        ]
        sources = registers(len(keys), Int64)
        for i, (page, row) in enumerate(found):
            offset = self.tma.layout.offset(Box(page, row, work.head_kv, row))
            sources[i] = select(page < 0, Int64(0), self.address + offset)
        return sources

    def _gather_rows(self, tile: Tile, count: Int32, sources: Int64) -> None:
        row, chunk = divide(cute.arch.lane_idx(), 8)
        offset = row * ROW_BYTES + ((chunk ^ row) << 4)
        for first in range(0, WARP, 4):
            source = cute.arch.shuffle_sync(sources, first + row)
            for column, panel in tile.from_row(first).panels():
                ptx(
                    "@$3 cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;",
                    panel + (offset ^ ((first & 4) << 4)),
                    source + Int64(16 * chunk) + 2 * column,
                    (source == 0) | (column + 8 * chunk >= self.tma.layout.columns),  # then it writes zeros
                    Boolean(tile.rows % WARP == 0) | (count > first & -16),
                )


def _of_lanes(head: Int32, places: cute.Tensor, first: Int32, count: int) -> Iterator[list[Int32]]:
    for lane in range(count):
        yield [head, *(cute.arch.shuffle_sync(places[i], first + lane) for i in range(3))]
