"""A 16-bit matrix in shared memory, in the one layout that TMA, WGMMA and ldmatrix all read at full speed.

It is cut into panels of 64 columns. A panel's rows are 128 bytes, whose eight 16-byte chunks are
permuted by XOR with the row's low three bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from flash3.kernels.config import PANEL, tile_bytes
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import jit, load_shared, ptx, store_shared, thread, vector
from flash3.kernels.hopper.fragment import first_row, own_row

ROW_BYTES = 2 * PANEL


@dataclass(frozen=True)
class Tile:
    address: Int32
    rows: Constexpr[int]
    columns: Constexpr[int]
    transposed: Constexpr[bool] = False

    @staticmethod
    def allocate(arena: Arena, count: int, rows: int, columns: int) -> "Tile":
        """The first of `count` tiles, aligned to the 8 rows after which the permutation repeats."""
        return Tile(arena.take(count * tile_bytes(rows, columns), 8 * ROW_BYTES), rows, columns)

    def nth(self, index: Int32 | int) -> "Tile":
        return replace(self, address=self.address + index * tile_bytes(self.rows, self.columns))

    def from_row(self, row: Int32 | int) -> "Tile":
        """The part from a multiple of 8 rows on. `rows` stays, as the distance between panels."""
        return replace(self, address=self.address + row * ROW_BYTES)

    def panel(self, index: Int32 | int) -> "Tile":
        return replace(self, address=self.address + index * self.panel_bytes, columns=PANEL)

    @property
    def T(self) -> "Tile":
        """The same memory, which a GEMM is to read with rows and columns exchanged."""
        return replace(self, transposed=not self.transposed)

    @property
    def panel_bytes(self) -> int:
        return self.rows * ROW_BYTES

    def panels(self) -> Iterator[tuple[int, Int32]]:
        """Each panel's first column and address."""
        for index, column in enumerate(range(0, self.columns, PANEL)):
            yield column, self.address + index * self.panel_bytes

    def read(self) -> list[Int32]:
        """The first 64 rows, as the words of a Packed matrix."""
        return self.read_strip(first_row())

    def read_strip(self, first: Int32, transposed: bool = False) -> list[Int32]:
        """A warp reads 16 rows. Each word is from an 8 x 8 matrix: upper, lower, and on to the right."""
        code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {vector(0, 4)}, [$4];"
        return [word for at in self._lane_addresses(first) for word in ptx(code, at, returns=[Int32] * 4)]

    def read_fours(self, row: Int32) -> list[Int32]:
        """A quad reads a row: of every 16 columns, a thread has 4 adjacent ones."""
        addresses = self._chunks(row, (thread() >> 1) & 1, 16)
        return [word for at in addresses for word in load_shared(at + 8 * (thread() & 1), [Int32] * 2)]

    def read_row(self, half: int) -> list[Int32]:
        """A quarter of one of this thread's two rows: of every 32 columns, 8 adjacent ones."""
        addresses = self._chunks(own_row(half), thread() & 3, 32)
        return [word for at in addresses for word in load_shared(at, [Int32] * 4)]

    def load_chunk(self, row: Int32, chunk: Int32) -> list[Int32]:
        """The row's chunk-th 16 bytes."""
        return load_shared(self._chunk(row, chunk), [Int32] * 4)

    def store_chunk(self, row: Int32, chunk: Int32, words: Sequence[Int32]) -> None:
        store_shared(self._chunk(row, chunk), words)

    def write(self, words: Sequence[Int32]) -> None:
        """Stores a rounded Accumulator in the first 64 rows."""
        code = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {vector(1, 4)};"
        for i, at in enumerate(self._lane_addresses(first_row())):
            ptx(code, at, *words[4 * i : 4 * i + 4])

    def write_transposed(self, words: Sequence[Int32]) -> None:
        """Stores a rounded Accumulator's rows as the first panel's 64 columns."""
        code = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {vector(1, 4)};"
        row = (thread() & 7) + ((thread() & 16) >> 1)
        chunk = (thread() >> 5) * 2 + ((thread() >> 3) & 1)
        first = self._in_first_panel(row, chunk)
        for i in range(0, len(words), 4):
            ptx(code, first + 4 * i * ROW_BYTES, *words[i : i + 4])

    @jit
    def fill(self, rows: Constexpr[int], word: Constexpr[int], when: Boolean) -> None:
        """The whole CTA sets this many rows of panels, from the tile's first on."""
        if when:
            threads, words = cute.arch.block_dim()[0], ", ".join([str(word)] * 4)
            for offset in cutlass.range(
                16 * cute.arch.thread_idx()[0], rows * ROW_BYTES, 16 * threads, unroll=1
            ):
                ptx(f"st.shared.v4.b32 [$0], {{{words}}};", self.address + offset)
            cute.arch.fence_view_async_shared()

    def clear(self, count: int, when: Boolean) -> None:
        """Zeroes this tile and those after it."""
        self.fill(count * tile_bytes(self.rows, self.columns) // ROW_BYTES, 0, when)

    def _chunk(self, row: Int32, chunk: Int32) -> Int32:
        return self.address + ((chunk >> 3) * self.panel_bytes + row * ROW_BYTES + (((chunk ^ row) & 7) << 4))

    def _in_first_panel(self, row: Int32, chunk: Int32) -> Int32:
        return self.address + row * ROW_BYTES + ((chunk ^ (row & 7)) << 4)

    def _lane_addresses(self, first: Int32) -> Iterator[Int32]:
        """For each 16 columns, the 16-byte chunk that this lane names in its warp's 16 x 16 piece."""
        return self._chunks(first + (thread() & 15), (thread() >> 4) & 1, 16)

    def _chunks(self, row: Int32, chunk: Int32, every: int) -> Iterator[Int32]:
        """The address of one chunk in each `every` columns of a row."""
        first = self._in_first_panel(row, chunk)
        for column in range(0, self.columns, every):
            yield (first ^ (column % PANEL * 2)) + column // PANEL * self.panel_bytes
