"""Online softmax over the blocks of a row, in base 2 and unnormalised until the end.

Weights are taken against a reference score, which need not be the row's maximum: it only has to keep them
in range. With `lazy_rescale` it moves when a score exceeds it 2^8-fold in weight (as in FlashAttention-4),
so most steps neither find the maximum nor rescale O. Each row decides alone, so its bits do not depend on
the rows beside it.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.config import EXP_GROUP, Tiling
from flash3.kernels.hopper.dsl import jit, ptx, registers, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, across_quad, fold

HEADROOM = 8.0  # log2 of the largest weight; FP16 holds it with room to spare
# score * scale - reference * scale is one FMA, but the second product is rounded. Past this size the
# rounding would show in the weights, and the reference is subtracted first.
FUSED_LIMIT = 4096.0
TINY_SCALE = 2.0**-100  # leaves every weight at exactly 1, as a scale of 0 does, but keeps -inf
LOWEST = -3.4028234663852886e38  # the least finite float32, so that -inf never meets -inf
PACE = 8
ROUNDER = 1.5 * 2**23 + 127  # added to x, it leaves round(x) in the low bits, biased as an exponent is
CUBIC = (0.05500895, 0.24221101, 0.69328293, 1.0)  # within 1.02e-4 of 2^x, relatively, from -1/2 to 1/2
ALWAYS = -(1 << 31)
LOG2E = math.log2(math.e)


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def polynomial_exp2(x: Float32) -> Float32:
    """Spares the special-function unit, as in FlashAttention-4: 2^round(x) times a cubic in the rest."""
    x = cute.arch.fmax(x, -127.0, nan=True)  # whose power has the bits of 0
    (shifted,) = ptx("add.rn.f32 $0, $1, $2;", x, Float32(ROUNDER), returns=[Float32], pure=True)
    rest, power = x - (shifted - ROUNDER), (shifted.bitcast(Int32) << 23).bitcast(Float32)
    return power * reduce(lambda value, coefficient: value * rest + coefficient, CUBIC)


def nth_exp2(x: Float32, index: int, polynomials: int) -> Float32:
    """Takes the polynomial for so many of every EXP_GROUP indices, evenly spread."""
    return polynomial_exp2(x) if index * polynomials % EXP_GROUP < polynomials else exp2(x)


def saturated(x: Float32) -> Float32:
    """Clamped to [0, 1], with 0 for NaN."""
    return ptx("cvt.sat.f32.f32 $0, $1;", x, returns=[Float32], pure=True)[0]


def after(value: Float32, earlier: Float32) -> Float32:
    """The same value, but not known to ptxas until the other, finite one is."""
    return ptx("fma.rn.f32 $0, $1, 0f00000000, $2;", earlier, value, returns=[Float32], pure=True)[0]


def rounded_product(a: Float32, b: Float32) -> Float32:
    """A product that is never fused into an FMA."""
    return ptx("mul.rn.f32 $0, $1, $2;", a, b, returns=[Float32], pure=True)[0]


def normalise(share: Float32, reference: Float32, used: Boolean) -> tuple[Float32, Float32]:
    """A row's normaliser and log-sum-exp, from this thread's share of its weights."""
    return _normalise(across_quad(share, operator.add), reference, used)


def _normalise(total: Float32, reference: Float32, used: Boolean) -> tuple[Float32, Float32]:
    seen = used & ~(total == 0.0)
    lse = reference + cute.math.log2(total, fastmath=True) * (1 / LOG2E)
    return select(seen, cute.arch.rcp_approx(total), 0.0), select(seen, lse, -math.inf)


@dataclass(frozen=True)
class Softmax:
    """The state of this thread's two rows."""

    natural_scale: Float32  # positive
    scale: Float32  # that times log2(e)
    slack: Float32  # HEADROOM in units of score
    reference: cute.Tensor
    offset: cute.Tensor  # what the exponent subtracts
    alarm: cute.Tensor  # the bits of the score that calls for a closer look
    total: cute.Tensor  # this thread's share of the sum of weights
    rescale: cute.Tensor  # what O must be multiplied by
    needs_lse: Boolean  # which the tensor cores' sums are too coarse for, as they add the rounded weights
    tiling: Constexpr[Tiling]

    @staticmethod
    def create(scale: Float32, needs_lse: Boolean, tiling: Tiling) -> "Softmax":
        return Softmax(
            natural_scale=scale,
            scale=scale * LOG2E,
            slack=HEADROOM / LOG2E * cute.arch.rcp_approx(scale),
            reference=registers(2, Float32, 0),
            offset=registers(2, Float32, 0),
            alarm=registers(2, Int32, 0),
            total=registers(2, Float32, 0),
            rescale=registers(2, Float32, 0),
            needs_lse=needs_lse,
            tiling=tiling,
        )

    def begin(self, s: Accumulator) -> None:
        """Turns the scores of a row's first block into weights."""
        for half in HALVES:
            self.reference[half] = _maximum(s, half)
        self._settle(s)
        self._exponentiate(s)

    def clear(self) -> None:
        """Of rows that have seen no key. `update` can then take their first block too."""
        self.reference.fill(-math.inf)
        self.alarm.fill(ALWAYS)
        self.total.fill(0.0)

    @jit
    def update(self, s: Accumulator) -> Boolean:
        """The same for a later block. Returns whether O must be multiplied by `rescale`."""
        moved = Boolean(True)
        if cutlass.const_expr(self.tiling.lazy_rescale):
            moved = cute.arch.vote_any_sync(self._alarmed(s, 0) | self._alarmed(s, 1))
        if moved:
            self._move(s)
            self._settle(s)
        self._exponentiate(s)
        return moved

    def finish(self, half: int, used: Boolean) -> Float32:
        """Ends a row: leaves its normaliser in `rescale`, but for any tensor sum, and returns its LSE."""
        normaliser, lse = normalise(self.total[half], self.reference[half] * self.natural_scale, used)
        self.rescale[half] = select(used, 1.0, 0.0) if self.tiling.tensor_sums else normaliser
        self.total[half] = 0.0
        return lse

    def summary(self, half: int, used: Boolean) -> tuple[Float32, Float32]:
        """A row's reference in natural units, and the sum of its weights. One not in use saw no key."""
        reference, total = (
            self.reference[half] * self.natural_scale,
            across_quad(self.total[half], operator.add),
        )
        return select(used, reference, -math.inf), select(used, total, 0.0)

    def sums(self) -> list[Float32]:
        """Of whole rows so far, or 1 for a row that has seen no key."""
        totals = (across_quad(self.total[half], operator.add) for half in HALVES)
        return [select(total == 0.0, 1.0, total) for total in totals]

    def divide(self, half: int, total: Float32) -> None:
        """Completes a normaliser with the row's sum from the tensor cores."""
        live = ~(total == 0.0) & ~(self.rescale[half] == 0.0)
        self.rescale[half] = select(live, self.rescale[half] * cute.arch.rcp_approx(total), 0.0)

    def state(self) -> list[Float32]:
        return [*(self.reference[half] for half in HALVES), *(self.total[half] for half in HALVES)]

    def adopt(self, state: list[Float32]) -> Boolean:
        """Follows another warpgroup's `update` of the same rows, from its `state`."""
        for half in HALVES:
            old, new = self.reference[half], state[half]
            self.rescale[half] = select(new > old, exp2((old - new) * self.scale), 1.0)
            self.reference[half], self.total[half] = new, state[2 + half]
        return cute.arch.vote_any_sync((self.rescale[0] != 1.0) | (self.rescale[1] != 1.0))

    def _alarmed(self, s: Accumulator, half: int) -> Boolean:
        # Floats compare with a positive float as their bits do, and Hopper has an integer maximum of
        # three inputs but no float one.
        return fold([score.bitcast(Int32) for score in s.row(half)], cutlass.max, arity=3) >= self.alarm[half]

    def _move(self, s: Accumulator) -> None:
        for half in HALVES:
            old, peak = self.reference[half], _maximum(s, half)
            rise = (peak - old) * self.scale
            moves = rise > (HEADROOM if self.tiling.lazy_rescale else 0.0)
            self.reference[half] = select(moves, peak, old)
            self.rescale[half] = select(moves, exp2(-rise), 1.0)
            self.total[half] *= self.rescale[half]

    @jit
    def _settle(self, s: Accumulator) -> None:
        """Derives the offset and the alarm from the reference."""
        excess = registers(2, Float32)
        for half in cutlass.range_constexpr(2):
            reference = self.reference[half]
            fused = cute.math.abs(reference * self.scale) < FUSED_LIMIT
            self.offset[half] = select(fused, reference * self.scale, 0.0)
            excess[half] = select(fused | (reference == -math.inf), 0.0, reference)
            bound = reference + self.slack
            self.alarm[half] = select(fused & (bound > 0.0), bound.bitcast(Int32), ALWAYS)
        if cute.arch.vote_any_sync((excess[0] != 0.0) | (excess[1] != 0.0)):
            s.subtract_from_rows(excess)

    @jit
    def _exponentiate(self, s: Accumulator) -> None:
        if cutlass.const_expr(not self.tiling.tensor_sums):
            self._weigh(s, adds=True)
        elif self.needs_lse:
            self._weigh(s, adds=True)
        else:
            self._weigh(s, adds=False)

    def _weigh(self, s: Accumulator, adds: bool) -> None:
        """Left alone, ptxas issues all the FMAs first, and then waits on the exponential unit with nothing to
        do. With `paced`, each group of scores is made to depend on the group before the last."""
        tiling = self.tiling
        done: list[Float32] = []
        for half in HALVES:
            offset, weights = self.offset[half], []
            for i, score in enumerate(s.row(half)):
                if tiling.paced and i % PACE == 0 and len(done) >= PACE:
                    offset = after(self.offset[half], done[-PACE])
                weights.append(nth_exp2(score * self.scale - offset, i, tiling.polynomial_exps))
                if adds:
                    self.total[half] += weights[-1]
                done.append(self.total[half] if adds else weights[-1])
            s.set_row(half, weights)
            done = [saturated(x) for x in done]  # or a NaN would pass to the other row


