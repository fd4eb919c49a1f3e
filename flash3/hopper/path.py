"""The Hopper path. The compiler is imported by the first launch, and no sooner."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from flash3.hopper import plan, tiling
from flash3.problem import Gradients, Lengths, Problem, Terms


def nothing_seen(problem: Problem, out: Tensor | None, need_lse: bool) -> tuple[Tensor, Tensor | None]:
    if out is None:
        out = torch.empty(problem.out_shape, dtype=problem.out_dtype, device=problem.device)
    lse = out.new_full(problem.lse_shape, -math.inf, dtype=torch.float32) if need_lse else None
    return out.zero_(), lse


class HopperPath:
    def __init__(self, problem: Problem) -> None:
        plan.check_rows(problem)
        self.problem = problem
        self.card = torch.cuda.get_device_properties(problem.device)
        self.variant = plan.variant_of(problem.dtype, problem.dim, problem.dim_v, problem.recipe)
        self.tiling = problem.tiling or tiling.forward_tiling(self.variant, problem.sliding)
        self.tiling.check(self.variant)
        self.is_empty = 0 in (problem.batch, problem.rows_q, problem.rows_k)

    def describe(self) -> str:
        cut = plan.cut_queries(self.problem, self.tiling.warpgroups, self.card.multi_processor_count)
        source = "as given" if self.problem.tiling else "from the table, by head dim and mask"
        sweeps = tiling.backward_sweeps(self.variant, self.problem)
        return (
            f"Forward: {self.tiling}, {source}\n"
            f"  {cut.ctas} CTAs; a tile is {cut.order[1]} rows of {cut.packing[0]} query head(s)\n"
            "Backward: " + ", then ".join(map(str, sweeps))
        )

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.is_empty:
            return nothing_seen(self.problem, out, need_lse)
        return self._forward(q, k, v, lengths, out, need_lse)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        dlse: Tensor | None,
        lengths: Lengths,
        terms: Terms | None = None,
        need_dbias: bool = False,
    ) -> Gradients:
        if self.is_empty:
            dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
            return Gradients(dq, dk, dv, None, torch.empty_like(lse))
        return self._backward(dout, q, k, v, out, lse, dlse, lengths)

    @cached_property
    def _forward(self) -> Callable[..., tuple[Tensor, Tensor | None]]:
        from flash3.hopper.forward import ForwardPass

        return ForwardPass(self.problem, self.variant, self.tiling, self.card.multi_processor_count)

    @cached_property
    def _backward(self) -> Callable[..., Gradients]:
        from flash3.hopper import cache
        from flash3.hopper.backward import BackwardPass, kernels_of

        # Those that other lengths would take are loaded too, so that a new shape never compiles.
        for sweeps in tiling.backward_choices(self.variant, self.problem.deterministic):
            for kernel in kernels_of(self.variant, sweeps):
                cache.launcher(kernel)
        sweeps = tiling.backward_sweeps(self.variant, self.problem)
        return BackwardPass(self.problem, self.variant, sweeps, self.card.multi_processor_count)
