"""The 16-bit consumer: attention for 64 rows at a time, as one unbroken stream of steps.

Step j starts S_j = Q K_j^T together with O += P_{j-1} V_{j-1}, and takes the softmax of S_j while the
second product runs. The stream does not drain between tiles: the step that opens a tile carries the
last product of the tile before, and writes that tile out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.config import ONES, STEP, Tiling, Variant
from flash3.kernels.forward.consumer import Consumer, Visit
from flash3.kernels.hopper.dsl import jit, registers
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box
from flash3.kernels.softmax import Softmax
from flash3.kernels.sparse import Stop
from flash3.kernels.trace_format import Phase


@dataclass(frozen=True)
class Pipelined(Consumer):
    softmax: Softmax
    p: Packed
    pending: cute.Tensor  # keys in P that are still to be multiplied by V
    pv: Gemm

    @staticmethod
    def state(unit: Float32, ones: Tile | None, variant: Variant, tiling: Tiling) -> dict[str, Any]:
        o = Accumulator.allocate(tiling.out_columns(variant) + ONES * tiling.tensor_sums, 0.0)
        return {
            "softmax": Softmax.create(unit, tiling),
            "p": Packed.allocate(tiling.block_keys),
            "pending": registers(1, Int32, 0),
            "pv": Gemm(o, variant.pv_dtype, tiling.block_keys, accumulate=True, ones=ones),
        }

    @jit
    def run(self) -> None:
        self.turns.start()
        visit = self.next_visit()
        while visit.valid:
            self.skip(visit)
            if visit.blocks > 0:
                carries = self.pending[0] > 0
                self.open(visit)
                if carries & self.tiling.carry:
                    self._write()
                self.pv.result.clear()
                self.walk(visit)
            following = self.next_visit()
            # P can wait for the next tile only if that starts at once: skipping would need its V stage.
            starts = (following.blocks > 0) & (following.skipped == 0)
            if visit.has_rows & ~((visit.blocks > 0) & starts & self.tiling.carry):
                self._drain()
            visit = following
        self.close()

    def step(self, visit: Visit, block: Int32, width: int, opens: bool) -> None:
        self.feed(block)
        s = self._first_step(visit, block, width) if opens else self._later_step(visit, block)
        self.tracer.mark(Phase.SOFTMAX)
        self.p.assign(s.rounded(self.pv.dtype))
        self.pending[0] = width

    @jit
    def _later_step(self, visit: Visit, block: Int32) -> Accumulator:
        self.wait_for_k()
        self.take_turn(visit)
        qk = self.issue_qk(self.tiling.block_keys)
        self._issue_pv(self.wait_for_v(), self.tiling.widths)
        self.turns.give(visit.in_turns)

        s, stop = self._scores(qk, visit, block, opens=False)
        sums = self.softmax.sums() if cutlass.const_expr(not self.tiling.deferred_division) else None
        moved = self.softmax.update(s)
        self.scoring.drop(visit.site, stop.column, s)

        # Waiting for PV inside a branch first keeps ptxas from hoisting the wait above the exponentials.
        if moved:
            self._wait_for_pv()
            self._rescale(sums)
        self._wait_for_pv()
        self.buffers.v.release()
        return s

    @jit
    def _first_step(self, visit: Visit, block: Int32, width: Constexpr[int]) -> Accumulator:
        """The same, but any PV is the last of the tile before.

        With nothing to carry, the shortest product runs on whatever is there, and O is cleared after it: a
        path with no product at all makes ptxas serialise every WGMMA of the kernel.
        """
        carries = self.pending[0] > 0
        self.wait_for_k()
        self.take_turn(visit)
        qk = self.issue_qk(width)
        if cutlass.const_expr(self.tiling.carry):
            if carries:
                self.wait_for_v()
            self._issue_pv(self.buffers.v.current, sorted({STEP, *self.tiling.widths}))
        self.turns.give(visit.in_turns)
        if cutlass.const_expr(self.tiling.carry):
            if carries:
                self._normalise()

        s, stop = self._scores(qk, visit, block, opens=True)
        self.softmax.begin(s)
        self.scoring.drop(visit.site, stop.column, s)

        if cutlass.const_expr(self.tiling.carry):
            if carries:
                self._wait_for_pv()
                self.buffers.v.release()
            self._wait_for_pv()
        return s

    def _scores(self, qk: Gemm, visit: Visit, block: Int32, opens: bool) -> tuple[Accumulator, Stop]:
        stop = self.stop(visit, block)
        self.tracer.mark(Phase.QK)
        qk.wait(pending=int(self.tiling.overlap and (self.tiling.carry or not opens)))
        self.tracer.mark(Phase.SOFTMAX)
        self.release_qk(block, opens)
        self.score(qk.result, visit, stop)
        return qk.result, stop

    def _issue_pv(self, v: Tile, widths: Sequence[int]) -> None:
        self.tracer.mark(Phase.PV)
        self.pv.issue(self.p, v, self.pending[0], widths)

    def _wait_for_pv(self) -> None:
        self.tracer.mark(Phase.PV)
        self.pv.wait()

    def _rescale(self, sums: list[Float32] | None) -> None:
        """The first FlashAttention divides O by the sums so far in each step, and undoes it in the next."""
        self.tracer.mark(Phase.SOFTMAX)
        if sums:
            self.pv.result.scale_rows([cute.arch.rcp_approx(x) for x in sums])
            for half in HALVES:
                self.softmax.rescale[half] *= sums[half]
        self.pv.result.scale_rows(self.softmax.rescale)

    def finish(self, half: int, box: Box, used: Boolean, counts_sink: Boolean | bool = True) -> Float32:
        """Ends a row: leaves its normaliser in the softmax's `rescale`, and returns its LSE."""
        lse, head = self.softmax.finish(half, used), self.rows.at(box, half).head
        self.softmax.rescale[half], lse = self.scoring.finish(
            self.softmax.rescale[half], lse, head, used & counts_sink
        )
        return lse

    @jit
    def _drain(self) -> None:
        """Ends a tile that no step follows. One that saw no key has nothing pending, and writes zeros."""
        if self.pending[0] > 0:
            self._issue_pv(self.wait_for_v(), self.tiling.widths)
            self._normalise()
            self._wait_for_pv()
            self.buffers.v.release()
        else:
            self.pv.result.clear()
            self._normalise()
        self.pending[0] = 0
        self._write()

    def _normalise(self) -> None:
        """Ends the softmax of the tile before. It runs beside the last product, unless that has the sums."""
        if self.tiling.tensor_sums:
            self._wait_for_pv()
            self.softmax.take_sums([self.pv.result.row(half)[-1] for half in HALVES])
        self.tracer.mark(Phase.OUTPUT)
        work = self.buffers.queue.recall(1)
        share = self.share(work)
        box = work.target(share)
        for half in HALVES:
            lse = self.finish(half, box, self.rows.positions[half] < share.used)
            self.lse.write(self.rows.at(box, half), lse, self.rows.inside(box, half))

    def _write(self) -> None:
        self.tracer.mark(Phase.OUTPUT)
        work, o = self.buffers.queue.recall(1), self.pv.result.left(self.variant.dim_v)
        o.scale_rows(self.softmax.rescale)
        live = [~(self.softmax.rescale[half] == 0.0) for half in HALVES]
        self.output.write(work.target(self.share(work)), o.finished(self.variant.dtype, live))
