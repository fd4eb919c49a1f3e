"""Loads blocks from the cache's pages. Slots outside the work's keys, or with no page, arrive as zeros."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Int32, Int64, cute

from flash3.kernels.config import PANEL
from flash3.kernels.hopper.dsl import jit, ptx, select
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tile import ROW_BYTES, Tile
from flash3.kernels.hopper.tma import Box, Tma
from flash3.kernels.schedule import WARP
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.splits import Split


@dataclass(frozen=True)
class Pages:
    """K or V. TMA copies a block in pieces that each lie in one page; where none would, lanes gather it."""

    cache: Cache
    tma: Tma
    alignment: Int32
    address: Int64
    tiles: TileRing

    @jit
    def load(self, work: Split, key: Int32) -> None:
        slot, count = work.walked_start + key, cutlass.min(work.end - key, self.tiles.first.rows)
        if (self.alignment > 0) & (slot & (self.alignment - 1) == 0):
            self._copy(work, slot, count)
        else:
            self._gather(work, slot, count)
        self.tiles.ring.publish()

    @jit
    def _copy(self, work: Split, slot: Int32, count: Int32) -> None:
        size, lane = self.tma.box_rows, cute.arch.lane_idx()
        pages, rows = self.cache.locate(work.entry, slot + lane * size, lane * size < count)
        tile, piece = self.tiles.acquire(), Int32(0)
        for first in cutlass.range(0, tile.rows, size, unroll=1):
            page, row = cute.arch.shuffle_sync(pages, piece), cute.arch.shuffle_sync(rows, piece)
            end = row + select(page < 0, 0, cutlass.min(count - first, size))
            self.tma.fill(
                tile.from_row(first), Box(cutlass.max(page, 0), row, work.head_kv, end), self.tiles.ring
            )
            piece += 1

    def _gather(self, work: Split, slot: Int32, count: Int32) -> None:
        """Each lane finds some rows. Then eight lanes copy each row's 128 bytes of a panel."""
        lane, keys = cute.arch.lane_idx(), self.tiles.first.rows
        found = [
            self.cache.locate(work.entry, slot + first + lane, first + lane < count)
            for first in range(0, keys, WARP)
        ]
        tile = self.tiles.acquire()
        for first, (page, row) in zip(range(0, keys, WARP), found, strict=True):
            source = self.address + self.tma.layout.offset(Box(page, row, work.head_kv, row))
            self._gather_rows(
                tile.from_row(first), min(WARP, keys - first), select(page < 0, Int64(0), source)
            )
        ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", self.tiles.ring.full)
        cute.arch.sync_warp()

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


@dataclass(frozen=True)
class LatentQueries:
    """Q in a tile's first panel, and QV in the others."""

    q: Tma
    qv: Tma

    def load(self, tiles: TileRing, box: Box) -> None:
        tile = tiles.acquire()
        self.q.fill(tile.panel(0), box, tiles.ring)
        self.qv.fill(replace(tile.panel(1), columns=tile.columns - PANEL), box, tiles.ring)
        tiles.ring.publish()
