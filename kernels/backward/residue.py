"""Rows whose every bias is huge, as when -1e9 or the least float stands for a mask.

Such a row's float32 LSE is too coarse for the weights that are recomputed from it to sum to 1. So the sweep
for dQ walks a tile that has one twice. The first walk only sums the weights, and the logarithm of that sum
is the row's residue, which every sweep then subtracts too.
"""

import math
import operator

from cutlass import Boolean, Float32, Int32, cute

from flash3.kernels.backward.layout import Buffers, Call
from flash3.kernels.config import ROWS
from flash3.kernels.hopper.dsl import divide, select
from flash3.kernels.hopper.fragment import across_quad, fold
from flash3.kernels.hopper.ring import Verdict
from flash3.kernels.hopper.tma import Box
from flash3.kernels.schedule import WARP
from flash3.kernels.sequence import RowValues
from flash3.kernels.softmax import FUSED_LIMIT, LOG2E
from flash3.kernels.work import Work

SPACING = 2.0**-23  # of float32 values, relative to their size


def is_huge(lse: Float32) -> Boolean:
    return (cute.math.abs(lse) > FUSED_LIMIT / LOG2E) & (cute.math.abs(lse) < math.inf)


def residue_of(share: Float32, lse: Float32) -> Float32:
    """From this thread's share of a row's weights. A sum that rounding cannot explain is left as it is:
    the rest of the weight then lies with a sink, or with keys that another call has."""
    residue = cute.math.log2(across_quad(share, operator.add), fastmath=True)
    explained = cute.math.abs(residue) <= cute.math.abs(lse) * (SPACING * LOG2E)
    return select(is_huge(lse) & explained, residue, 0.0)


def inspect(call: Call, work: Work, buffers: Buffers, warpgroups: int) -> Boolean:
    """The leading warp looks at a tile's LSEs, and tells the consumers whether it walks the tile twice."""
    partition, lses, found = call.partition, RowValues(call.at.lse, call.geometry.lse), []
    for first in range(0, warpgroups * ROWS, WARP):
        position, head = divide(first + cute.arch.lane_idx(), partition.packing.heads)
        inside = (position < partition.order.tile_rows) & (work.position + position < work.used)
        row = Box(work.sequence, work.start + work.position + position, work.head + head, Int32(0))
        found.append(is_huge(lses.read(row, inside)))
    coarse = cute.arch.vote_any_sync(fold(found, operator.or_))
    buffers.verdicts.put(Verdict(Int32(coarse)))
    return coarse
