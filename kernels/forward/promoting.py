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

CHUNK = {1: 136, 2: 136, 3: 72}  # columns of P V that fit in the registers, by warpgroups


@dataclass(frozen=True)
class Promoting(Consumer):
    softmax: BlockSoftmax
    scales: Scales
    scale: Float32  # of the softmax
    o: Accumulator

    @jit
    def run(self) -> None:
        self.turns.start()
        visit = self.next_visit()
        while visit.valid:
            self._begin()
            self.skip(visit)
            if visit.blocks > 0:
                self.open(visit)
                self.walk(visit)
            if visit.has_rows:
                self._write()
            visit = self.next_visit()
        self.output.close()

    @jit
    def step(self, visit: Visit, block: Int32, width: Constexpr[int], opens: Constexpr[bool]) -> None:
        self.buffers.k.wait()
        qk = self.issue_qk(width)
        k_scale, v_scale = self.scales.of_stage()
        qk.wait()
        s, scale = qk.result, k_scale * self.scale
        if cutlass.const_expr(self.variant.format == "int8"):
            s.assign([Float32(score.bitcast(Int32)) for score in s.values()])
        if cute.arch.vote_any_sync(scale < 0.0):  # the vote tells the compiler that all lanes agree
            s.scale(-1.0)
        self.release_qk(block, opens)
        self.mask(s, visit, block)

        self.turns.take(visit.in_turns)
        weights = self.softmax.update(s, cute.math.abs(scale), self.o)
        p = codes_to_operand(s)
        self.turns.give(visit.in_turns)

        sums = self._promote(p, width, [weights[0] * v_scale, weights[1] * v_scale])
        self.buffers.v.release()
        self.softmax.add(sums, weights)

    def _promote(self, p: Packed, keys: int, factors: list[Float32]) -> list[Float32]:
        """O += factors * P V. Returns P's row sums, which come from the columns of ones that follow V's."""
        eights = (self.variant.dim_v + ONES) // 8
        count = -(-8 * eights // CHUNK[self.tiling.warpgroups])
        for start, stop in pairwise(i * eights // count * 8 for i in range(count + 1)):
            chunk = Gemm(Accumulator.allocate(stop - start), "e4m3", keys // 2)
            # Waiting anew keeps ptxas from starting a product early, in registers that it lacks.
            chunk.issue(p, self.buffers.v.wait().from_row(start).T)
            chunk.wait()
            self.o.add(start, chunk.result, factors)
        return [chunk.result.row(half)[-1] for half in HALVES]

    def _begin(self) -> None:
        work = self.buffers.queue.recall(0)
        box = work.source(self.share(work), work.head)
        rows = [(self.rows.at(box, half), self.rows.inside(box, half)) for half in HALVES]
        self.softmax.begin([self.scales.rows.read(*row, default=1.0) for row in rows])
        self.o.clear()

    def _write(self) -> None:
        work, normalisers = self.buffers.queue.recall(0), registers(2, Float32)
        share = self.share(work)
        box = work.target(share)
        for half in HALVES:
            row, inside = self.rows.at(box, half), self.rows.inside(box, half)
            used = self.rows.positions[half] < share.used
            normalisers[half], lse = self.softmax.finish(half, used)
            shift = self.scales.shifts.read(row, inside & used & (self.lse.address != 0))
            self.lse.write(row, select(normalisers[half] == 0.0, lse, lse + shift * self.scale), inside)
        self.o.scale_rows(normalisers)
        live = [~(normalisers[half] == 0.0) for half in HALVES]
        self.output.write(box, self.o.finished(self.variant.dtype, live))
