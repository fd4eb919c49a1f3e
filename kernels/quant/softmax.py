"""Online softmax for 8-bit weights, in base 2, with no exponential for each score.

e4m3 spans too little to hold a whole row's weights. So each block's weights are taken against that block's
own maximum, which is then exact, and the block as a whole gets a float32 weight.

A float's bits are close to its logarithm (Schraudolph, 1999), and a score is the logarithm of a weight. With
three bits of mantissa that is nearly as good as rounding the true weight, so one FMA turns a score into its
e4m3 byte. O is divided by the sum of these very weights. Only an LSE needs the true ones.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.config import Tiling
from flash3.kernels.hopper.dsl import jit, registers, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, across_quad, fold
from flash3.kernels.quant.format import CODES_PER_OCTAVE, TOP_CODE
from flash3.kernels.softmax import (
    FUSED_LIMIT,
    HEADROOM,
    LOG2E,
    LOWEST,
    TINY_SCALE,
    exp2,
    normalise,
    nth_exp2,
    rounded_product,
)


@dataclass(frozen=True)
class BlockSoftmax:
    """The state of this thread's two rows. A level is a scaled score, times log2(e)."""

    reference: cute.Tensor  # the level at which a block weighs 1
    total: cute.Tensor  # of the rounded weights
    true_total: cute.Tensor  # this thread's share of it
    needs_lse: Boolean
    headroom: Constexpr[float]  # how far a level may exceed the reference before that moves
    polynomials: Constexpr[int]

    @staticmethod
    def create(needs_lse: Boolean, tiling: Tiling) -> "BlockSoftmax":
        reference, total, true_total = (registers(2, Float32, 0) for _ in range(3))
        return BlockSoftmax(
            reference, total, true_total, needs_lse, HEADROOM * tiling.lazy_rescale, tiling.polynomial_exps
        )

    def begin(self) -> None:
        for half in HALVES:
            self.reference[half] = LOWEST
            self.total[half] = self.true_total[half] = 0.0

    @jit
    def update(self, s: Accumulator, units: list[Float32], o: Accumulator) -> list[Float32]:
        """Turns a block's scores into codes, rescales O if need be, and returns the block's weight."""
        factors, peaks, offsets = registers(2, Float32), registers(2, Float32), registers(2, Float32)
        usual = ~self.needs_lse
        for half in cutlass.range_constexpr(2):
            factors[half] = cute.arch.fmax(units[half] * LOG2E, TINY_SCALE, nan=True)
            peaks[half] = _extreme(s, half, cutlass.max)
            offsets[half] = _level(peaks, factors, half)
            ceiling = cute.arch.fmin(self.reference[half] + self.headroom, FUSED_LIMIT)
            usual &= (offsets[half] >= 0.0) & (offsets[half] <= ceiling)
        if cute.arch.vote_any_sync(~usual):
            self._take_care(s, o, factors, peaks, offsets)
            if self.needs_lse:
                self._add_true_weights(s, factors, peaks, offsets)
        _encode(s, factors, offsets)
        return self._weights(peaks, factors)

    def add(self, sums: list[Float32], weights: list[Float32]) -> None:
        """Takes the sums of a block's rounded weights."""
        for half in HALVES:
            self.total[half] += weights[half] * sums[half]

    def finish(self, half: int, used: Boolean) -> tuple[Float32, Float32]:
        """A row's normaliser and log-sum-exp."""
        normaliser = select(used & ~(self.total[half] == 0.0), cute.arch.rcp_approx(self.total[half]), 0.0)
        return normaliser, normalise(self.true_total[half], self.reference[half] * (1 / LOG2E), used)[1]

    def _weights(self, peaks: cute.Tensor, factors: cute.Tensor) -> list[Float32]:
        return [exp2(_level(peaks, factors, half) - self.reference[half]) for half in HALVES]

    def _add_true_weights(
        self, s: Accumulator, factors: cute.Tensor, peaks: cute.Tensor, offsets: cute.Tensor
    ) -> None:
        for half, weight in enumerate(self._weights(peaks, factors)):
            levels = (score * factors[half] - offsets[half] for score in s.row(half))
            terms = (nth_exp2(level, i, self.polynomials) for i, level in enumerate(levels))
            self.true_total[half] += weight * sum(terms, Float32(-0.0))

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
            offsets[half] = select(fused, level, 0.0)
            excess[half] = select(fused | (peaks[half] == -math.inf), 0.0, peaks[half])
            self.reference[half] = select(level > old + self.headroom, level, old)
            rescale[half] = select(old == LOWEST, 1.0, exp2(old - self.reference[half]))
            self.total[half] *= rescale[half]
            self.true_total[half] *= rescale[half]
        if _either([excess[half] != 0.0 for half in HALVES]):
            s.subtract_from_rows(excess)
        if _either([rescale[half] != 1.0 for half in HALVES]):
            o.scale_rows(rescale)


def _encode(s: Accumulator, factors: cute.Tensor, offsets: cute.Tensor) -> None:
    for half in HALVES:
        slope, intercept = factors[half] * CODES_PER_OCTAVE, TOP_CODE - offsets[half] * CODES_PER_OCTAVE
        s.set_row(half, [score * slope + intercept for score in s.row(half)])


def _level(peaks: cute.Tensor, factors: cute.Tensor, half: int) -> Float32:
    return rounded_product(peaks[half], factors[half])


def _extreme(s: Accumulator, half: int, combine: Callable[[Int32, Int32], Int32]) -> Float32:
    """Compares a row's scores by their bits, as Hopper can with three at once. The largest bits are the
    maximum unless all scores are negative, and then the smallest are."""
    bits = fold([score.bitcast(Int32) for score in s.row(half)], combine, arity=3)
    return across_quad(bits, combine).bitcast(Float32)


def _either(conditions: list[Boolean]) -> Boolean:
    return cute.arch.vote_any_sync(fold(conditions, operator.or_))
