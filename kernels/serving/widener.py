"""Warpgroups that stand between an e4m3 cache and the consumers, and widen each block to 16 bits.

That is exact, so queries keep their precision, and the tensor cores sum in true float32.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, cute

from flash3.kernels.config import PANEL, Tiling, Variant
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import jit, ptx, thread, vector
from flash3.kernels.hopper.fragment import pair_up, unpack
from flash3.kernels.hopper.ring import Ring, TileRing
from flash3.kernels.hopper.tile import ROW_BYTES, Tile
from flash3.kernels.quant.casts import widen
from flash3.kernels.work import Work

IN_FLIGHT = 4  # loads of 16 bytes a thread


def narrow_tiles(arena: Arena, variant: Variant, tiling: Tiling) -> list[Tile]:
    dims = variant.dim, variant.dim_v
    return [Tile.allocate(arena, tiling.e4m3_stages, tiling.block_keys, dim // 2) for dim in dims]


def narrow_ring(arena: Arena, tile: Tile, tiling: Tiling) -> TileRing:
    return TileRing(Ring.create(arena, tiling.e4m3_stages, readers=4 * tiling.wideners), tile)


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
            self._pass_on(self.k, self.buffers.k, self.variant.dtype)
            self._pass_on(self.v, self.buffers.v, self.variant.pv_dtype)

    def _pass_on(self, narrow: TileRing, wide: TileRing, dtype: str) -> None:
        """A lane takes a row, and a warp 16 of every 64 columns, so the swizzle leaves no bank conflict."""
        row, chunk = 32 * self.index + (thread() & 31), thread() >> 5
        source, target = narrow.wait().from_row(row), wide.acquire().from_row(row)
        rows, panels = range(0, target.rows, 32 * self.tiling.wideners), range(-(-target.columns // PANEL))
        pieces = [(first * ROW_BYTES, panel) for first in rows for panel in panels]

        def address(tile: Tile, offset: int, panel: int, chunk: Int32) -> Int32:
            return tile.address + ((chunk ^ (row & 7)) << 4) + (panel * tile.panel_bytes + offset)

        for i in range(0, len(pieces), IN_FLIGHT):
            batch = pieces[i : i + IN_FLIGHT]
            loaded = [_load(address(source, at, panel // 2, chunk + panel % 2 * 4)) for at, panel in batch]
            for (at, panel), words in zip(batch, loaded, strict=True):
                words = widen(words) if dtype == "f16" else pair_up(unpack(widen(words), "f16"), dtype)
                for half in (0, 1):
                    _store(address(target, at, panel, 2 * chunk + half), words[4 * half : 4 * half + 4])
        narrow.release()
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        wide.ring.publish()


def _load(address: Int32) -> list[Int32]:
    return ptx(f"ld.shared.v4.b32 {vector(0, 4)}, [$4];", address, returns=[Int32] * 4)


def _store(address: Int32, words: list[Int32]) -> None:
    ptx(f"st.shared.v4.b32 [$0], {vector(1, 4)};", address, *words)
