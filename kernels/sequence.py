"""Where each sequence lies, and how query heads that share a KV head share a tile."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from flash3.kernels.hopper.dsl import clamp, divide, global_array, jit, select
from flash3.kernels.hopper.fragment import own_row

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

    def own(self, half: int) -> tuple[Int32, Int32]:
        """The position and the head, within the tile, of one of this thread's rows."""
        return divide(own_row(half), self.heads)
