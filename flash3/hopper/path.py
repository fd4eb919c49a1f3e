"""The Hopper path. The compiler is imported by the first launch, and no sooner."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from flash3.hopper.plan import make_plan
from flash3.problem import Lengths, Problem


class HopperPath:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.plan = make_plan(problem, torch.cuda.get_device_properties(problem.device).multi_processor_count)
        self.is_empty = 0 in (problem.batch, problem.rows_q, problem.rows_k, problem.heads)

    def describe(self) -> str:
        plan = self.plan
        source = "as given" if self.problem.tiling else "from the table, by head dim and mask"
        return (
            f"{plan.tiling}, {source}\n"
            f"{plan.grid} persistent CTAs; a tile is {plan.tile_rows} positions of {plan.packed_heads} query head(s)"
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        if not self.is_empty:
            return self._forward(q, k, v, lengths, out, need_lse)
        out = q.new_zeros(self.problem.out_shape) if out is None else out.zero_()
        return out, q.new_full(self.problem.lse_shape, -math.inf, dtype=torch.float32) if need_lse else None

    @cached_property
    def _forward(self) -> Callable[..., tuple[Tensor, Tensor | None]]:
        from flash3.hopper.forward import ForwardPass

        return ForwardPass(self.problem, self.plan)
