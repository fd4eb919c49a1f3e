"""The 16-bit consumer: attention for 64 rows at a time, as one unbroken stream of steps.

Step j starts S_j = Q K_j^T together with O += P_{j-1} V_{j-1}, and takes the softmax of S_j while the
second product runs. The stream does not drain between tiles: the step that opens a tile carries the
last product of the tile before, and writes that tile out.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.config import STEP, Tiling, Variant
from flash3.kernels.forward.consumer import Consumer, Visit
from flash3.kernels.hopper.dsl import jit, registers
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.hopper.tma import Box
from flash3.kernels.softmax import Softmax


@dataclass(frozen=True)
class Pipelined(Consumer):
    softmax: Softmax
    p: Packed
    pending: cute.Tensor  # keys in P that are still to be multiplied by V
    pv: Gemm

    @staticmethod
    def state(unit: Float32, variant: Variant, tiling: Tiling) -> dict[str, Any]:
        o = Accumulator.allocate(tiling.out_columns(variant), 0.0)
        return {
            "softmax": Softmax.create(unit, tiling.lazy_rescale, tiling.paced),
            "p": Packed.allocate(tiling.block_keys),
            "pending": registers(1, Int32, 0),
            "pv": Gemm(o, variant.pv_dtype, tiling.block_keys, accumulate=True),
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
        self.output.close()

    @jit
    def step(self, visit: Visit, block: Int32, width: Constexpr[int], opens: Constexpr[bool]) -> None:
        multiplies = self.tiling.carry or not opens
        carries = self.pending[0] > 0 if cutlass.const_expr(opens and multiplies) else multiplies
        self.buffers.k.wait()
        self.turns.take(visit.in_turns)
        qk = self.issue_qk(width)
        if cutlass.const_expr(multiplies):
            if carries:
                self.buffers.v.wait()
            self._issue_pv(opens)
        self.turns.give(visit.in_turns)
        if cutlass.const_expr(opens and multiplies):
            if carries:
                self._normalise()

        stop = self.stop(visit, block)
        qk.wait(pending=int(self.tiling.overlap and multiplies))
        s = qk.result
        self.release_qk(block, opens)
        self.score(s, visit, stop)
        # Waiting for PV inside a branch first keeps ptxas from hoisting the wait above the exponentials.
        if cutlass.const_expr(opens):
            self.softmax.begin(s)
            self.scoring.drop(visit.site, stop.column, s)
            if cutlass.const_expr(multiplies):
                if carries:
                    self.pv.wait()
                    self.buffers.v.release()
                self.pv.wait()
        else:
            moved = self.softmax.update(s)
            self.scoring.drop(visit.site, stop.column, s)
            if moved:
                self.pv.wait()
                self.pv.result.scale_rows(self.softmax.rescale)
            self.pv.wait()
            self.buffers.v.release()
        self.p.assign(s.rounded(self.pv.dtype))
        self.pending[0] = width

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
            self.pv.issue(self.p, self.buffers.v.wait(), self.pending[0], self.tiling.widths)
            self._normalise()
            self.pv.wait()
            self.buffers.v.release()
        else:
            self._normalise()
            self.pv.result.clear()
        self.pending[0] = 0
        self._write()

    def _issue_pv(self, opens: bool) -> None:
        """With nothing to carry, the shortest product runs on whatever is there, and O is cleared after it.
        A path with no product at all makes ptxas serialise every WGMMA of the kernel."""
        stops = sorted({*[STEP] * opens, *self.tiling.widths})
        self.pv.issue(self.p, self.buffers.v.current, self.pending[0], stops)

    def _normalise(self) -> None:
        """Ends the softmax of the tile before. It needs no O, so it runs beside that tile's last product."""
        work = self.buffers.queue.recall(1)
        share = self.share(work)
        box = work.target(share)
        for half in HALVES:
            lse = self.finish(half, box, self.rows.positions[half] < share.used)
            self.lse.write(self.rows.at(box, half), lse, self.rows.inside(box, half))

    def _write(self) -> None:
        work, o = self.buffers.queue.recall(1), self.pv.result
        o.scale_rows(self.softmax.rescale)
        live = [~(self.softmax.rescale[half] == 0.0) for half in HALVES]
        self.output.write(work.target(self.share(work)), o.finished(self.variant.dtype, live))
