"""From a product of Q and K to a score: softcap, bias and ALiBi, each beside its derivative.

Every method emits code only for the features that the kernel has. Scores stay in whatever unit is cheapest,
and the softmax multiplies by `unit`.
"""

import math
from dataclasses import dataclass
from typing import Any, cast

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from flash3.kernels.config import Features
from flash3.kernels.dropout import Dropout
from flash3.kernels.hopper.dsl import jit, load_or, ptx, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, unpack
from flash3.kernels.mask_tensor import MaskTensor, add_bias_gradient
from flash3.kernels.sequence import OwnRows
from flash3.kernels.softmax import TINY_SCALE, add_sink
from flash3.kernels.sparse import Sparse, Stop
from flash3.kernels.terms import Site, Terms, nearest_used, own_columns
from flash3.kernels.work import Share, Work


@dataclass(frozen=True)
class Scoring:
    terms: Terms  # None, as is every Site, if the kernel has no features
    scale: Float32
    dropout: Dropout | None
    features: Constexpr[Features]
    dtype: Constexpr[str]
    transposed: Constexpr[bool]  # rows are keys

    @staticmethod
    def create(
        terms: Any, scale: Float32, features: Features, dtype: str, transposed: bool = False
    ) -> "Scoring":
        if features.alibi:  # slopes are divided by it
            scale = select(cute.math.abs(scale) < TINY_SCALE, TINY_SCALE, scale)
        return Scoring(
            terms, scale, Dropout.create(terms) if features.dropout else None, features, dtype, transposed
        )

    @property
    def unit(self) -> Float32:
        """A bias keeps its own, in which the least float still fits."""
        if self.features.bias:
            return Float32(1.0)
        return self.terms.settings.cap if self.features.softcap else self.scale

    @property
    def keep_scale(self) -> Float32:
        return self.terms.settings.keep_scale if self.dropout else Float32(1.0)

    def site(self, work: Work, share: Share, rows: OwnRows, head: Int32) -> Site:
        if not self.features:
            return cast(Site, None)
        settings, heads = self.terms.settings, [head + own for own in rows.heads]
        lag = work.used - work.walked_used if self.transposed else work.walked_used - work.used
        live = [(own < share.used) & (work.sequence >= 0) for own in rows.positions]
        slopes = [
            load_or(self.terms.at.slopes + settings.slopes.offset(work.sequence, head), Float32(0.0), wanted)
            for head, wanted in zip(heads, live, strict=True)
            if self.features.alibi
        ]
        positions = [nearest_used(share.position + own, work.used) for own in rows.positions]
        first_key = Int32(0) if self.transposed else select(settings.tree != 0, -lag, work.walked_start)
        return Site(
            work.sequence, heads, positions, live, slopes, lag, work.walked_used, first_key, self.transposed
        )

    def apply(self, s: Accumulator, site: Site, block: Int32) -> list[Float32] | None:
        """Returns the softcap's tanh, from which `chain` takes its derivative."""
        capped, unit = None, self.scale
        if self.features.softcap:
            unit = self.terms.settings.cap
            factor = self.scale * cute.arch.rcp_approx(unit)
            s.assign(capped := [_tanh(x * factor) for x in s.values()])
        if self.features.bias:
            biases = MaskTensor(self.terms, self.features.mask).read(site, block, s.columns)
            for half in HALVES:
                s.set_row(half, [x * unit + bias for x, bias in zip(s.row(half), biases[half], strict=True)])
        for half in HALVES if self.features.alibi else ():
            slope, lag = (
                site.slopes[half] * cute.arch.rcp_approx(self.unit),
                -site.lag if self.transposed else site.lag,
            )
            diagonal = Float32(site.rows[half] + lag - site.column(block))
            columns = zip(s.row(half), own_columns(s.columns), strict=True)
            s.set_row(half, [x - slope * cute.math.abs(diagonal - column) for x, column in columns])
        return capped

    def chain(self, ds: Accumulator, site: Site, block: Int32, capped: list[Float32] | None) -> None:
        """Turns the gradient of the scores into that of the scaled products."""
        if self.features.dbias and not self.transposed:
            add_bias_gradient(self.terms, ds, site, block, fixed_point=self.features.dbias == "fixed")
        if capped:
            ds.assign([x * (1.0 - tanh * tanh) for x, tanh in zip(ds.values(), capped, strict=True)])

    def drop(self, site: Site, block: Int32, *matrices: Accumulator) -> None:
        if self.dropout:
            self.dropout.apply(site, block, *matrices)

    def finish(
        self, normaliser: Float32, lse: Float32, head: Int32, used: Boolean
    ) -> tuple[Float32, Float32]:
        """A row's normaliser and LSE, with its sink and dropout's scale."""
        if self.features.sinks:
            normaliser, lse = add_sink(normaliser, lse, self.sink(head, used))
        return normaliser * self.keep_scale, lse

    def sink(self, head: Int32, used: Boolean) -> Float32:
        size = self.terms.settings.sink_bytes
        address = self.terms.at.sinks + Int64(size * head)
        (word,) = ptx("@$2 ld.global.u16 $0, [$1];", address, used & (size == 2), updates=[Int32(0)])
        return select(used, load_or(address, unpack([word], self.dtype)[0], used & (size == 4)), -math.inf)


@jit
def hide_masked(
    s: Accumulator,
    scoring: Scoring,
    sparse: Sparse | None,
    site: Site,
    stop: Stop,
    hidden: Constexpr[float],
) -> None:
    """Replaces what a boolean attn_mask or a block mask hides. A tree has no say in the keys before it."""
    if cutlass.const_expr(scoring.features.mask == "bool" or scoring.features.blocks):
        if stop.tested & (stop.column + site.first_key + s.columns > 0):
            if cutlass.const_expr(scoring.features.mask == "bool"):
                MaskTensor(scoring.terms, "bool").hide(s, site, stop.column, hidden)
            if cutlass.const_expr(scoring.features.blocks):
                sparse.hide_blocks(s, site, stop.column, hidden)


def _tanh(x: Float32) -> Float32:
    return ptx("tanh.approx.f32 $0, $1;", x, returns=[Float32], pure=True)[0]
