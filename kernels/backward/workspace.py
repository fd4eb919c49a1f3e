"""The float32 dQ that CTAs which own different keys add to, and a warpgroup's way of adding to it.

It is laid out as dQ^T leaves the tensor cores: (head, 16 columns, group of 8 rows, lane, 4 values). A warp's
part of a block is then one run of bytes, and a sequence is padded by less than 8 rows.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, Int64, cute

from flash3.kernels.backward.layout import Call
from flash3.kernels.config import DS_BUFFERS, PANEL
from flash3.kernels.hopper.dsl import ceil_div, clamp, jit, ptx, select, vector, warp
from flash3.kernels.hopper.fragment import Accumulator
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.hopper.ring import Ring
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.work import Work

GROUP, SLAB = 8, 16  # rows and columns of the piece that a warp moves with one instruction
PIECE_BYTES = GROUP * SLAB * 4


@dataclass(frozen=True)
class Workspace:
    call: Call
    dim: Constexpr[int]

    def locate(self, sequence: Int32, start: Int32, position: Int32, head: Int32, slab: Int32 | int) -> Int64:
        """The piece at a position, a multiple of 8, of the sequence whose rows begin at `start`."""
        slots = self.call.geometry.workspace
        group = slots.first(sequence, start, GROUP) + (position >> 3)
        plane = head * (self.dim // SLAB) + slab
        return self.call.at.workspace + (Int64(plane) * Int64(slots.count) + Int64(group)) * PIECE_BYTES


@dataclass(frozen=True)
class SharedDq:
    """dQ^T = K^T dS^T over the keys of both warpgroups, each computing half of it.

    dS passes through shared memory, and its product runs one step late, in the warpgroup's next turn. So
    neither waits for the other's softmax, and the turns alone order all writes and reads: a buffer is read
    in the turns of the next step, and written again only after this warpgroup's turn of the step after that.
    """

    workspace: Workspace
    index: Int32
    ds: Tile  # DS_BUFFERS tiles of (query, key)
    added: Ring
    buffer: cute.Tensor  # which one this step writes
    target: cute.Tensor  # where the waiting product goes
    pieces: cute.Tensor  # and how much of it lies inside the tensor
    rows: Constexpr[int]
    dtype: Constexpr[str]

    def post(self, words: list[Int32]) -> None:
        """Offers this step's dS."""
        self.ds.nth(self.buffer[0]).panel(self.index).write_transposed(words)
        cute.arch.fence_view_async_shared()

    def issue(self, k: Tile, spent: Accumulator | None = None) -> Gemm:
        """Starts the product of the step before. It must be waited for within the turn.

        If it fits, it takes the registers of the `spent` P. That keeps P where S was: ptxas would otherwise
        give it a third set, beside those of S and dP, and leave none for K and V.
        """
        ds = self.ds.nth(select(self.buffer[0] == 0, DS_BUFFERS, self.buffer[0]) - 1)
        result = spent if spent and spent.columns == self.rows else Accumulator.allocate(self.rows)
        gemm = Gemm(result, self.dtype, k.rows, in_place=result is spent)
        gemm.issue(k.panel(self._panel).T, ds.from_row(self._first_row).T)
        return gemm

    @jit
    def add(self, dq: Accumulator) -> None:
        """ptxas branches around each predicated reduction, so a whole block takes a path with none."""
        if self.pieces[0] == self.rows // GROUP:
            self._reduce(dq, self.rows // GROUP)
        else:
            self._reduce(dq, self.pieces[0])
        self.pieces[0] = 0

    def advance(self, work: Work, column: Int32, head: Int32) -> None:
        """Notes which queries the dS just posted belongs to."""
        position, slab = column + self._first_row, self._panel * (PANEL // SLAB) + (warp() & 3)
        self.target[0] = self.workspace.locate(work.sequence, work.walked_start, position, head, slab)
        pieces = ceil_div(clamp(work.end - position, 0, self.rows), GROUP)
        self.pieces[0] = select(slab < self.workspace.dim // SLAB, pieces, 0)
        self.buffer[0] = select(self.buffer[0] == DS_BUFFERS - 1, 0, self.buffer[0] + 1)

    def end_tile(self) -> None:
        self.added.acquire()
        cute.arch.sync_warp()
        self.added.publish()

    def _reduce(self, dq: Accumulator, pieces: Int32 | int) -> None:
        values, address = dq.values(), self.target[0] + Int64(16 * cute.arch.lane_idx())
        code = f"@$5 red.global.add.v4.f32 [$0], {vector(1, 4)};"
        for piece in range(self.rows // GROUP):
            ptx(code, address + piece * PIECE_BYTES, *values[4 * piece : 4 * piece + 4], piece < pieces)

    @property
    def _panel(self) -> Int32 | int:
        return self.index if self.workspace.dim > PANEL else 0

    @property
    def _first_row(self) -> Int32 | int:
        return 0 if self.workspace.dim > PANEL else self.index * self.rows
