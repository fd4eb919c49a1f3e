"""Launches the kernels of the backward pass."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash3.hopper import cache, compiler, plan, tiling
from flash3.hopper.chain import chain
from flash3.hopper.compiler import Kernel
from flash3.hopper.dbias import BiasGradient, fixed_point_unit
from flash3.hopper.operands import addresses, blank, launching, layout, row_layout, trimmed, walkable
from flash3.hopper.terms import TermsPass
from flash3.kernels.backward.bookends import Bookend
from flash3.kernels.backward.chores import PartSum, Pending, Summands
from flash3.kernels.backward.handover import LINKS
from flash3.kernels.backward.kernel import Backward
from flash3.kernels.backward.layout import Geometry
from flash3.kernels.backward.workspace import GROUP
from flash3.kernels.config import MARGINS, Sweep, Variant
from flash3.problem import Gradients, Lengths, Problem, Terms


def kernels_of(variant: Variant, sweeps: tuple[Sweep, ...]) -> list[Backward | Bookend]:
    others = replace(variant, features=replace(variant.features, dbias=""))  # the sweep for dq sums it
    kernels: list[Backward | Bookend] = [Backward(others if x.owns_keys else variant, x) for x in sweeps]
    if sweeps[0].shares_dq:
        return [Bookend(variant, closes=False), *kernels, Bookend(variant, closes=True)]
    return kernels


def every_kernel(variant: Variant, deterministic: bool) -> list[Kernel]:
    """That some shape would take."""
    choices = tiling.backward_choices(variant, deterministic)
    return [
        Pending(),
        *(x for sweeps in choices for x in kernels_of(variant, sweeps)),
        PartSum(variant.dtype),
    ]


class BackwardPass:
    def __init__(self, problem: Problem, variant: Variant, sweeps: tuple[Sweep, ...], sms: int) -> None:
        self.problem, self.sms = problem, sms
        self.pending, self.part_sum = cache.launcher(Pending()), cache.launcher(PartSum(variant.dtype))
        launches, self.parts = chain(problem, variant, sweeps, sms)
        self.launches = [
            (cache.launcher(kernel), *map(compiler.constant, launch))
            for kernel, launch in zip(kernels_of(variant, sweeps), launches, strict=True)
        ]
        counters = LINKS + sweeps[0].shares_dq * (problem.batch + MARGINS) * problem.heads_kv
        self.deltas, self.counters = (n + -n % 4 for n in (math.prod(problem.lse_shape), counters))
        self.slots = plan.slots(problem.batch, problem.rows_q, problem.packed_q, GROUP)
        self.workspace_size = sweeps[0].shares_dq * problem.heads * self.slots[0] * GROUP * variant.dim
        self.features = variant.features
        self.terms = TermsPass(problem, variant.features) if variant.features else None
        self.geometries: dict[tuple[object, ...], Any] = {}

    def __call__(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        dlse: Tensor | None,
        lengths: Lengths,
        terms: Terms | None,
    ) -> Gradients:
        inputs = [walkable(x) for x in (q, k, v, out, dout)]
        dq, dk, dv = (blank(x, x.shape) for x in (q, k, v))
        parts = self._parts_of(dk), self._parts_of(dv)
        lse, dlse = lse.contiguous(), dlse if dlse is None else dlse.contiguous()
        delta = lse.new_empty(self.deltas + self.counters).as_strided(lse.shape, lse.stride())
        residue = torch.zeros_like(lse) if self.features.bias else None
        workspace = lse.new_empty(self.workspace_size)
        dbias = self._bias_gradient(terms, lengths, dout, v, out, dlse)
        buffers = (dbias.buffer, dbias.unit) if dbias else ()
        arguments, _held = self.terms(terms, *buffers) if self.terms else (None, None)
        tensors = (*inputs, dq, *parts)
        counters = delta.data_ptr() + 4 * self.deltas
        at = compiler.constant(
            (*addresses((*tensors, lse, dlse, delta, residue, workspace, *lengths)), counters)
        )

        def launch(geometry: Any, _: int, stream: int) -> None:
            self.pending(
                delta.data_ptr(), 4 * self.deltas, 4 * (self.deltas + self.counters), self.sms, stream
            )
            for launcher, cut, place in self.launches:
                launcher(geometry, cut, place, at, arguments, stream)
            if self.parts > 1:
                summands = map(_summands, parts, (dk, dv))
                self.part_sum(*summands, dk.shape[:-1].numel(), self.parts, stream)

        strides = tuple(x.stride() for x in inputs)
        with cache.geometry(self.geometries, strides, lambda: self._geometry(tensors)) as geometry:
            launching(self.problem.device, launch, geometry)
        return Gradients(
            trimmed(dq, q), trimmed(dk, k), trimmed(dv, v), dbias.result(dq) if dbias else None, delta
        )

    def _bias_gradient(
        self, terms: Terms | None, lengths: Lengths, dout: Tensor, v: Tensor, out: Tensor, dlse: Tensor | None
    ) -> BiasGradient | None:
        if not self.features.dbias or terms is None or (bias := terms.attn_mask) is None:
            return None
        fixed = self.features.dbias == "fixed"
        unit = fixed_point_unit(self.problem, lengths, bias, dout, v, out, dlse) if fixed else None
        return BiasGradient(bias, unit)

    def _geometry(self, tensors: tuple[Tensor, ...]) -> Geometry:
        others = row_layout(self.problem), self.slots, self.problem.scale
        return Geometry._make((*map(layout, tensors), *others))

    def _parts_of(self, x: Tensor) -> Tensor:
        return x if self.parts == 1 else x.new_empty((*x.shape[:-2], x.shape[-2] * self.parts, x.shape[-1]))


def _summands(parts: Tensor, whole: Tensor) -> Summands:
    return Summands(parts.data_ptr(), whole.data_ptr(), whole.shape[-1])
