"""The Hopper path for a KV cache. The compiler is imported by the first launch, and no sooner."""

from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flash3.cache_problem import CacheOperands, CacheProblem
from flash3.hopper import plan, tiling
from flash3.hopper.path import nothing_seen
from flash3.kernels.config import Features, Variant
from flash3.problem import Lengths, Repeat

if TYPE_CHECKING:
    from flash3.hopper.append import AppendPass
    from flash3.hopper.serving import ServingPass


def serving_variant(problem: CacheProblem) -> Variant:
    attention = problem.attention
    dtype = attention.out_dtype if problem.rotary else attention.dtype  # rotated queries have 16 bits
    features = plan.features_of(attention, cached=True)
    return _variant(dtype, attention.dim, attention.dim_v, problem.dtype, problem.latent, features)


# A cache that grows is a new problem at every token, so what does not depend on its length is kept.
@cache
def _variant(
    dtype: torch.dtype, dim: int, dim_v: int, cache_dtype: torch.dtype, latent: bool, features: Features
) -> Variant:
    return replace(plan.cache_variant(dtype, dim, dim_v, cache_dtype, latent), features=features)


class HopperCache:
    def __init__(self, problem: CacheProblem) -> None:
        attention = problem.attention
        plan.check_rows(attention)
        self.problem = replace(problem, max_splits=1) if attention.deterministic else problem
        self.sms = torch.cuda.get_device_properties(attention.device).multi_processor_count
        self.variant = serving_variant(problem)
        # Tilings round differently, and a deterministic request must not depend on its neighbours.
        if attention.tiling or attention.deterministic:
            self.tiling = attention.tiling or tiling.serving_tiling(self.variant)
            self.choices = [self.tiling]
        else:
            self.tiling = tiling.serving_tiling(self.variant, plan.request_rows(attention))
            self.choices = list(tiling.serving_tilings(self.variant).values())
        self.tiling.check(self.variant)
        self.is_empty = 0 in (attention.batch, attention.rows_q)
        self.appends = bool(attention.batch and (problem.rows_new or problem.rotary))

    def describe(self) -> str:
        groups = self.tiling.row_groups(self.variant)
        cut = plan.cut_requests(self.problem.attention, self.tiling.rows, groups, self.sms)
        piece, alignment = plan.pieces(self.problem, self.tiling.block_keys)
        return (
            f"{'A launch that appends, then ' * self.appends}{self.tiling}\n"
            f"  {cut.ctas} CTAs; a tile is {cut.order[1]} rows of {cut.packing[0]} query head(s)\n"
            f"  Keys are {f'copied by TMA, {piece} at a time' if alignment else 'gathered'}, and "
            f"{'never split' if self.problem.max_splits == 1 else 'split on the device'}"
        )

    def attend(
        self, operands: CacheOperands, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        serving = self._serving
        serving.check(operands)
        q = self._append(operands) if self.appends else operands.q
        if self.is_empty:
            return nothing_seen(self.problem.attention, Lengths(), None, out, need_lse)
        return serving(q, operands, out, need_lse)

    def repeater(self, operands: CacheOperands, out: Tensor) -> Repeat | None:
        """For a call that has just returned `out`. None unless it was one launch, on its own tensors."""
        return None if self.appends or self.is_empty else self._serving.repeater(operands, out)

    @cached_property
    def _serving(self) -> "ServingPass":
        from flash3.hopper.serving import ServingPass, load

        for choice in self.choices:  # so that a new shape never compiles
            load(self.variant, choice)
        return ServingPass(self.problem, self.variant, self.tiling, self.sms)

    @cached_property
    def _append(self) -> "AppendPass":
        from flash3.hopper.append import AppendPass

        return AppendPass(self.problem)
