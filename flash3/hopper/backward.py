"""Launches the kernels of the backward pass."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash3.hopper import cache, compiler, plan, tiling
from flash3.hopper.dbias import BiasGradient, fixed_point_unit
from flash3.hopper.operands import addresses, blank, launching, layout, row_layout, trimmed, walkable
from flash3.hopper.terms import TermsPass
from flash3.kernels.backward.bookends import Bookend
from flash3.kernels.backward.kernel import Backward
from flash3.kernels.backward.layout import Geometry
from flash3.kernels.backward.workspace import GROUP
from flash3.kernels.config import CELL, Sweep, Variant
from flash3.problem import Gradients, Lengths, Problem, Terms

BOOKEND_WARPS = 24  # an SM


def kernels_of(variant: Variant, sweeps: tuple[Sweep, ...]) -> list[Backward | Bookend]:
    others = replace(variant, features=replace(variant.features, dbias=""))  # the sweep for dq sums it
    kernels: list[Backward | Bookend] = [Backward(others if x.owns_keys else variant, x) for x in sweeps]
    if sweeps[0].shares_dq:
        return [Bookend(variant, closes=False), *kernels, Bookend(variant, closes=True)]
    return kernels


def every_kernel(variant: Variant, deterministic: bool) -> list[Backward | Bookend]:
    """That some shape would take."""
    return [
        x for sweeps in tiling.backward_choices(variant, deterministic) for x in kernels_of(variant, sweeps)
    ]


class BackwardPass:
    def __init__(self, problem: Problem, variant: Variant, sweeps: tuple[Sweep, ...], sms: int) -> None:
        self.problem = problem
        key_cut = plan.cut_keys(problem, sweeps[-1].warpgroups, sms)

        def cut(kernel: Backward | Bookend) -> plan.Cut:
            if isinstance(kernel, Bookend):
                return plan.cut_rows(problem, BOOKEND_WARPS * sms)
            return (
                key_cut if kernel.sweep.owns_keys else plan.cut_queries(problem, kernel.sweep.warpgroups, sms)
            )

        kernels = kernels_of(variant, sweeps)
        cuts = [cut(x).turned(index % 2 == 0) for index, x in enumerate(kernels)]
        self.launches = [
            (cache.launcher(x), compiler.constant(y)) for x, y in zip(kernels, cuts, strict=True)
        ]
        self.parts = key_cut.packing[2]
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
        dq = blank(q, q.shape)
        dk, dv = (blank(x, (*x.shape[:-2], x.shape[-2] * self.parts, x.shape[-1])) for x in (k, v))
        lse, dlse = lse.contiguous(), dlse if dlse is None else dlse.contiguous()
        # With these features, a tile of keys may walk rows that the sweep for dq has skipped.
        like = torch.zeros_like if self.features.alignment(CELL) > 1 else torch.empty_like
        delta, residue = like(lse), torch.zeros_like(lse) if self.features.bias else None
        workspace = lse.new_empty(self.workspace_size)
        dbias = self._bias_gradient(terms, lengths, dout, v, out, dlse)
        buffers = (dbias.buffer, dbias.unit) if dbias else ()
        arguments, _held = self.terms(terms, *buffers) if self.terms else (None, None)
        tensors = (*inputs, dq, dk, dv)
        pointers = (*addresses((*tensors, lse, dlse, delta, residue, workspace)), *addresses(lengths))

        strides = tuple(x.stride() for x in inputs)
        with cache.geometry(self.geometries, strides, lambda: self._geometry(tensors)) as geometry:
            launching(self.problem.device, self._launch, geometry, pointers, arguments)
        dk, dv = self._summed(dk), self._summed(dv)
        return Gradients(
            trimmed(dq, q), trimmed(dk, k), trimmed(dv, v), dbias.result(dq) if dbias else None, delta
        )

    def _launch(
        self, geometry: Any, pointers: tuple[int, ...], terms: Any, counter: int, stream: int
    ) -> None:
        at = compiler.constant((*pointers, counter))
        for launcher, cut in self.launches:
            launcher(geometry, cut, at, terms, stream)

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

    def _summed(self, gradient: Tensor) -> Tensor:
        if self.parts == 1:
            return gradient
        return torch.unflatten(gradient, -2, (-1, self.parts)).sum(-2, dtype=gradient.dtype)
