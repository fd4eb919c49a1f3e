"""A 16-bit matrix in shared memory, in the one layout that TMA, WGMMA and ldmatrix all read at full speed.

It is cut into panels of 64 columns. A panel's rows are 128 bytes, whose eight 16-byte chunks are
permuted by XOR with the row's low three bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cutlass import Constexpr, Int32

from flash3.kernels.config import PANEL
from flash3.kernels.hopper.dsl import ptx, thread, vector

ROW_BYTES = 2 * PANEL


@dataclass(frozen=True)
class Tile:
    address: Int32
    rows: Constexpr[int]
    columns: Constexpr[int]
    transposed: Constexpr[bool] = False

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
        code = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {vector(0, 4)}, [$4];"
        return [word for at in self._lane_addresses() for word in ptx(code, at, returns=[Int32] * 4)]

    def write(self, words: Sequence[Int32]) -> None:
        """Stores a rounded Accumulator in the first 64 rows."""
        code = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {vector(1, 4)};"
        for i, at in enumerate(self._lane_addresses()):
            ptx(code, at, *words[4 * i : 4 * i + 4])

    def _lane_addresses(self) -> Iterator[Int32]:
        """For each 16 columns, the 16-byte chunk that this lane names in its warp's 16 x 16 piece."""
        row = (thread() >> 5) * 16 + (thread() & 15)
        first = self.address + row * ROW_BYTES + ((((thread() >> 4) & 1) ^ (row & 7)) << 4)
        for column in range(0, self.columns, 16):
            yield (first ^ (column % PANEL * 2)) + column // PANEL * self.panel_bytes
