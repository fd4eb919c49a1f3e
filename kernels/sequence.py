"""Where each sequence lies, and how query heads that share a KV head share a tile."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64

from flash3.kernels.config import ROWS
from flash3.kernels.hopper.dsl import clamp, divide, global_array, jit, ptx, select, thread
from flash3.kernels.hopper.fragment import HALVES, own_row
from flash3.kernels.hopper.tma import Box, Layout

# A packed tensor has rows before its first sequence and after its last. They count as two more
# sequences, of which no row is used, so that their outputs are zeroed like any other padding.
MARGINS = 2


class Span(NamedTuple):
    """A sequence owns `rows` rows from `start`, and uses the first `used` of them."""

    start: Int32
    rows: Int32
    used: Int32


@dataclass(frozen=True)
class Sequences:
    """The queries or the keys of a batch. A dense batch is a ragged one whose two arrays are null."""

    batch: Int32
    extent: Int32  # rows of the tensor
    cu_seqlens: Int64
    seqused: Int64

    @property
    def packed(self) -> Boolean:
        return self.cu_seqlens != 0

    @jit
    def span(self, index: Int32) -> Span:
        """Lengths are clamped to the tensor, so that wrong ones cannot lead outside it."""
        real = index < self.batch
        start, end = Int32(0), self.extent
        if self.packed:
            bounds = global_array(self.cu_seqlens, Int32)
            before, after = index == self.batch + 1, index == self.batch
            if not before:
                start = clamp(bounds[index], 0, self.extent)
            if not after:
                end = clamp(bounds[select(before, 0, index + 1)], start, self.extent)
        used = select(real, end - start, 0)
        if real & (self.seqused != 0):
            used = clamp(global_array(self.seqused, Int32)[index], 0, used)
        return Span(start, end - start, used)


class Packing(NamedTuple):
    """A warpgroup's 64 rows are `positions` tokens of `heads` query heads, heads varying fastest."""

    heads: Int32
    positions: Int32
    group: Int32  # query heads to a KV head, a multiple of `heads`


class RowLayout(NamedTuple):
    """Strides, in elements, of a (batch, head, row) tensor with contiguous rows, such as the LSE."""

    batch_stride: Int64  # 0 if packed
    head_stride: Int64


@dataclass(frozen=True)
class RowValues:
    """A float32 for each row and head. With a null address it reads as 0 and takes no writes."""

    address: Int64
    layout: RowLayout

    def read(self, box: Box, inside: Boolean) -> Float32:
        code = "mov.b32 $0, 0; @$2 ld.global.f32 $0, [$1];"
        return ptx(code, self._locate(box), inside & (self.address != 0), returns=[Float32])[0]

    def write(self, box: Box, value: Float32, inside: Boolean) -> None:
        """The four threads of a quad pass the same value."""
        wanted = inside & (self.address != 0) & (thread() & 3 == 0)
        ptx("@$2 st.global.f32 [$0], $1;", self._locate(box), value, wanted)

    def _locate(self, box: Box) -> Int64:
        index = self.layout.batch_stride * Int64(box.batch) + self.layout.head_stride * Int64(box.head)
        return self.address + 4 * (index + Int64(box.row))


@dataclass(frozen=True)
class OwnRows:
    """This thread's two rows, as a position and a head within the tile."""

    positions: tuple[Int32, Int32]
    heads: tuple[Int32, Int32]
    limit: Int32  # heads that do not divide 64 leave a few rows at this position, which are nobody's

    @staticmethod
    def of(packing: Packing) -> "OwnRows":
        upper, lower = (divide(own_row(half), packing.heads) for half in HALVES)
        return OwnRows((upper[0], lower[0]), (upper[1], lower[1]), packing.positions)

    @staticmethod
    def unpacked() -> "OwnRows":
        return OwnRows((own_row(0), own_row(1)), (Int32(0), Int32(0)), Int32(ROWS))

    def at(self, box: Box, half: int) -> Box:
        return box._replace(row=box.row + self.positions[half], head=box.head + self.heads[half])

    def inside(self, box: Box, half: int) -> Boolean:
        return self.positions[half] < cutlass.min(box.end - box.row, self.limit)

    def offset(self, layout: Layout, box: Box, half: int) -> Int64:
        batch, row, head, _ = map(Int64, self.at(box, half))
        return layout.batch_stride * batch + layout.row_stride * row + layout.head_stride * head
