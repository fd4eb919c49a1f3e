"""Which keys a query sees: the bounds of a tile's walk and the test of each element, side by side."""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32

from flash3.kernels.hopper.dsl import ptx, select
from flash3.kernels.hopper.fragment import Accumulator, own_column


class Window(NamedTuple):
    """Distances from the diagonal. An unbounded side is one too long to bind; causal has right = 0."""

    left: Int32
    right: Int32


@dataclass(frozen=True)
class Band:
    """A window on one sequence, seen from some tile: its row r sees the columns from `low + r` up to
    but not including `high + r`, of the `columns` that there are."""

    low: Int32
    high: Int32
    columns: Int32

    @staticmethod
    def at(window: Window, first: Int32, rows: Int32, columns: Int32) -> "Band":
        """From row `first` of a rows x columns matrix, whose diagonal ends at the bottom right."""
        diagonal = first + columns - rows
        return Band(diagonal - window.left, diagonal + window.right + 1, columns)

    def reach(self, rows: Int32) -> tuple[Int32, Int32]:
        """The range of columns that any of the first `rows` rows sees. If there is none, it is empty."""
        begin = cutlass.max(self.low, 0)
        end = cutlass.min(self.high + rows - 1, self.columns)
        return begin, select(rows > 0, cutlass.max(end, begin), begin)

    def cuts(self, rows: Int32, column: Int32, width: int) -> Boolean:
        """Whether any of the first `rows` rows misses any of the `width` columns from `column`."""
        return (column < self.low + rows - 1) | (column + width > cutlass.min(self.high, self.columns))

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
            begin = _count_below(self.low + row - origin)
            end = _count_below(cutlass.min(self.high + row, self.columns) - origin)
            if used is not None:
                end = select(row < used, end, 0)
            values = scores.row(half)
            # One bit a score: R2P then sets seven predicates at once, where comparing takes two apiece.
            seen = [_ones(end - i) & ~_ones(begin - i) for i in range(0, len(values), 32)]
            scores.set_row(
                half, [_keep(value, seen[i // 32], i % 32, hidden) for i, value in enumerate(values)]
            )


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
