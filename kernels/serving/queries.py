"""Loads queries that are not one plain 16-bit tile."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Int32, Int64, cute

from flash3.kernels.config import PANEL
from flash3.kernels.hopper.dsl import divide, jit, load_global
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box, Layout, Tma
from flash3.kernels.quant.casts import widen
from flash3.kernels.schedule import WARP
from flash3.kernels.sequence import Packing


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


@dataclass(frozen=True)
class WidenedQueries:
    """e4m3, which the loading warp turns into float16. Rows past the box keep what they had."""

    address: Int64
    layout: Layout
    packing: Packing

    @jit
    def load(self, tiles: TileRing, box: Box) -> None:
        tile, rows = (
            tiles.acquire(),
            cutlass.min(box.end - box.row, self.packing.positions) * self.packing.heads,
        )
        for index in cutlass.range(cute.arch.lane_idx(), rows * (tile.columns // 16), WARP, unroll=1):
            self._widen(tile, box, *divide(index, tile.columns // 16))
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        tiles.ring.publish()

    def _widen(self, tile: Tile, box: Box, row: Int32, sixteen: Int32) -> None:
        position, head = divide(row, self.packing.heads)
        offset = self.layout.offset(box._replace(row=box.row + position, head=box.head + head))
        words = widen(load_global(self.address + offset + Int64(16 * sixteen), 4))
        tile.store_chunk(row, 2 * sixteen, words[:4])
        tile.store_chunk(row, 2 * sixteen + 1, words[4:])
