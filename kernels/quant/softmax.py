"""Online softmax for 8-bit weights, in base 2.

e4m3 spans too little to hold a whole row's weights, and rounds by up to 6%. So each block's weights are
taken against that block's own maximum, which is then exact, and the block as a whole gets a float32 weight.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.hopper.dsl import jit, registers, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, across_quad, fold
from flash3.kernels.quant.format import TOP_WEIGHT
from flash3.kernels.softmax import (
    FUSED_LIMIT,
    HEADROOM,
    LOG2E,
    TINY_SCALE,
    exp2,
    exponentiate,
    normalise,
    rounded_product,
)

LOWEST = -3e38  # finite, so that -inf never meets -inf
TOP = math.log2(TOP_WEIGHT)


@dataclass(frozen=True)
class BlockSoftmax:
    """The state of this thread's two rows. A level is a scaled score, times log2(e)."""

    row_scale: cute.Tensor
    reference: cute.Tensor  # the level at which a block weighs 1
    total: cute.Tensor  # this thread's share of the sum of weights
    headroom: Constexpr[float]  # how far a level may exceed the reference before that moves
    paced: Constexpr[bool]

    @staticmethod
    def create(lazy: bool, paced: bool) -> "BlockSoftmax":
        row_scale, reference, total = (registers(2, Float32, 0) for _ in range(3))
        return BlockSoftmax(row_scale, reference, total, HEADROOM * lazy, paced)

    def begin(self, row_scales: list[Float32]) -> None:
        for half in HALVES:
            self.row_scale[half], self.reference[half], self.total[half] = row_scales[half], LOWEST, 0.0

    @jit
    def update(self, s: Accumulator, scale: Float32, o: Accumulator) -> cute.Tensor:
        """Turns a block's scores into weights, rescales O if need be, and returns the block's weight."""
        factors, peaks = registers(2, Float32), registers(2, Float32)
        offsets, weights = registers(2, Float32), registers(2, Float32)
        usual = Boolean(True)
        for half in cutlass.range_constexpr(2):
            factors[half] = cute.arch.fmax(self.row_scale[half] * (scale * LOG2E), TINY_SCALE, nan=True)
            peaks[half] = _extreme(s, half, cutlass.max)
            level = _level(peaks, factors, half)
            offsets[half] = level - TOP
            ceiling = cute.arch.fmin(self.reference[half] + self.headroom, FUSED_LIMIT)
            usual &= (level >= 0.0) & (level <= ceiling)
        if cute.arch.vote_any_sync(~usual):
            self._take_care(s, o, factors, peaks, offsets)
        sums = exponentiate(s, factors, offsets, [Float32(-0.0)] * 2, self.paced)
        for half in cutlass.range_constexpr(2):
            weights[half] = exp2(_level(peaks, factors, half) - self.reference[half])
            self.total[half] += weights[half] * sums[half]
        return weights

    def finish(self, half: int, used: Boolean) -> tuple[Float32, Float32]:
        """A row's normaliser and log-sum-exp."""
        return normalise(self.total[half], (self.reference[half] - TOP) * (1 / LOG2E), used)

    @jit
    def _take_care(
        self, s: Accumulator, o: Accumulator, factors: cute.Tensor, peaks: cute.Tensor, offsets: cute.Tensor
    ) -> None:
        """For a peak that is negative, huge, or far above the reference."""
        if _either([peaks[half] < 0.0 for half in HALVES]):
            for half in cutlass.range_constexpr(2):
                peaks[half] = select(peaks[half] < 0.0, _extreme(s, half, cutlass.min), peaks[half])
        excess, rescale = registers(2, Float32), registers(2, Float32)
        for half in cutlass.range_constexpr(2):
            level, old = _level(peaks, factors, half), self.reference[half]
            fused = cute.math.abs(level) <= FUSED_LIMIT
            offsets[half] = select(fused, level, 0.0) - TOP
            excess[half] = select(fused | (peaks[half] == -math.inf), 0.0, peaks[half])
            self.reference[half] = select(level > old + self.headroom, level, old)
            rescale[half] = select(old == LOWEST, 1.0, exp2(old - self.reference[half]))
            self.total[half] *= rescale[half]
        if _either([excess[half] != 0.0 for half in HALVES]):
            s.subtract_from_rows(excess)
        if _either([rescale[half] != 1.0 for half in HALVES]):
            o.scale_rows(rescale)


def _level(peaks: cute.Tensor, factors: cute.Tensor, half: int) -> Float32:
    return rounded_product(peaks[half], factors[half])


def _extreme(s: Accumulator, half: int, combine: Callable[[Int32, Int32], Int32]) -> Float32:
    """Compares a row's scores by their bits, as Hopper can with three at once. The largest bits are the
    maximum unless all scores are negative, and then the smallest are."""
    bits = fold([score.bitcast(Int32) for score in s.row(half)], combine, arity=3)
    return across_quad(bits, combine).bitcast(Float32)


def _either(conditions: list[Boolean]) -> Boolean:
    return cute.arch.vote_any_sync(fold(conditions, operator.or_))
