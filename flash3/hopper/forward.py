"""Launches the forward kernel. Inputs like the last ones cost two allocations and one foreign call."""

import math
from typing import Any

import torch
from torch import Tensor

from flash3.hopper import cache, compiler
from flash3.hopper.operands import addresses, blank, is_walkable, layout, ticket_counter, walkable
from flash3.hopper.plan import Plan
from flash3.kernels.forward.kernel import Forward
from flash3.kernels.forward.work import Geometry
from flash3.kernels.mask import Window
from flash3.kernels.schedule import Order
from flash3.kernels.sequence import Packing
from flash3.problem import Lengths, Problem

# The kernel needs a positive scale. This one leaves every weight at exactly 1, as a scale of 0 does.
TINY_SCALE = 2.0**-100


class ForwardPass:
    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan = problem, plan
        self.out_shape, self.lse_shape = problem.out_shape, problem.lse_shape
        self.launcher = cache.launcher(Forward(plan.variant, plan.tiling))
        self.direct: dict[tuple[object, ...], Any] = {}  # the geometry of each set of strides that needs no copy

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
            self._launch(geometry, tuple(x.data_ptr() for x in operands), lse, lengths)
        if operands[3] is not out:
            out.copy_(operands[3][..., : out.shape[-1]])
        if all(used is x for used, x in zip(operands, given, strict=True)):
            self.direct[strides] = geometry
        return out, lse

    def _launch(self, geometry: Any, pointers: tuple[int, ...], lse: Tensor | None, lengths: Lengths) -> None:
        device = self.problem.device
        previous = torch._C._cuda_exchangeDevice(device.index)
        try:
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            counter = ticket_counter(device, stream)
            statistics = 0 if lse is None else lse.data_ptr()
            self.launcher(geometry, *pointers, statistics, *addresses(lengths), counter.data_ptr(), stream)
        finally:
            torch._C._cuda_maybeExchangeDevice(previous)

    def _geometry(self, *operands: Tensor) -> Any:
        problem, plan = self.problem, self.plan
        q, k, v, out = (layout(x, problem.batch) for x in operands)
        geometry = Geometry(
            q,
            k,
            v,
            out,
            batch=problem.batch,
            lse_batch_stride=0 if problem.packed_q else problem.heads * problem.rows_q,
            packing=Packing(plan.packed_heads, plan.positions, problem.heads // problem.heads_kv),
            window=Window(*plan.window),
            order=Order(problem.heads // plan.packed_heads, plan.tile_rows, plan.section_tiles),
            scale=max(abs(problem.scale) * math.log2(math.e), TINY_SCALE),
            grid=plan.grid,
        )
        return compiler.constant(geometry)


def _destination(out: Tensor) -> Tensor:
    return out if is_walkable(out) else blank(out, out.shape)
