"""Which keys a query sees: the bounds of a tile's walk and the test of each element, side by side."""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32

from flash3.kernels.hopper.dsl import divide, ptx, select
from flash3.kernels.hopper.fragment import Accumulator, own_column


class Window(NamedTuple):
    """Distances from the diagonal. An unbounded side is one too long to bind; causal has right = 0."""

    left: Int32
    right: Int32

    @property
    def width(self) -> Int32:
        return self.left + self.right

    def band(self, first: Int32, rows: Int32, columns: Int32) -> "Band":
        """From row `first` of a rows x columns matrix, whose diagonal ends at the bottom right."""
        diagonal = first + columns - rows
        return Band(diagonal - self.left, diagonal + self.right + 1, columns)


@dataclass(frozen=True)
class ChunkedWindow:
    """A window that also keeps each query to the keys of its own chunk. Chunks count from key 0."""

    left: Int32
    right: Int32
    size: Int32
    transposed: Constexpr[bool]  # rows are keys

    @property
    def width(self) -> Int32:
        return cutlass.min(self.left + self.right, self.size)

    def band(self, first: Int32, rows: Int32, columns: Int32) -> "Band":
        band, lag = Window(self.left, self.right).band(first, rows, columns), columns - rows
        place, shift = (first, lag) if self.transposed else (first + lag, Int32(0))
        return ChunkedBand(band.low, band.high, columns, self.size, place, shift)


@dataclass(frozen=True)
class Band:
    """A window on one sequence, seen from some tile. Each row sees one range of the `columns` that there
    are, and neither end of it falls from row to row."""

    low: Int32
    high: Int32
    columns: Int32

    def begin(self, row: Int32 | int) -> Int32:
        return self.low + row

    def end(self, row: Int32 | int) -> Int32:
        return cutlass.min(self.high + row, self.columns)

    def reach(self, rows: Int32) -> tuple[Int32, Int32]:
        """The range of columns that any of the first `rows` rows sees. If there is none, it is empty."""
        begin = cutlass.max(self.begin(0), 0)
        return begin, select(rows > 0, cutlass.max(self.end(rows - 1), begin), begin)

    def cuts(self, rows: Int32, column: Int32, width: int) -> Boolean:
        """Whether any of the first `rows` rows misses any of the `width` columns from `column`."""
        return (column < self.begin(rows - 1)) | (column + width > self.end(0))

    def apply(
        self,
        scores: Accumulator,
        rows: list[Int32],
        column: Int32,
        hidden: float = -math.inf,
        used: Int32 | None = None,
    ) -> None:
        """Replaces what is hidden in a block from `column`. This thread holds the two `rows`; if `used` is
        given, rows from there on see nothing."""
        origin = column + own_column()
        for half, row in enumerate(rows):
            begin = _count_below(self.begin(row) - origin)
            end = _count_below(self.end(row) - origin)
            if used is not None:
                end = select(row < used, end, 0)
            values = scores.row(half)
            # One bit a score: R2P then sets seven predicates at once, where comparing takes two apiece.
            seen = [_ones(end - i) & ~_ones(begin - i) for i in range(0, len(values), 32)]
            scores.set_row(
                half, [_keep(value, seen[i // 32], i % 32, hidden) for i, value in enumerate(values)]
            )


@dataclass(frozen=True)
class ChunkedBand(Band):
    size: Int32
    place: Int32  # of row 0, among the keys
    shift: Int32  # from a key's index to the column at its position

    def begin(self, row: Int32 | int) -> Int32:
        return cutlass.max(super().begin(row), self._chunk(row))

    def end(self, row: Int32 | int) -> Int32:
        return cutlass.min(super().end(row), self._chunk(row) + self.size)

    def _chunk(self, row: Int32 | int) -> Int32:
        """The first column of the row's chunk."""
        place = self.place + row
        return select(place < 0, -self.size, place - divide(place, self.size)[1]) + self.shift


def _count_below(limit: Int32) -> Int32:
    """How many of the columns 0, 1, 8, 9, 16, ... lie below `limit`; not positive if none does."""
    return (limit >> 3) * 2 + cutlass.min(limit & 7, 2)


def _ones(count: Int32) -> Int32:
    return ptx("bmsk.clamp.b32 $0, 0, $1;", cutlass.max(count, 0), returns=[Int32], pure=True)[0]


def _keep(score: Float32, bits: Int32, index: int, hidden: float) -> Float32:
    test = f".reg .b32 bit; .reg .pred seen; and.b32 bit, $2, {1 << index}; setp.ne.b32 seen, bit, 0;"
    return ptx(
        f"{{ {test} selp.f32 $0, $1, 0f{struct.pack('>f', hidden).hex()}, seen; }}",
        score,
        bits,
        returns=[Float32],
        pure=True,
    )[0]
