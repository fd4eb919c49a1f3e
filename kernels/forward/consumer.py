"""A consumer warpgroup: attention for 64 rows at a time, as one unbroken stream of steps.

Step j starts S_j = Q K_j^T together with O += P_{j-1} V_{j-1}, and takes the softmax of S_j while the
second product runs. The stream does not drain between tiles: the step that opens a tile carries the
last product of the tile before, and writes that tile out.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.output import Output
from flash3.kernels.forward.work import Geometry
from flash3.kernels.hopper.dsl import ceil_div, jit, select
from flash3.kernels.hopper.fragment import Accumulator, Packed
from flash3.kernels.hopper.gemm import STEP, Gemm
from flash3.kernels.hopper.ring import Queue, TileRing, Turns
from flash3.kernels.mask import Band
from flash3.kernels.softmax import Softmax


@dataclass(frozen=True)
class Visit:
    """This warpgroup's part in a work item."""

    valid: Boolean
    has_rows: Boolean
    in_turns: Boolean  # an item that leaves a warpgroup idle is not worth keeping in step
    band: Band
    skipped: Int32  # blocks that only the other warpgroups' rows reach; they come first
    blocks: Int32
    first_key: Int32  # of block 0
    last_width: Int32  # keys that the rows reach in their last block


@dataclass(frozen=True)
class Consumer:
    index: Int32
    geometry: Geometry
    queue: Queue
    q: TileRing
    k: TileRing
    v: TileRing
    turns: Turns
    softmax: Softmax
    output: Output
    positions: tuple[Int32, Int32]  # of this thread's rows, within the tile
    q_held: Packed | None
    p: Packed
    pending: cute.Tensor  # keys in P that are still to be multiplied by V
    pv: Gemm
    variant: Constexpr[Variant]
    tiling: Constexpr[Tiling]

    @jit
    def run(self) -> None:
        self.turns.start()
        visit = self._next_visit()
        while visit.valid:
            for _ in cutlass.range(visit.skipped, unroll=1):
                self._skip(visit)
            if visit.blocks > 0:
                self._open(visit)
                for done in cutlass.range(1, visit.blocks, unroll=1):
                    self._step(visit, visit.blocks - 1 - done, self.tiling.block_keys, False)
            following = self._next_visit()
            # P can wait for the next tile only if that starts at once: skipping would need its V stage.
            carried = (visit.blocks > 0) & (following.blocks > 0) & (following.skipped == 0) & self.tiling.carry
            if visit.has_rows & ~carried:
                self._drain()
            visit = following
        self.output.close()

    @jit
    def _step(self, visit: Visit, block: Int32, width: Constexpr[int], opens: Constexpr[bool]) -> None:
        s = Accumulator.allocate(width)
        qk = Gemm(s, self.variant.dtype, self.variant.dim)
        carries = self.pending[0] > 0 if cutlass.const_expr(opens) else True

        k = self.k.wait()
        self.turns.take(visit.in_turns)
        qk.issue(self.q_held or self.q.current, k.T)
        if carries:
            self.v.wait()
        self._issue_pv(opens)
        self.turns.give(visit.in_turns)
        if cutlass.const_expr(opens):
            if carries:
                self.output.normalise(self.queue.previous(), self.softmax)

        qk.wait(pending=1 if self.tiling.overlap else 0)
        self.k.release()
        if cutlass.const_expr(self.q_held is None):
            if block == 0:
                self.q.release()
        key = visit.first_key + block * self.tiling.block_keys
        if visit.band.cuts(self.geometry.packing.positions, key, width):
            self._mask(s, visit.band, key)
        # Waiting for PV inside a branch first keeps ptxas from hoisting the wait above the exponentials.
        if cutlass.const_expr(opens):
            self.softmax.begin(s)
            if carries:
                self.pv.wait()
                self.v.release()
            self.pv.wait()
        else:
            if self.softmax.update(s):
                self.pv.wait()
                self.pv.result.scale_rows(self.softmax.rescale)
            self.pv.wait()
            self.v.release()
        self.p.assign(s.rounded(self.variant.dtype))
        self.pending[0] = width

    def _mask(self, s: Accumulator, band: Band, key: Int32) -> None:
        band.apply(s, self.positions, key)

    @jit
    def _open(self, visit: Visit) -> None:
        """A tile's first step, which takes its last block, no wider than the rows reach."""
        carries = self.pending[0] > 0
        self.q.wait()
        if cutlass.const_expr(self.q_held is not None):
            self.q_held.assign(self.q.current.read())
            self.q.release()
        self._open_narrowest(visit, self.tiling.widths)
        if carries:
            self.output.write(self.queue.previous(), self.pv.result, self.softmax.rescale)
        self.pv.result.clear()

    @jit
    def _open_narrowest(self, visit: Visit, widths: Constexpr[tuple[int, ...]]) -> None:
        if cutlass.const_expr(len(widths) == 1):
            self._step(visit, visit.blocks - 1, widths[0], True)
        elif visit.last_width <= widths[0]:
            self._step(visit, visit.blocks - 1, widths[0], True)
        else:
            self._open_narrowest(visit, widths[1:])

    @jit
    def _drain(self) -> None:
        """Ends a tile that no step follows. One that saw no key has nothing pending, and writes zeros."""
        if self.pending[0] > 0:
            self.pv.issue(self.p, self.v.wait(), self.pending[0], self.tiling.widths[:-1])
            self.output.normalise(self.queue.previous(), self.softmax)
            self.pv.wait()
            self.v.release()
        else:
            self.output.normalise(self.queue.previous(), self.softmax)
            self.pv.result.clear()
        self.pending[0] = 0
        self.output.write(self.queue.previous(), self.pv.result, self.softmax.rescale)

    def _issue_pv(self, opens: bool) -> None:
        """With nothing to carry, the shortest product runs on whatever is there, and O is cleared after it.
        A path with no product at all makes ptxas serialise every WGMMA of the kernel."""
        stops = sorted({*[STEP] * opens, *self.tiling.widths[:-1]})
        self.pv.issue(self.p, self.v.current, self.pending[0], stops)

    def _skip(self, visit: Visit) -> None:
        """Passes the turn and releases the stages, after waiting for them lest it run a lap ahead."""
        self.turns.take(visit.in_turns)
        self.turns.give(visit.in_turns)
        for tiles in (self.k, self.v):
            tiles.wait()
            tiles.release()

    def _next_visit(self) -> Visit:
        work = self.queue.take()
        packing, count, size = self.geometry.packing, self.tiling.warpgroups, self.tiling.block_keys
        position = work.position_of(self.index, count, packing)
        band = Band.of_queries(self.geometry.window, position, work.q_used, work.k_used)
        begin, end = band.reach(work.queries_from(position, packing.positions))
        keys = select((work.sequence >= 0) & (end > begin), end - work.key_begin, 0)
        blocks = ceil_div(keys, size)
        return Visit(
            valid=work.sequence >= 0,
            has_rows=position < work.q_rows,
            in_turns=work.position + (count - 1) * packing.positions < work.q_used,
            band=band,
            skipped=ceil_div(work.key_end - work.key_begin, size) - blocks,
            blocks=blocks,
            first_key=work.key_begin,
            last_width=keys - (blocks - 1) * size,
        )
