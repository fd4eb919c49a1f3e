"""A warpgroup's 64-row matrix, spread over its threads' registers as WGMMA lays it out.

Warp w holds rows 16w to 16w + 15. A thread holds two of them, 8 apart, and in each two adjacent columns
out of every 8. The four threads of a quad share their rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.hopper.dsl import ptx, registers, select, thread, vector

HALVES = (0, 1)  # a thread's upper and lower row


def first_row() -> Int32:
    """Of this warp's 16."""
    return (thread() >> 5) * 16


def own_row(half: int) -> Int32:
    return first_row() + warp_row(half)


def warp_row(half: int) -> Int32:
    """The same, counted from the warp's first."""
    return ((thread() & 31) >> 2) + 8 * half


def own_column() -> Int32:
    """The first of this thread's columns."""
    return (thread() & 3) * 2


def fold(values: Sequence[Any], combine: Callable[[Any, Any], Any], arity: int = 2) -> Any:
    """Reduces as a tree, so that the instructions do not wait for one another."""
    queue = list(values)
    while len(queue) > 1:
        total, *rest = queue[:arity]
        for value in rest:
            total = combine(total, value)
        queue = [*queue[arity:], total]
    return queue[0]


def across_quad(value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Completes a row's reduction over the four threads that share the row."""
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def transpose_quad(words: Sequence[Int32]) -> list[Int32]:
    """Thread t of a quad receives word t of each of the four threads."""
    words = list(words)
    for distance in (1, 2):
        upper = (thread() & distance) != 0
        for low in (i for i in range(4) if not i & distance):
            high = low + distance
            received = cute.arch.shuffle_sync_bfly(select(upper, words[low], words[high]), distance)
            words[low], words[high] = (
                select(upper, received, words[low]),
                select(upper, words[high], received),
            )
    return words


def transpose_matrix(word: Int32) -> Int32:
    """Of a warp's 8 x 8 matrix of 16-bit values, with a row to a quad."""
    return ptx("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", word, returns=[Int32])[0]


def pair_up(values: Sequence[Float32], dtype: str) -> list[Int32]:
    """Rounds to 16 bits, two values to a word."""
    code, pairs = f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", zip(values[::2], values[1::2], strict=True)
    return [ptx(code, *pair, returns=[Int32], pure=True)[0] for pair in pairs]


def unpack(words: Sequence[Int32], dtype: str) -> list[Float32]:
    code = f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; cvt.f32.{dtype} $0, a; cvt.f32.{dtype} $1, b; }}"
    return [value for word in words for value in ptx(code, word, returns=[Float32] * 2, pure=True)]


def mma(sums: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32], dtype: str) -> list[Float32]:
    """A warp's own product, of 16 x 16 and 16 x 8, added to a piece of an Accumulator."""
    shape, result = f"m16n8k16.row.col.f32.{dtype}.{dtype}.f32", vector(0, 4)
    code = f"mma.sync.aligned.{shape} {result}, {vector(4, 4)}, {vector(8, 2)}, {result};"
    return ptx(code, *a, *b, updates=sums)


def row_dots(a: Sequence[Sequence[Int32]], b: Sequence[Sequence[Int32]], dtype: str) -> list[Float32]:
    """The dot products of this thread's two rows, of which it has the same 16-bit columns in a and in b.

    They are the diagonal of a b^T, which a warp's own MMA finds in a tenth of the instructions of FMAs.
    """
    lane, dots = cute.arch.lane_idx(), []
    for half in HALVES:
        total = [Float32(0.0)] * 4
        for i in range(0, len(b[half]), 2):
            total = mma(total, [a[0][i], a[1][i], a[0][i + 1], a[1][i + 1]], b[half][i : i + 2], dtype)
        # Quad r has row r, and its thread r // 2 has column r.
        own = select((lane & 4) == 0, total[2 * half], total[2 * half + 1])
        dots.append(cute.arch.shuffle_sync(own, (lane & 28) | (lane >> 3)))
    return dots


@dataclass(frozen=True)
class Accumulator:
    """A float32 matrix of 64 rows."""

    data: cute.Tensor
    columns: Constexpr[int]

    @staticmethod
    def allocate(columns: int, value: float | None = None) -> "Accumulator":
        return Accumulator(registers(columns // 2, Float32, value), columns)

    def copy(self) -> "Accumulator":
        copy = Accumulator.allocate(self.columns)
        copy.assign(self.values())
        return copy

    def left(self, columns: int) -> "Accumulator":
        """The same registers, but only the first columns."""
        return Accumulator(self.data, columns)

    def values(self) -> list[Float32]:
        return [self.data[i] for i in range(self.columns // 2)]

    def assign(self, values: Sequence[Float32]) -> None:
        for i, value in enumerate(values):
            self.data[i] = value

    def row(self, half: int) -> list[Float32]:
        """This thread's share of one of its rows, left to right."""
        return [self.data[i] for i in self._indices(half)]

    def set_row(self, half: int, values: Sequence[Float32]) -> None:
        for i, value in zip(self._indices(half), values, strict=True):
            self.data[i] = value

    def scale_rows(self, factors: cute.Tensor | Sequence[Float32]) -> None:
        for half in HALVES:
            factor = factors[half]
            self.set_row(half, [value * factor for value in self.row(half)])

    def subtract_from_rows(self, amounts: cute.Tensor) -> None:
        for half in HALVES:
            amount = amounts[half]
            self.set_row(half, [value - amount for value in self.row(half)])

    def add(self, column: int, other: "Accumulator", factors: Sequence[Float32]) -> None:
        """Adds what fits of another matrix from a column on, with a factor for each row."""
        for i, value in enumerate(other.values()[: (self.columns - column) // 2]):
            self.data[column // 2 + i] += value * factors[(i >> 1) & 1]

    def scale(self, factor: Float32) -> None:
        self.assign([value * factor for value in self.values()])

    def clear(self) -> None:
        self.assign([Float32(0.0)] * (self.columns // 2))

    def rounded(self, dtype: str) -> list[Int32]:
        """Pairs of 16-bit values. Word 2j + half holds columns 8j + own_column() and the next."""
        return pair_up(self.values(), dtype)

    def finished(self, dtype: str, live: Sequence[Boolean]) -> list[Int32]:
        """`rounded`, with zeros in a row that is not live. Its weights were 0, but 0 * NaN is NaN."""
        return [select(live[i & 1], word, 0) for i, word in enumerate(self.rounded(dtype))]

    def _indices(self, half: int) -> list[int]:
        return [i for i in range(self.columns // 2) if (i >> 1) & 1 == half]


@dataclass(frozen=True)
class Packed:
    """A 16-bit matrix of 64 rows, as WGMMA's left operand. A rounded Accumulator has just this layout."""

    data: cute.Tensor

    @staticmethod
    def allocate(columns: int) -> "Packed":
        return Packed(registers(columns // 4, Int32, 0))

    @staticmethod
    def of(matrix: Accumulator, dtype: str) -> "Packed":
        packed = Packed(registers(matrix.columns // 4, Int32))
        packed.assign(matrix.rounded(dtype))
        return packed

    @property
    def columns(self) -> int:
        return 4 * cute.size(self.data)

    def words(self, columns: int) -> list[Int32]:
        return [self.data[i] for i in range(columns // 4)]

    def assign(self, words: Sequence[Int32]) -> None:
        for i, word in enumerate(words):
            self.data[i] = word
