"""A warpgroup that stands between an e4m3 cache and the consumers, and widens each block to float16.

That is exact, so queries keep their precision, and the tensor cores sum in true float32.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, cute

from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import jit, thread
from flash3.kernels.hopper.ring import Ring, TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.quant.casts import widen
from flash3.kernels.schedule import WARP
from flash3.kernels.work import Work

IN_FLIGHT = 4  # loads of 16 bytes a thread


def narrow_tiles(arena: Arena, variant: Variant, tiling: Tiling) -> list[Tile]:
    return [Tile.allocate(arena, tiling.e4m3_stages, *shape) for shape in tiling.e4m3_tiles(variant)]


def narrow_ring(arena: Arena, tile: Tile, tiling: Tiling) -> TileRing:
    return TileRing(Ring.create(arena, tiling.e4m3_stages, readers=4, lanes=WARP), tile)


@dataclass(frozen=True)
class Widener:
    k: TileRing  # in e4m3
    v: TileRing
    buffers: Buffers
    tiling: Constexpr[Tiling]

    @jit
    def serve(self, work: Work) -> None:
        for _ in cutlass.range(work.blocks(self.tiling.block_keys), unroll=1):
            self._pass_on(self.k, self.buffers.k)
            self._pass_on(self.v, self.buffers.v)

    def _pass_on(self, narrow: TileRing, wide: TileRing) -> None:
        """A lane takes a row and a warp 16 columns, so the swizzle leaves no bank conflict."""
        row, own = thread() & 31, thread() >> 5
        source, target = narrow.wait(), wide.acquire()
        sixteens = range(0, target.columns // 16, 4)
        pieces = [(first, own + sixteen) for first in range(0, target.rows, 32) for sixteen in sixteens]
        for i in range(0, len(pieces), IN_FLIGHT):
            batch = pieces[i : i + IN_FLIGHT]
            loaded = [source.from_row(first).load_chunk(row, sixteen) for first, sixteen in batch]
            for (first, sixteen), words in zip(batch, loaded, strict=True):
                words = widen(words)
                target.from_row(first).store_chunk(row, 2 * sixteen, words[:4])
                target.from_row(first).store_chunk(row, 2 * sixteen + 1, words[4:])
        narrow.release()
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        wide.ring.publish()
