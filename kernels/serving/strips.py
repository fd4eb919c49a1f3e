"""A warp's own products, with K or V read from shared memory in strips of 16 keys."""

from collections.abc import Iterator, Sequence

from cutlass import Float32, Int32

from flash3.kernels.config import WARP_ROWS
from flash3.kernels.hopper.dsl import ptx
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed, mma, own_column, warp_row
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.quant.casts import widen

Operand = Sequence[Int32]  # the two words that a thread has of an MMA's right side: 16 deep and 8 wide


class Strips:
    """Of 16-bit values."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def scores(self, q: Packed, k: Tile, first: Int32, keys: int) -> Accumulator:
        """Q K^T. Odd and even depths are summed apart, as each MMA of a sum waits for the one before."""
        words, values = q.words(q.columns), []
        for row in range(0, keys, WARP_ROWS):
            sums = [[Float32(0.0)] * 4 for _ in range(4)]
            for i, operand in enumerate(self._keys(k, first + row)[: len(words) // 2]):
                sums[i % 4] = mma(sums[i % 4], words[i // 2 * 4 :][:4], operand, self.dtype)
            values += [even + odd for i in HALVES for even, odd in zip(sums[i], sums[i + 2], strict=True)]
        s = Accumulator.allocate(keys)
        s.assign(values)
        return s

    def accumulate(self, o: Accumulator, p: list[Int32], v: Tile, first: Int32) -> None:
        """O += P V."""
        for at in range(0, len(p), 4):
            sums, operands = o.values(), self._values(v, first + 4 * at)[: o.columns // 8]
            products = (mma(sums[4 * i :][:4], p[at:][:4], x, self.dtype) for i, x in enumerate(operands))
            o.assign([value for product in products for value in product])

    def queries(self, q: Tile) -> list[Int32]:
        """The words of a Packed matrix, in the order of depths that `scores` needs."""
        return q.read_strip(Int32(0))

    def runs(self, row: list[Float32]) -> Iterator[tuple[Int32, list[Float32]]]:
        """A thread's share of a row of O, as runs of adjacent values, each with its first column."""
        for i in range(0, len(row), 2):
            yield own_column() + 4 * i, row[i : i + 2]

    def _keys(self, k: Tile, first: Int32) -> list[Operand]:
        """For each 16 of depth: the strip's first 8 keys, and its last."""
        words = k.read_strip(first)
        return [words[i + half : i + 4 : 2] for i in range(0, len(words), 4) for half in HALVES]

    def _values(self, v: Tile, first: Int32) -> list[Operand]:
        """For each 8 columns of O."""
        words = v.read_strip(first, transposed=True)
        return [words[i : i + 2] for i in range(0, len(words), 2)]


class E4m3Strips(Strips):
    """Widened to float16 in registers, which is exact.

    ldmatrix moves pairs of bytes, so of every 16 columns a thread gets four adjacent ones of K, and ends with
    four adjacent ones of O. No thread trades any: Q is read, and O is written, in that order.
    """

    def queries(self, q: Tile) -> list[Int32]:
        upper, lower = (q.read_fours(warp_row(half)) for half in HALVES)
        return [word for pair in zip(upper, lower, strict=True) for word in pair]

    def runs(self, row: list[Float32]) -> Iterator[tuple[Int32, list[Float32]]]:
        for i in range(0, len(row), 4):
            yield 2 * own_column() + 4 * i, [row[i + j] for j in (0, 2, 1, 3)]

    def _keys(self, k: Tile, first: Int32) -> list[Operand]:
        return [widen([word]) for word in k.read_strip(first)]

    def _values(self, v: Tile, first: Int32) -> list[Operand]:
        """For each 16 columns: the even ones, and the odd."""
        words = [widen([_by_column(word)]) for word in v.read_strip(first, transposed=True)]
        return [pair for i in range(0, len(words), 2) for pair in zip(words[i], words[i + 1], strict=True)]


def _by_column(word: Int32) -> Int32:
    """Transposes the bytes of two keys and two columns."""
    return ptx("prmt.b32 $0, $1, 0, 0x3120;", word, returns=[Int32], pure=True)[0]
