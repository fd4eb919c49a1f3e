"""Queries that are not one plain 16-bit tile."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.config import PANEL
from flash3.kernels.hopper.dsl import divide, jit, load_global, ptx
from flash3.kernels.hopper.fragment import HALVES, across_quad, fold, pair_up, unpack
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box, Layout, Tma
from flash3.kernels.quant.casts import widen
from flash3.kernels.schedule import WARP
from flash3.kernels.sequence import Packing

BIAS = 127  # of a float32 or bfloat16 exponent
TOP = 14  # the exponent that a row's largest value gets in float16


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


def as_float16(words: list[Int32]) -> tuple[list[Int32], list[Float32]]:
    """A Packed matrix of bfloat16, with each row scaled by a power of two, and the factors that undo that.

    It is exact for every value that is at least 2^-31 of its row's largest.
    """
    shifts = [cutlass.max(_largest_exponent(words[half::2]) - TOP, 1 - BIAS) for half in HALVES]
    scaled = [x * _power(-shifts[(i >> 1) & 1]) for i, x in enumerate(unpack(words, "bf16"))]
    return pair_up(scaled, "f16"), [_power(shift) for shift in shifts]


def _largest_exponent(words: list[Int32]) -> Int32:
    def larger(a: Int32, b: Int32) -> Int32:
        return ptx("max.xorsign.abs.bf16x2 $0, $1, $2;", a, b, returns=[Int32], pure=True)[0]

    pair = across_quad(fold(words, larger), larger)
    return cutlass.max((pair >> 7) & 255, (pair >> 23) & 255) - BIAS


def _power(exponent: Int32) -> Float32:
    return ((exponent + BIAS) << 23).bitcast(Float32)
