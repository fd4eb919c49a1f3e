"""Rows whose every bias is huge, as when the least float stands for a mask.

Rounding makes their scores equal, and takes log(keys) from their LSE, so P recomputed from it would be 1 for
each key. The products have no say in such scores, so the keys are counted here with no GEMM.
"""

import math
import operator

import cutlass
from cutlass import Boolean, Float32, cute

from flash3.kernels.hopper.dsl import jit, registers, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, across_quad
from flash3.kernels.score import Scoring, hide_masked
from flash3.kernels.sequence import OwnRows
from flash3.kernels.sparse import Sparse, Stop
from flash3.kernels.work import Share, Work

ABSORBING = 2.0**24  # an LSE from which a float32 cannot tell one key from two
WIDTH = 16


@jit
def find_residues(
    scoring: Scoring, sparse: Sparse | None, rows: OwnRows, work: Work, share: Share, lses: list[Float32]
) -> list[Float32]:
    absorbed = [(cute.math.abs(lse) >= ABSORBING) & (cute.math.abs(lse) < math.inf) for lse in lses]
    counts = registers(2, Float32, 0)
    if cute.arch.vote_any_sync(absorbed[0] | absorbed[1]):
        site = scoring.site(work, share, rows, work.head)
        for column in cutlass.range(share.begin & -WIDTH, share.end, WIDTH, unroll=1):
            s = Accumulator.allocate(WIDTH, 0.0)
            scoring.apply(s, site, column)
            hide_masked(s, scoring, sparse, site, Stop(column, work.head, Boolean(True)), -math.inf)
            share.band.apply(s, rows.positions, column)
            _count(s, lses, counts)
    totals = [cute.arch.fmax(across_quad(counts[half], operator.add), 1.0) for half in HALVES]
    return [select(absorbed[half], cute.math.log2(totals[half], fastmath=True), 0.0) for half in HALVES]


def _count(s: Accumulator, lses: list[Float32], counts: cute.Tensor) -> None:
    for half in HALVES:
        counts[half] += sum((select(score == lses[half], 1.0, 0.0) for score in s.row(half)), Float32(0.0))
