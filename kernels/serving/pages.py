"""Loads blocks from the cache's pages. Slots outside the work's keys, or with no page, arrive as zeros."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from flash3.kernels.hopper.dsl import jit, ptx, select
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tile import ROW_BYTES, Tile
from flash3.kernels.hopper.tma import Box, Tma
from flash3.kernels.schedule import WARP
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.layout import Geometry
from flash3.kernels.serving.splits import Split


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

    @jit
    def load(self, work: Split, key: Int32) -> None:
        slot, count = work.walked_start + key, cutlass.min(work.end - key, self.tiles.first.rows)
        partition, alignment = self.geometry.partition, self.geometry.alignment
        early = partition.window.band(work.position, work.used, work.walked_used).begin(0) - key
        # Keys that no other tile reads come from DRAM, which is fastest with few loads in flight.
        read_once, ring = work.rows <= partition.order.tile_rows, self.tiles.ring
        ring.wait_behind(select(read_once, self.geometry.in_flight, ring.stages))
        if (alignment > 0) & (slot & (alignment - 1) == 0) & (early <= 0):
            self._copy(work, slot, count, read_once)
        else:
            self._gather(work, slot, early, count)
        cute.arch.sync_warp()
        self.tiles.ring.publish()

    def _copy(self, work: Split, slot: Int32, count: Int32, read_once: Boolean) -> None:
        """A lane to a piece."""
        first = cute.arch.lane_idx() * self.tma.box_rows
        page, row = self.cache.locate(work.entry, slot + first, first < count)
        end = row + select(page < 0, 0, cutlass.min(count - first, self.tma.box_rows))
        box, tile = Box(cutlass.max(page, 0), row, work.head_kv, end), self.tiles.acquire()
        self.tma.fill_by_lanes(tile, first, box, self.tiles.ring, read_once)

    def _gather(self, work: Split, slot: Int32, begin: Int32, end: Int32) -> None:
        """Each lane finds some of the block's rows. Then eight lanes copy each row's 128 bytes of a panel."""
        keys = self.tiles.first.rows
        rows = (first + cute.arch.lane_idx() for first in range(0, keys, WARP))
        found = [self.cache.locate(work.entry, slot + row, (row >= begin) & (row < end)) for row in rows]
        tile = self.tiles.acquire()
        for first, (page, row) in zip(range(0, keys, WARP), found, strict=True):
            source = self.address + self.tma.layout.offset(Box(page, row, work.head_kv, row))
            self._gather_rows(
                tile.from_row(first), min(WARP, keys - first), select(page < 0, Int64(0), source)
            )
        ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", self.tiles.ring.full)

    def _gather_rows(self, tile: Tile, count: int, sources: Int64) -> None:
        row, chunk = cute.arch.lane_idx() >> 3, cute.arch.lane_idx() & 7
        offset = row * ROW_BYTES + ((chunk ^ row) << 4)
        for first in range(0, count, 4):
            source = cute.arch.shuffle_sync(sources, first + row)
            for column, panel in tile.from_row(first).panels():
                ptx(
                    "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;",
                    panel + (offset ^ ((first & 4) << 4)),
                    source + Int64(16 * chunk) + 2 * column,
                    (source == 0) | (column + 8 * chunk >= self.tma.layout.columns),  # then it writes zeros
                )