def _maximum(s: Accumulator, half: int) -> Float32:
    return across_quad(fold(s.row(half), cute.arch.fmax), cute.arch.fmax)


class Part(NamedTuple):
    """Attention over some of a row's keys. Its values must be finite even if it saw none.

    Its LSE is the reference plus the total's logarithm. They stay apart, as a huge LSE would lose the second.
    """

    values: list[Float32]
    reference: Float32
    total: Float32 | float = 1.0


@dataclass(frozen=True)
class Merger:
    """Some columns of one row of attention over many keys, from its results over parts of them."""

    values: cute.Tensor
    peak: cute.Tensor  # the largest reference so far
    total: cute.Tensor

    @staticmethod
    def create(columns: int) -> "Merger":
        return Merger(registers(columns, Float32, 0), registers(1, Float32, LOWEST), registers(1, Float32, 0))

    def add(self, parts: Sequence[Part]) -> None:
        peak = fold([self.peak[0], *(part.reference for part in parts)], cute.arch.fmax)
        rescale = exp2((self.peak[0] - peak) * LOG2E)
        weights = [exp2((part.reference - peak) * LOG2E) * part.total for part in parts]
        self.peak[0], self.total[0] = peak, sum(weights, self.total[0] * rescale)
        for i in range(cute.size(self.values)):
            terms = (part.values[i] * weight for part, weight in zip(parts, weights, strict=True))
            self.values[i] = sum(terms, self.values[i] * rescale)

    def finish(self) -> tuple[list[Float32], Float32]:
        normaliser, lse = _normalise(self.total[0], self.peak[0], Boolean(True))
        return [self.values[i] * normaliser for i in range(cute.size(self.values))], lse


def add_sink(normaliser: Float32, lse: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """A sink is a part of the row with no value."""
    merger = Merger.create(1)
    merger.add([Part([normaliser], lse), Part([Float32(0.0)], sink)])
    (normaliser,), lse = merger.finish()
    return normaliser, lse


def subtract_lse(s: Accumulator, scale: Float32, lse: list[Float32]) -> None:
    """For an LSE past FUSED_LIMIT. The scaled score is rounded as it was for the LSE, so the two cancel."""
    s.assign([rounded_product(score, scale) - offset for score, offset in zip(s.values(), lse, strict=True)])


def recompute(s: Accumulator, scale: Float32, offsets: list[Float32]) -> None:
    """Turns scores into probabilities, given each one's LSE times log2(e)."""
    scale *= LOG2E
    s.assign([exp2(score * scale - offset) for score, offset in zip(s.values(), offsets, strict=True)])


def score_gradient(dp: Accumulator, p: list[Float32], deltas: list[Float32], keep_scale: Float32) -> None:
    """Turns dP into dS = P (dP - delta). Dropout scales the dP of the weights that it keeps."""
    terms = zip(p, dp.values(), deltas, strict=True)
    dp.assign([probability * (gradient * keep_scale - delta) for probability, gradient, delta in terms])
