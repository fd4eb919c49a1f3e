"""Launches the forward kernel. Inputs like the last ones cost two allocations and one foreign call."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash3.buffers import allocator
from flash3.hopper import cache, compiler, plan, trace
from flash3.hopper.operands import (
    ALIGNMENT,
    addresses,
    blank,
    is_walkable,
    launching,
    row_layout,
    tile_layout,
    walkable,
)
from flash3.hopper.terms import TermsPass
from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.kernel import Forward
from flash3.kernels.forward.layout import Geometry
from flash3.kernels.quant.format import KEY_BLOCK
from flash3.kernels.softmax import TINY_SCALE
from flash3.problem import DENSE, Lengths, Problem, Repeat, Terms

NO_SCALES = (None, None, None)
NULLS = addresses((None, *DENSE, *NO_SCALES))


class ForwardPass:
    def __init__(self, problem: Problem, variant: Variant, tiling: Tiling, sms: int) -> None:
        self.problem, self.cut = problem, plan.cut_forward(problem, tiling, sms)
        self.out, self.lse = (
            _contiguous(problem.out_shape, problem.out_dtype),
            _contiguous(problem.lse_shape, torch.float32),
        )
        self.launcher = cache.launcher(Forward(variant, tiling))
        if tiling.traced:
            self.launcher = trace.logging(self.launcher, problem.device, self.cut.ctas, tiling.warpgroups)
        self.terms = TermsPass(problem, variant.features) if variant.features else None
        self.direct: dict[tuple[object, ...], Any] = {}  # the geometry of strides that need no copy

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None,
        scales: Sequence[Tensor | None] = NO_SCALES,
    ) -> tuple[Tensor, Tensor | None]:
        empty = allocator(q)
        out = empty(*self.out) if out is None else out
        lse = empty(*self.lse) if need_lse else None
        strides = q.stride(), k.stride(), v.stride(), out.stride()
        pointers = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()
        arguments, _held = self.terms(terms) if self.terms else (None, None)
        others = (
            NULLS
            if lse is None and lengths is DENSE and scales is NO_SCALES
            else addresses((lse, *lengths, *scales))
        )
        geometry = self.direct.get(strides)
        if geometry is not None and not (pointers[0] | pointers[1] | pointers[2] | pointers[3]) % ALIGNMENT:
            launching(self.problem.device, self.launcher, geometry, *pointers, *others, arguments)
            return out, lse

        given, scale = (q, k, v, out), self.problem.scale
        if not self.problem.is_8bit:  # the 16-bit kernel needs a positive scale
            q, scale = -q if scale < 0 else q, max(abs(scale), TINY_SCALE)
        operands = (*map(walkable, (q, k, v)), out if is_walkable(out) else blank(out, out.shape))
        geometry = self._geometry(operands, scale)
        with cache.first_launch:
            launching(self.problem.device, self.launcher, geometry, *addresses(operands), *others, arguments)
        if operands[3] is not out:
            out.copy_(operands[3][..., : out.shape[-1]])
        if all(used is x for used, x in zip(operands, given, strict=True)):
            self.direct[strides] = geometry
        return out, lse

    def repeater(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Repeat | None:
        """For a dense call with no LSE that has just returned `out`, if it copied nothing."""
        geometry = self.direct.get((q.stride(), k.stride(), v.stride(), out.stride()))
        return None if geometry is None or self.terms else partial(self._repeat, geometry)

    def _repeat(self, geometry: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        if (q_at | k_at | v_at) % ALIGNMENT:
            return None
        out = allocator(q)(*self.out)
        launching(
            self.problem.device, self.launcher, geometry, q_at, k_at, v_at, out.data_ptr(), *NULLS, None
        )
        return out

    def _geometry(self, operands: Sequence[Tensor], scale: float) -> Any:
        problem = self.problem
        layouts = map(tile_layout, operands)
        slots = plan.slots(problem.batch, problem.rows_k, problem.packed_k, KEY_BLOCK)
        return compiler.constant(Geometry._make((*layouts, row_layout(problem), self.cut, slots, scale)))


def _contiguous(
    shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype
