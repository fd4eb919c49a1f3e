"""A consumer warpgroup: attention for 64 rows at a time, as one unbroken stream of steps.

Step j starts S_j = Q K_j^T together with O += P_{j-1} V_{j-1}, and takes the softmax of S_j while the
second product runs. The stream does not drain between tiles: the step that opens a tile carries the
last product of the tile before, and writes that tile out.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from flash3.kernels.config import STEP, Tiling, Variant
from flash3.kernels.hopper.dsl import ceil_div, jit, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.hopper.ring import Queue, TileRing, Turns
from flash3.kernels.mask import Band
from flash3.kernels.output import Output
from flash3.kernels.sequence import OwnRows, RowValues
from flash3.kernels.softmax import Softmax
from flash3.kernels.work import Partition, Share, Work


@dataclass(frozen=True)
class Visit:
    """This warpgroup's part in a work item."""

    valid: Boolean
    has_rows: Boolean
    in_turns: Boolean
    band: Band
    skipped: Int32  # blocks that only the other warpgroups' rows reach; they come first
    blocks: Int32
    first_key: Int32  # of block 0
    last_width: Int32  # keys that the rows reach in their last block


@dataclass(frozen=True)
class Consumer:
    index: Int32
    partition: Partition
    rows: OwnRows
    queue: Queue
    q: TileRing
    k: TileRing
    v: TileRing
    turns: Turns
    softmax: Softmax
    lse: RowValues
    output: Output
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
            carried = (
                (visit.blocks > 0) & (following.blocks > 0) & (following.skipped == 0) & self.tiling.carry
            )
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
                self._normalise()

        qk.wait(pending=1 if self.tiling.overlap else 0)
        self.k.release()
        # Even Q in registers is released only here: an arrival can overtake the ldmatrix before it.
        if self._done_with_q(block, opens):
            self.q.release()
        key = visit.first_key + block * self.tiling.block_keys
        if visit.band.cuts(self.partition.packing.positions, key, width):
            visit.band.apply(s, self.rows.positions, key)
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

    def _done_with_q(self, block: Int32, opens: bool) -> Boolean | bool:
        return opens if self.tiling.q_in_registers else block == 0

    @jit
    def _open(self, visit: Visit) -> None:
        """A tile's first step, which takes its last block, no wider than the rows reach."""
        carries = self.pending[0] > 0
        self.q.wait()
        if cutlass.const_expr(self.q_held is not None):
            self.q_held.assign(self.q.current.read())
        self._open_narrowest(visit, self.tiling.widths)
        if carries:
            self._write()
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
            self.pv.issue(self.p, self.v.wait(), self.pending[0], self.tiling.widths)
            self._normalise()
            self.pv.wait()
            self.v.release()
        else:
            self._normalise()
            self.pv.result.clear()
        self.pending[0] = 0
        self._write()

    def _issue_pv(self, opens: bool) -> None:
        """With nothing to carry, the shortest product runs on whatever is there, and O is cleared after it.
        A path with no product at all makes ptxas serialise every WGMMA of the kernel."""
        stops = sorted({*[STEP] * opens, *self.tiling.widths})
        self.pv.issue(self.p, self.v.current, self.pending[0], stops)

    def _skip(self, visit: Visit) -> None:
        """Passes the turn and releases the stages, after waiting for them lest it run a lap ahead."""
        self.turns.take(visit.in_turns)
        self.turns.give(visit.in_turns)
        for tiles in (self.k, self.v):
            tiles.wait()
            tiles.release()

    def _normalise(self) -> None:
        """Ends the softmax of the tile before. It needs no O, so it runs beside that tile's last product."""
        work = self.queue.previous()
        share = self._share(work)
        box = work.target(share)
        for half in HALVES:
            lse = self.softmax.finish(half, self.rows.positions[half] < share.used)
            self.lse.write(self.rows.at(box, half), lse, self.rows.inside(box, half))

    def _write(self) -> None:
        work, o = self.queue.previous(), self.pv.result
        o.scale_rows(self.softmax.rescale)
        self.output.write(work.target(self._share(work)), o.rounded(self.variant.dtype))

    def _share(self, work: Work) -> Share:
        return work.share(work.rank_of(self.index, self.tiling.warpgroups), self.partition)

    def _next_visit(self) -> Visit:
        work, size = self.queue.take(), self.tiling.block_keys
        share = self._share(work)
        keys = select((work.sequence >= 0) & (share.end > share.begin), share.end - work.begin, 0)
        blocks = ceil_div(keys, size)
        return Visit(
            valid=work.sequence >= 0,
            has_rows=share.has_rows,
            in_turns=work.fills(self.tiling.warpgroups, self.partition.packing),
            band=share.band,
            skipped=work.blocks(size) - blocks,
            blocks=blocks,
            first_key=work.begin,
            last_width=keys - (blocks - 1) * size,
        )
