"""An in-kernel timeline: each warp marks the phases that it enters, by its SM's clock."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, cute

from flash3.kernels.hopper.dsl import jit, ptx, registers, warp
from flash3.kernels.hopper.ring import Ring
from flash3.kernels.trace_format import LOG_START, LOG_WORDS, PHASE_BITS, Phase

MARK = """{{
.reg .b32 word; .reg .b64 at; .reg .pred room;
and.b32 word, $0, {last}; setp.ne.b32 room, word, {last};
mov.u32 word, %clock; mad.lo.u32 word, word, {unit}, {phase};
mad.wide.u32 at, $0, 4, $1; @room st.global.b32 [at+{start}], word; @room add.u32 $0, $0, 1;
}}"""


@dataclass(frozen=True)
class Tracer:
    """One that is off holds nothing and emits nothing."""

    log: Int64 | None = None
    cursor: cute.Tensor | None = None

    @staticmethod
    def create(log: Int64, on: bool) -> "Tracer":
        if not on:
            return Tracer()
        cursor, warps = registers(1, Uint32), cute.arch.block_dim()[0] >> 5
        cursor[0] = Uint32((cute.arch.block_idx()[0] * warps + warp()) * LOG_WORDS)
        return Tracer(log, cursor)

    def mark(self, phase: Phase) -> None:
        if self.cursor is not None:
            code = MARK.format(
                last=LOG_WORDS - 1, unit=1 << PHASE_BITS, phase=phase.value, start=4 * LOG_START
            )
            (self.cursor[0],) = ptx(code, self.log, updates=[self.cursor[0]])


@jit
def watch(tracer: Tracer, rings: Constexpr[dict[Phase, Ring]], blocks: Int32) -> None:
    """A spare warp, which counts among the rings' readers, marks the landing of so many blocks in each."""
    left = registers(len(rings), Int32, 0)
    left.fill(blocks)
    while sum(left[i] for i in range(len(rings))) > 0:
        for i in cutlass.range_constexpr(len(rings)):
            phase, ring = list(rings.items())[i]
            if cute.arch.vote_all_sync((left[i] > 0) & ring.is_full()):
                tracer.mark(phase)
                ring.release()
                left[i] -= 1
        ptx("nanosleep.u32 20;")
