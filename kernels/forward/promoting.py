"""The 8-bit consumer. An FP8 tensor core sums with 13 bits, so it is never given more than one block: each
P V starts from zero and is then added to O in float32, times the block's weight and V's scale.

That product takes the registers that S has just left, a chunk of columns at a time. A step is therefore
serial, and it is the other warpgroups' steps that fill its gaps.
"""

from dataclasses import dataclass
from itertools import pairwise

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from flash3.kernels.config import ONES
from flash3.kernels.forward.consumer import Consumer, Visit
from flash3.kernels.hopper.dsl import jit, registers, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.quant.casts import codes_to_operand
from flash3.kernels.quant.scales import Scales
from flash3.kernels.quant.softmax import BlockSoftmax
from flash3.kernels.trace_format import Phase

CHUNK = {1: 136, 2: 136, 3: 72}  # columns of P V that fit in the registers, by warpgroups


@dataclass(frozen=True)
class Promoting(Consumer):
    softmax: BlockSoftmax
    scales: Scales
    scale: Float32  # of the softmax
    o: Accumulator
    row_scales: cute.Tensor
    shifts: cute.Tensor  # what centring took from the products, if they need it back

    def begin(self) -> None:
        work = self.buffers.queue.recall()
        box = work.source(self.share(work), work.head)
        for half in HALVES:
            row = self.rows.at(box, half), self.rows.inside(box, half)
            self.row_scales[half] = self.scales.rows.read(*row, default=1.0)
            if self._needs_true_scores:
                self.shifts[half] = self.scales.shifts.read(*row)
        self.softmax.begin()
        self.o.clear()

    @jit
    def step(self, visit: Visit, block: Int32, width: Constexpr[int], opens: Constexpr[bool]) -> None:
        self.wait_for_k()
        qk = self.issue_qk(width)
        k_scale, v_scale = self.scales.of_stage()
        stop = self.stop(visit, block)
        qk.wait()
        self.tracer.mark(Phase.SOFTMAX)
        s = qk.result
        if cutlass.const_expr(self.variant.format == "int8"):
            s.assign([Float32(score.bitcast(Int32)) for score in s.values()])
        units = self._descale(s, k_scale)
        self.release_qk(block, opens)
        self.score(s, visit, stop)

        self.take_turn(visit)
        self.tracer.mark(Phase.SOFTMAX)
        weights = self.softmax.update(s, units, self.o)
        p = codes_to_operand(s)
        self.turns.give(visit.in_turns)

        sums = self._promote(p, width, [weights[0] * v_scale, weights[1] * v_scale])
        self.buffers.v.release()
        self.softmax.add(sums, weights)

    @jit
    def end(self, visit: Visit) -> None:
        if visit.has_rows:
            self._write()

    @property
    def _needs_true_scores(self) -> bool:
        return self.variant.features.softcap or self.variant.features.alibi

    @jit
    def _descale(self, s: Accumulator, k_scale: Float32) -> list[Float32]:
        """Returns the unit of each row's scores, which is positive. The softmax applies it at no cost."""
        if cutlass.const_expr(self._needs_true_scores):
            self._restore(s, k_scale)
            return [self.scoring.unit] * 2
        scale = k_scale * self.scale
        if cute.arch.vote_any_sync(scale < 0.0):  # the vote tells the compiler that all lanes agree
            s.scale(-1.0)
        return [self.row_scales[half] * cute.math.abs(scale) for half in HALVES]

    def _restore(self, s: Accumulator, k_scale: Float32) -> None:
        sign = select(self.scale < 0.0, -1.0, 1.0)
        for half in HALVES:
            factor, shift = sign * self.row_scales[half] * k_scale, sign * self.shifts[half]
            s.set_row(half, [product * factor + shift for product in s.row(half)])

    def _promote(self, p: Packed, keys: int, factors: list[Float32]) -> list[Float32]:
        """O += factors * P V. Returns P's row sums, which come from the columns of ones that follow V's."""
        eights = (self.variant.dim_v + ONES) // 8
        count = -(-8 * eights // CHUNK[self.tiling.warpgroups])
        for start, stop in pairwise(i * eights // count * 8 for i in range(count + 1)):
            chunk = Gemm(Accumulator.allocate(stop - start), "e4m3", keys // 2)
            # Waiting anew keeps ptxas from starting a product early, in registers that it lacks.
            v = self.wait_for_v()
            self.tracer.mark(Phase.PV)
            chunk.issue(p, v.from_row(start).T)
            chunk.wait()
            self.o.add(start, chunk.result, factors)
        return [chunk.result.row(half)[-1] for half in HALVES]

    def _write(self) -> None:
        self.tracer.mark(Phase.OUTPUT)
        work, normalisers = self.buffers.queue.recall(), registers(2, Float32)
        share = self.share(work)
        box = work.target(share)
        for half in HALVES:
            row, inside = self.rows.at(box, half), self.rows.inside(box, half)
            used = self.rows.positions[half] < share.used
            normaliser, lse = self.softmax.finish(half, used)
            if not self._needs_true_scores:
                shift = self.scales.shifts.read(row, inside & used & self.softmax.needs_lse)
                lse = select(normaliser == 0.0, lse, lse + shift * self.scale)
            normalisers[half], lse = self.scoring.finish(normaliser, lse, row.head, used)
            self.lse.write(row, lse, inside)
        self.write(box, self.o, normalisers)
