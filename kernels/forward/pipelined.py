"""The 16-bit consumer: attention for 64 rows at a time.

Step j starts S_j = Q K_j^T together with O += P_{j-1} V_{j-1}, and takes the softmax of S_j while the
second product runs. So a tile opens with a step that has no PV, and ends with a PV that has no step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.config import ONES, Tiling, Variant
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
    def state(
        unit: Float32, needs_lse: Boolean, ones: Tile | None, variant: Variant, tiling: Tiling
    ) -> dict[str, Any]:
        o = Accumulator.allocate(tiling.out_columns(variant) + ONES * tiling.tensor_sums, 0.0)
        return {
            "softmax": Softmax.create(unit, needs_lse, tiling),
            "p": Packed.allocate(tiling.block_keys),
            "pending": registers(1, Int32, 0),
            "pv": Gemm(o, variant.pv_dtype, tiling.block_keys, accumulate=True, ones=ones),
        }

    def begin(self) -> None:
        self.pv.result.clear()

    @jit
    def step(self, visit: Visit, block: Int32, width: Constexpr[int], opens: Constexpr[bool]) -> None:
        self.feed(block)
        self.wait_for_k()
        self.take_turn(visit)
        qk = self.issue_qk(width)
        if cutlass.const_expr(not opens):
            self._issue_pv()
        self.turns.give(visit.in_turns)

        stop = self.stop(visit, block)
        self.tracer.mark(Phase.QK)
        qk.wait(pending=int(self.tiling.overlap and not opens))
        self.tracer.mark(Phase.SOFTMAX)
        s = qk.result
        self.release_qk(block, opens)
        self.score(s, visit, stop)
        if cutlass.const_expr(opens):
            self.softmax.begin(s)
            self.scoring.drop(visit.site, stop.column, s)
        else:
            self._update(s, visit, stop)
        self.p.assign(s.rounded(self.pv.dtype))
        self.pending[0] = width

    @jit
    def end(self, visit: Visit) -> None:
        """In ascending order, the blocks to skip come now: before the write, as the others wait for them."""
        if visit.has_rows:
            work = self.buffers.queue.recall()
            share = self.share(work)
            self.drain(partial(self.write_lses, work.target(share), share.used))
            if cutlass.const_expr(self.tiling.ascending):
                self.skip(visit)
            self._write(work.target(share))
        elif cutlass.const_expr(self.tiling.ascending):
            self.skip(visit)

    @jit
    def drain(self, meanwhile: Constexpr[Callable[[], None]]) -> None:
        """A tile's last product, if it saw any key, beside work that needs no O."""
        if self.pending[0] > 0:
            self._issue_pv()
            meanwhile()
            self._wait_for_pv()
            self.buffers.v.release()
        else:
            meanwhile()
        self.pending[0] = 0

    def write_lses(self, box: Box, used: Int32) -> None:
        """Ends the rows, and leaves their normalisers in the softmax's `rescale`."""
        self.tracer.mark(Phase.OUTPUT)
        for half in HALVES:
            at, live = self.rows.at(box, half), self.rows.positions[half] < used
            lse = self.softmax.finish(half, live)
            self.softmax.rescale[half], lse = self.scoring.finish(
                self.softmax.rescale[half], lse, at.head, live
            )
            self.lse.write(at, lse, self.rows.inside(box, half))

    @jit
    def _update(self, s: Accumulator, visit: Visit, stop: Stop) -> None:
        """Turns scores into weights while PV runs, and then brings O into line with them."""
        sums = None if cutlass.const_expr(self.tiling.deferred_division) else self.softmax.sums()
        moved = self.softmax.update(s)
        self.scoring.drop(visit.site, stop.column, s)
        # Waiting in a branch first keeps ptxas from hoisting the wait above the exponentials. Any condition
        # will do on which all four warps agree, as they need not on `moved`.
        if ~visit.in_turns:
            self.pv.wait()
        self._wait_for_pv()
        if moved:
            self._rescale(sums)
        self.buffers.v.release()
        self.tracer.mark(Phase.SOFTMAX)

    def _issue_pv(self) -> None:
        v = self.wait_for_v()
        self.tracer.mark(Phase.PV)
        self.pv.issue(self.p, v, self.pending[0], self.tiling.widths)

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

    def _write(self, box: Box) -> None:
        self.tracer.mark(Phase.OUTPUT)
        for half in HALVES if self.tiling.tensor_sums else ():
            self.softmax.divide(half, self.pv.result.row(half)[-1])
        self.write(box, self.pv.result.left(self.variant.dim_v), self.softmax.rescale)
