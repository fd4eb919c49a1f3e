"""Where each sequence lies, and how query heads that share a KV head share a tile."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from flash3.kernels.config import MARGINS, ROWS
from flash3.kernels.hopper.dsl import (
    clamp,
    divide,
    global_array,
    jit,
    load_global,
    load_or,
    ptx,
    select,
    thread,
)
from flash3.kernels.hopper.fragment import HALVES, own_row, warp_row
from flash3.kernels.hopper.tma import Box, Layout


def load_entry(array: Int64, index: Int32, default: Int32, wanted: Boolean, fresh: bool) -> Int32:
    """Of an array that may be null. With no branch, several such loads overlap."""
    return load_or(array + 4 * Int64(index), default, wanted & (array != 0), fresh)


class Span(NamedTuple):
    """A sequence owns `rows` rows from `start`, and uses the first `used` of them."""

    start: Int32
    rows: Int32
    used: Int32


class Spans(Protocol):
    def span(self, index: Int32, /) -> Span: ...


@dataclass(frozen=True)
class Sequences:
    """The queries or the keys of a batch. A dense batch is a ragged one whose two arrays are null."""

    batch: Int32
    extent: Int32  # rows of the tensor
    cu_seqlens: Int64
    seqused: Int64
    fresh: Constexpr[bool] = False  # the arrays may be changing

    @property
    def packed(self) -> Boolean:
        return self.cu_seqlens != 0

    @property
    def uniform(self) -> Boolean:
        return (self.cu_seqlens | self.seqused) == 0

    @property
    def count(self) -> Int32:
        return self.batch + select(self.packed, MARGINS, 0)

    def span(self, index: Int32) -> Span:
        """Lengths are clamped to the tensor, so that wrong ones cannot lead outside it."""
        real, before, after = index < self.batch, index == self.batch + 1, index == self.batch
        start = load_entry(self.cu_seqlens, index, Int32(0), ~before, self.fresh)
        end = load_entry(self.cu_seqlens, select(before, 0, index + 1), self.extent, ~after, self.fresh)
        used = load_entry(self.seqused, index, select(real, self.extent, 0), real, self.fresh)
        start = clamp(start, 0, self.extent)
        end = clamp(end, start, self.extent)
        used = clamp(used, 0, end - start)
        return Span(start, end - start, used)


class Slots(NamedTuple):
    """Room for each sequence in whole blocks of some size, found with no prefix sum: a packed sequence
    starts at the block of its first row, plus one for each sequence before it."""

    count: Int32
    sequence_stride: Int32  # 1 if packed

    def first(self, sequence: Int32, start: Int32, size: int) -> Int32:
        return divide(start, size)[0] + sequence * self.sequence_stride

    @jit
    def owner(self, slot: Int32, sequences: Sequences, size: Constexpr[int]) -> Int32:
        """The last sequence that starts at or before the slot, or else the first."""
        low, high = divide(slot, cutlass.max(self.sequence_stride, 1))[0], Int32(0)
        if sequences.packed:
            low, high = Int32(0), sequences.batch - 1
        while low < high:
            middle = (low + high + 1) >> 1
            reached = self.first(middle, global_array(sequences.cu_seqlens, Int32)[middle], size) <= slot
            low, high = select(reached, middle, low), select(reached, high, middle - 1)
        return low


class Packing(NamedTuple):
    """A warpgroup's 64 rows are `positions` tokens of `heads` query heads, heads varying fastest."""

    heads: Int32
    positions: Int32
    group: Int32  # query heads to a KV head, a multiple of `heads`

    @property
    def rows(self) -> Int32:
        return self.heads * self.positions


class RowLayout(NamedTuple):
    """Strides, in elements, of a (batch, head, row) tensor with contiguous rows, such as the LSE."""

    batch_stride: Int64  # 0 if packed
    head_stride: Int64


@dataclass(frozen=True)
class RowValues:
    """A float32 for each row and head. With a null address it reads as a default and takes no writes."""

    address: Int64
    layout: RowLayout
    fresh: Constexpr[bool] = False  # one kernel reads them while another writes

    def read(self, box: Box, inside: Boolean, default: float = 0.0) -> Float32:
        return load_or(self.locate(box), Float32(default), inside & (self.address != 0), self.fresh)

    def write(self, box: Box, value: Float32, inside: Boolean) -> None:
        """The four threads of a quad pass the same value."""
        self.store(box, value, inside & (thread() & 3 == 0))

    def store(self, box: Box, value: Float32, wanted: Boolean) -> None:
        code = f"@$2 st{'.relaxed.gpu' * self.fresh}.global.f32 [$0], $1;"
        ptx(code, self.locate(box), value, wanted & (self.address != 0))

    def locate(self, box: Box) -> Int64:
        index = self.layout.batch_stride * Int64(box.batch) + self.layout.head_stride * Int64(box.head)
        return self.address + 4 * (index + Int64(box.row))


@dataclass(frozen=True)
class OwnRows:
    """This thread's two rows, as a position and a head within the tile."""

    packed: Int32 | None  # a byte for each, as registers are short; None if the tile has one head
    limit: Int32  # heads that do not divide 64 leave a few rows at this position, which are nobody's

    @staticmethod
    def of(packing: Packing, thin: bool = False) -> "OwnRows":
        """All warps have the same rows of a thin tile."""
        upper, lower = (divide((warp_row if thin else own_row)(half), packing.heads) for half in HALVES)
        return OwnRows(upper[0] | lower[0] << 8 | upper[1] << 16 | lower[1] << 24, packing.positions)

    @staticmethod
    def unpacked() -> "OwnRows":
        return OwnRows(None, Int32(ROWS))

    @property
    def positions(self) -> list[Int32]:
        return [own_row(half) if self.packed is None else self._byte(half) for half in HALVES]

    @property
    def heads(self) -> list[Int32]:
        return [Int32(0) if self.packed is None else self._byte(2 + half) for half in HALVES]

    def _byte(self, index: int) -> Int32:
        """Not pure, or the compiler would unpack them all ahead of the loops."""
        return ptx(f"bfe.u32 $0, $1, {8 * index}, 8;", self.packed, returns=[Int32])[0]

    def at(self, box: Box, half: int) -> Box:
        return box._replace(row=box.row + self.positions[half], head=box.head + self.heads[half])

    def inside(self, box: Box, half: int) -> Boolean:
        return self.positions[half] < cutlass.min(box.end - box.row, self.limit)

    def read(self, address: Int64, layout: Layout, box: Box, half: int, columns: int) -> list[Int32]:
        """This thread's quarter of a 16-bit row: of every 32 columns, 8 adjacent ones. Zeros if outside."""
        column, inside = (thread() & 3) * 8, self.inside(box, half)
        address += layout.offset(self.at(box, half)) + Int64(2 * column)
        loads = (
            load_global(address + 2 * i, 4, inside & (column + i < layout.columns))
            for i in range(0, columns, 32)
        )
        return [word for words in loads for word in words]
