"""Warpgroups that stand between an e4m3 cache and the consumers, and widen each block to 16 bits.

That is exact, so queries keep their precision, and the tensor cores sum in true float32.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, cute

from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import jit, thread
from flash3.kernels.hopper.fragment import pair_up, unpack
from flash3.kernels.hopper.ring import Ring, TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.quant.casts import widen
from flash3.kernels.schedule import WARP
from flash3.kernels.work import Work

IN_FLIGHT = 4  # loads of 16 bytes a thread


def narrow_tiles(arena: Arena, variant: Variant, tiling: Tiling) -> list[Tile]:
    dims = variant.dim, variant.dim_v
    return [Tile.allocate(arena, tiling.e4m3_stages, tiling.block_keys, dim // 2) for dim in dims]


def narrow_ring(arena: Arena, tile: Tile, tiling: Tiling) -> TileRing:
    return TileRing(Ring.create(arena, tiling.e4m3_stages, readers=4 * tiling.wideners, lanes=WARP), tile)


@dataclass(frozen=True)
class Widener:
    index: Int32
    k: TileRing  # in e4m3
    v: TileRing
    buffers: Buffers
    variant: Constexpr[Variant]
    tiling: Constexpr[Tiling]

    @jit
    def serve(self, work: Work) -> None:
        for _ in cutlass.range(work.blocks(self.tiling.block_keys), unroll=1):
            self._pass_on(self.k, self.buffers.k, self.variant.qk_dtype)
            self._pass_on(self.v, self.buffers.v, self.variant.pv_dtype)

    def _pass_on(self, narrow: TileRing, wide: TileRing, dtype: str) -> None:
        """A lane takes a row and a warp 16 columns, so the swizzle leaves no bank conflict."""
        row, own, warps = thread() & 31, 4 * self.index + (thread() >> 5), 4 * self.tiling.wideners
        source, target = narrow.wait(), wide.acquire()
        sixteens = range(0, target.columns // 16, warps)
        pieces = [(first, own + sixteen) for first in range(0, target.rows, 32) for sixteen in sixteens]
        for i in range(0, len(pieces), IN_FLIGHT):
            batch = pieces[i : i + IN_FLIGHT]
            loaded = [source.from_row(first).load_chunk(row, sixteen) for first, sixteen in batch]
            for (first, sixteen), words in zip(batch, loaded, strict=True):
                words = widen(words) if dtype == "f16" else pair_up(unpack(widen(words), "f16"), dtype)
                target.from_row(first).store_chunk(row, 2 * sixteen, words[:4])
                target.from_row(first).store_chunk(row, 2 * sixteen + 1, words[4:])
        narrow.release()
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        wide.ring.publish()
