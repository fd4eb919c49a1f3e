"""TMA: copies between a (batch, row, head, column) tensor and tiles, cut off at any row.

TMA checks a box against the tensor's extents: it loads zeros past them and stores nothing. A sequence in
a packed batch, though, ends in the middle of the tensor, and its neighbour may hold NaN. So the map gets a
second row axis, `end`, and its base moves back by the whole extent R. Row r of a tensor cut off at row
`end` is addressed as (R + r - end) + end - R = r, and the first term leaves its extent just when r >= end.
The idea of an extra axis is from Triton's ragged descriptors.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float16, Int32, Int64, cute
from cutlass.experimental.cuda import tensor_map
from cutlass.experimental.cuda.tensor_map import TensorMap

from flash3.kernels.config import PANEL
from flash3.kernels.hopper.dsl import ptx, vector
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tile import ROW_BYTES, Tile

ELECT = ".reg .pred one; elect.sync _|one, -1; @one"


class Layout(NamedTuple):
    """Extents, and strides in bytes. Columns are contiguous; a packed tensor has a batch stride of 0."""

    batch: Int32
    rows: Int32
    heads: Int32
    columns: Int32
    batch_stride: Int64
    row_stride: Int64
    head_stride: Int64


class Box(NamedTuple):
    """Where a tile starts, and the row at which its sequence ends."""

    batch: Int32
    row: Int32
    head: Int32
    end: Int32


def describe(address: Int64, layout: Layout, rows: Int32 | int, heads: Int32 | int = 1) -> TensorMap:
    """Host side: the map for tiles of `rows` rows of `heads` heads each, heads varying fastest."""
    strides = (layout.head_stride, layout.row_stride, layout.row_stride, layout.batch_stride)
    return tensor_map.create_tensor_map_tiled(
        address - layout.row_stride * Int64(layout.rows),
        Float16,  # any 16-bit type copies alike
        global_dims=[layout.columns, layout.heads, layout.rows, layout.rows + 1, layout.batch],
        global_strides=[stride >> 4 for stride in strides],
        box_dims=[PANEL, heads, rows, 1, 1],
        swizzle=tensor_map.TensorMapSwizzle.s128b,
        l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
    )


@dataclass(frozen=True)
class Tma:
    """Device side. A whole warp calls each method, and one lane issues the copy."""

    descriptor: Int64
    extent: Int32  # the tensor's rows
    box_rows: Int32  # rows of a tile that a copy fills

    @staticmethod
    def bind(description: TensorMap, extent: Int32, box_rows: Int32 | int) -> "Tma":
        return Tma(Int64(description.get_ptr().toint()), extent, Int32(box_rows))

    def warm(self) -> None:
        ptx("prefetch.tensormap [$0];", self.descriptor)

    def load(self, tiles: TileRing, box: Box) -> None:
        """Fills the ring's next stage, as soon as it is free."""
        tile, full = tiles.acquire(), tiles.ring.full
        panels = list(tile.panels())
        size = self.box_rows * (ROW_BYTES * len(panels))
        ptx(f"{{ {ELECT} mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1; }}", full, size)
        copy = "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        for column, address in panels:
            self._issue(f"{copy} [$6], [$0, {vector(1, 5)}], [$7]", box, column, address, full)
        tiles.ring.advance()

    def prefetch(self, tile: Tile, box: Box) -> None:
        """Brings a tile as far as L2."""
        for column, _ in tile.panels():
            self._issue(f"cp.async.bulk.prefetch.tensor.5d.L2.global [$0, {vector(1, 5)}]", box, column)

    def store(self, tile: Tile, box: Box) -> None:
        copy = "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
        for column, address in tile.panels():
            self._issue(f"{copy} [$0, {vector(1, 5)}], [$6]", box, column, address)
        cute.arch.cp_async_bulk_commit_group()

    def _issue(self, instruction: str, box: Box, column: int, *addresses: Int32) -> None:
        coordinates = (column, box.head, self.extent + box.row - box.end, box.end, box.batch)
        ptx(f"{{ {ELECT} {instruction}; }}", self.descriptor, *coordinates, *addresses)
