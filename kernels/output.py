"""Writes a warpgroup's finished rows to global memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutlass import Constexpr, Int32, Int64, cute

from flash3.kernels.hopper.dsl import jit, store_global, thread, warp
from flash3.kernels.hopper.fragment import HALVES, transpose_quad
from flash3.kernels.hopper.ring import sync_warpgroup
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box, Layout, Tma
from flash3.kernels.sequence import OwnRows


@dataclass(frozen=True)
class Direct:
    """From registers. Somewhat slower than staging, but it needs no shared memory."""

    address: Int64
    layout: Layout
    rows: OwnRows

    def write(self, box: Box, words: Sequence[Int32]) -> None:
        """A quad trades pieces until each thread has 16 adjacent bytes."""
        column = (thread() & 3) * 8
        for half in HALVES:
            address = self.address + self.layout.offset(self.rows.at(box, half)) + Int64(2 * column)
            row = list(words[half::2])
            for i in range(0, len(row), 4):
                chunk = transpose_quad((row[i : i + 4] * 2)[:4])
                inside = self.rows.inside(box, half) & (column + 8 * i < self.layout.columns)
                store_global(address + 16 * i, chunk, inside)

    def close(self) -> None:
        """Nothing is left in flight."""


@dataclass(frozen=True)
class Staged:
    """Through a tile of the warpgroup's own, and TMA."""

    tma: Tma
    tile: Tile
    warpgroup: Int32
    turn: Constexpr[int] = 1  # how many Staged outputs the warpgroup writes in rotation

    def write(self, box: Box, words: Sequence[Int32]) -> None:
        """In pieces, if the rows are wider than the tile."""
        for first in range(0, 4 * len(words), self.tile.columns):
            self._write_piece(box, first, words[first // 4 : (first + self.tile.columns) // 4])

    @jit
    def _write_piece(self, box: Box, first: Constexpr[int], words: Sequence[Int32]) -> None:
        tile = replace(self.tile, columns=4 * len(words))
        cute.arch.cp_async_bulk_wait_group(self.turn - 1, read=True)
        sync_warpgroup(self.warpgroup)
        tile.write(words)
        cute.arch.fence_view_async_shared()
        sync_warpgroup(self.warpgroup)
        if warp() & 3 == 0:
            self.tma.store(tile, box, first)

    def close(self) -> None:
        """Shared memory must outlive the copies that read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)


Output = Direct | Staged
