"""The epilogue: a finished tile's LSE and O go to global memory."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from flash3.kernels.forward.work import Geometry, Work
from flash3.kernels.hopper.dsl import jit, ptx, thread, vector, warp
from flash3.kernels.hopper.fragment import Accumulator, transpose_quad
from flash3.kernels.hopper.ring import sync_warpgroup
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box, Tma
from flash3.kernels.softmax import HALVES, Softmax


@dataclass(frozen=True)
class Output:
    index: Int32  # of the warpgroup
    geometry: Geometry
    out: Int64
    lse: Int64  # null if nobody wants it
    tma: Tma
    staging: Tile | None
    positions: tuple[Int32, Int32]  # of this thread's rows, within the tile
    heads: tuple[Int32, Int32]
    warpgroups: Constexpr[int]
    dtype: Constexpr[str]

    def normalise(self, work: Work, softmax: Softmax) -> None:
        """Ends the rows' softmax and stores their LSE. It needs no O, so it can run beside the last product."""
        for half in HALVES:
            position, head, exists = self._row(work, half)
            lse = softmax.finish(half, position < work.q_used)
            index = self.geometry.lse_batch_stride * Int64(work.sequence) + Int64(work.q_start + position)
            address = self.lse + 4 * (index + Int64(head) * Int64(self.geometry.q.rows))
            ptx("@$2 st.global.f32 [$0], $1;", address, lse, exists & (self.lse != 0) & (thread() & 3 == 0))

    def write(self, work: Work, o: Accumulator, normaliser: cute.Tensor) -> None:
        o.scale_rows(normaliser)
        words = o.rounded(self.dtype)
        if self.staging is None:
            self._store_directly(work, words)
        else:
            self._store_staged(work, words)

    def close(self) -> None:
        """Shared memory must outlive the copies that read it."""
        if self.staging is not None:
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    @jit
    def _store_staged(self, work: Work, words: list[Int32]) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        sync_warpgroup(self.index)
        self.staging.write(words)
        cute.arch.fence_view_async_shared()
        sync_warpgroup(self.index)
        if warp() & 3 == 0:
            row = work.q_start + self._position(work)
            self.tma.store(self.staging, Box(work.sequence, row, work.head, work.q_start + work.q_rows))

    def _store_directly(self, work: Work, words: list[Int32]) -> None:
        """A quad trades pieces until each thread has 16 adjacent bytes."""
        layout, column = self.geometry.out, (thread() & 3) * 8
        for half in HALVES:
            position, head, exists = self._row(work, half)
            address = self.out + layout.batch_stride * Int64(work.sequence) + Int64(2 * column)
            address += layout.row_stride * Int64(work.q_start + position) + layout.head_stride * Int64(head)
            row = words[half::2]
            for i in range(0, len(row), 4):
                chunk = transpose_quad((row[i : i + 4] * 2)[:4])
                inside = exists & (column + 8 * i < layout.columns)
                ptx(f"@$5 st.global.v4.b32 [$0], {vector(1, 4)};", address + 16 * i, *chunk, inside)

    def _position(self, work: Work) -> Int32:
        return work.position_of(self.index, self.warpgroups, self.geometry.packing)

    def _row(self, work: Work, half: int) -> tuple[Int32, Int32, Boolean]:
        """The position and head of one of this thread's rows, and whether the tensor has such a row."""
        position = self._position(work) + self.positions[half]
        exists = (position < work.q_rows) & (self.positions[half] < self.geometry.packing.positions)
        return position, work.head + self.heads[half], exists
