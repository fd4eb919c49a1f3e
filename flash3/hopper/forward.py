"""Launches the forward kernel. Inputs like the last ones cost two allocations and one foreign call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash3.hopper import cache, compiler, plan
from flash3.hopper.operands import addresses, blank, is_walkable, launching, layout, row_layout, walkable
from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.kernel import Forward
from flash3.kernels.forward.layout import Geometry
from flash3.problem import Lengths, Problem

# The kernel needs a positive scale. This one leaves every weight at exactly 1, as a scale of 0 does.
TINY_SCALE = 2.0**-100


class ForwardPass:
    def __init__(self, problem: Problem, variant: Variant, tiling: Tiling, sms: int) -> None:
        self.problem, self.cut = problem, plan.cut_queries(problem, tiling.warpgroups, sms)
        self.out_shape, self.lse_shape = problem.out_shape, problem.lse_shape
        self.launcher = cache.launcher(Forward(variant, tiling))
        self.direct: dict[
            tuple[object, ...], Any
        ] = {}  # the geometry of each set of strides that needs no copy

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = q.new_empty(self.out_shape)
        lse = q.new_empty(self.lse_shape, dtype=torch.float32) if need_lse else None
        strides = q.stride(), k.stride(), v.stride(), out.stride()
        pointers = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()
        geometry = self.direct.get(strides)
        if geometry is not None and not (pointers[0] | pointers[1] | pointers[2] | pointers[3]) & 15:
            self._launch(geometry, pointers, lse, lengths)
            return out, lse

        given = q, k, v, out
        operands = (*map(walkable, (-q if self.problem.scale < 0 else q, k, v)), _destination(out))
        geometry = self._geometry(*operands)
        with cache.first_launch:
            self._launch(geometry, addresses(operands), lse, lengths)
        if operands[3] is not out:
            out.copy_(operands[3][..., : out.shape[-1]])
        if all(used is x for used, x in zip(operands, given, strict=True)):
            self.direct[strides] = geometry
        return out, lse

    def _launch(self, geometry: Any, pointers: Sequence[int], lse: Tensor | None, lengths: Lengths) -> None:
        launching(self.problem.device, self.launcher, geometry, *pointers, *addresses((lse, *lengths)))

    def _geometry(self, *operands: Tensor) -> Any:
        others = row_layout(self.problem), self.cut, max(abs(self.problem.scale), TINY_SCALE)
        return compiler.constant(Geometry._make((*map(layout, operands), *others)))


def _destination(out: Tensor) -> Tensor:
    return out if is_walkable(out) else blank(out, out.shape)
