"""TMA: copies between a (batch, row, head, column) tensor and tiles, cut off at any row.

TMA checks a box against its map's extents: it loads zeros past them and stores nothing. A sequence in a
packed batch, though, ends in the middle of the tensor, and its neighbour may hold NaN. So the map claims
EXTENT rows, and each copy slides them to end just where its sequence does. The slide is a 64-bit byte
offset, which may wrap, spelled as the coordinates on two further axes. The idea is from Triton's ragged
descriptors. The map's base must stay a real address: a box that is wholly outside still touches it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Float16, Int32, Int64, cute
from cutlass.experimental.cuda import tensor_map
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.experimental.cuda.tensor_map import TensorMapL2Promotion as Promotion

from flash3.kernels.config import PANEL, tile_bytes
from flash3.kernels.hopper.dsl import ELECT, ptx, select, vector
from flash3.kernels.hopper.ring import Ring, TileRing
from flash3.kernels.hopper.tile import ROW_BYTES, Tile

LOAD = "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
PREFETCH = "cp.async.bulk.prefetch.tensor.5d.L2.global"
PLACE = f"[$0, {vector(1, 5)}]"  # the map, and the coordinates in it
EXTENT = 1 << 30
SLIDE_SHIFTS = (4, 34)  # log2 of the two further axes' strides; 30 bits each make up the 64


class Layout(NamedTuple):
    """Extents, and strides in bytes. Columns are contiguous; a packed tensor has a batch stride of 0."""

    rows: Int32
    heads: Int32
    columns: Int32
    batch_stride: Int64
    row_stride: Int64
    head_stride: Int64

    def offset(self, box: "Box") -> Int64:
        batch, row, head, _ = map(Int64, box)
        return self.batch_stride * batch + self.row_stride * row + self.head_stride * head


class Box(NamedTuple):
    """Where a tile starts, and the row at which its sequence ends."""

    batch: Int32
    row: Int32
    head: Int32
    end: Int32


def describe(
    address: Int64, layout: Layout, rows: Int32 | int, heads: Int32 | int = 1, fetch: Int32 | int = 128
) -> TensorMap:
    """Host side: the map for tiles of `rows` rows of `heads` heads each, heads varying fastest.

    L2 fetches this many bytes at a time: 64 or 128.
    """
    strides = (layout.head_stride, layout.row_stride, *(1 << shift for shift in SLIDE_SHIFTS))
    return tensor_map.create_tensor_map_tiled(
        address,
        Float16,  # any 16-bit type copies alike
        global_dims=[layout.columns, layout.heads, EXTENT, EXTENT, EXTENT],
        global_strides=[Int64(stride >> 4) for stride in strides],
        box_dims=[PANEL, heads, rows, 1, 1],
        swizzle=tensor_map.TensorMapSwizzle.s128b,
        l2_promotion=select(Int32(fetch) == 64, int(Promotion.l2_64b), int(Promotion.l2_128b)),
    )


@dataclass(frozen=True)
class Tma:
    """Device side. A whole warp calls each method, and one lane issues the copy."""

    descriptor: Int64
    layout: Layout
    box_rows: Int32  # rows of a tile that a copy fills
    policy: Int64 | None = None  # of L2, for loads and stores

    @staticmethod
    def bind(
        description: TensorMap, layout: Layout, box_rows: Int32 | int, policy: Int64 | None = None
    ) -> "Tma":
        descriptor = Int64(description.get_ptr().toint())
        ptx("@$1 prefetch.tensormap [$0];", descriptor, cute.arch.thread_idx()[0] == 0)
        return Tma(descriptor, layout, Int32(box_rows), policy)

    def load(self, tiles: TileRing, box: Box) -> None:
        """Fills the ring's next stage, as soon as it is free."""
        self.fill(tiles.acquire(), box, tiles.ring)
        tiles.ring.publish()

    def fill(self, tile: Tile, box: Box, ring: Ring) -> None:
        """Starts a copy into an acquired stage, which is full once it is published and all have landed."""
        ring.expect(self.box_rows * (ROW_BYTES * len(list(tile.panels()))))
        self._copy_in(tile, self.locate(box), ring)

    def fill_in_pieces(self, tile: Tile, rows: int, places: Iterable[list[Int32]], ring: Ring) -> None:
        """The same, for a tile of several boxes of so many rows, which have been located."""
        ring.expect(tile_bytes(tile.rows, tile.columns))
        for i, place in enumerate(places):
            self._copy_in(tile.from_row(i * rows), place, ring)

    def prefetch(self, columns: int, box: Box, by_lanes: Boolean | None = None) -> None:
        """Brings a tile as far as L2. With `by_lanes`, each lane for which it holds brings its own."""
        for column in range(0, columns, PANEL):
            if by_lanes is None:
                self._issue(PREFETCH, PLACE, self.locate(box), column)
            else:
                ptx(f"@$6 {PREFETCH} {PLACE};", self.descriptor, column, *self.locate(box), by_lanes)

    def store(self, tile: Tile, box: Box, first_column: int) -> None:
        for column, address in tile.panels():
            self._issue(STORE, f"{PLACE}, [$6]", self.locate(box), first_column + column, address)
        cute.arch.cp_async_bulk_commit_group()

    def locate(self, box: Box) -> list[Int32]:
        """The coordinates after the column."""
        slide = self.layout.batch_stride * Int64(box.batch) + self.layout.row_stride * Int64(box.end - EXTENT)
        digits = (Int32(slide >> shift) & (EXTENT - 1) for shift in SLIDE_SHIFTS)
        return [box.head, EXTENT + box.row - box.end, *digits]

    def _copy_in(self, tile: Tile, place: list[Int32], ring: Ring) -> None:
        for column, address in tile.panels():
            self._issue(LOAD, f"[$6], {PLACE}, [$7]", place, column, address, ring.full)

    def _issue(self, opcode: str, operands: str, place: list[Int32], column: int, *others: Any) -> None:
        inputs = [self.descriptor, column, *place, *others]
        if self.policy is not None:
            opcode, operands = f"{opcode}.L2::cache_hint", f"{operands}, ${len(inputs)}"
            inputs.append(self.policy)
        ptx(f"{{ {ELECT} {opcode} {operands}; }}", *inputs)


def cache_policy(read_once: Boolean) -> Int64:
    """What is read once is the first to leave L2."""
    code = "createpolicy.fractional.L2::evict_{}.b64 $0;"
    return select(
        read_once, *(ptx(code.format(x), returns=[Int64], pure=True)[0] for x in ("first", "normal"))
    )
