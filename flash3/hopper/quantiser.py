"""Launches the quantiser."""

from typing import Any

import torch
from torch import Tensor

from flash3.hopper import cache, compiler, plan
from flash3.hopper.operands import addresses, blank, launching, layout, row_layout, trimmed, walkable
from flash3.kernels.config import SCALE_BYTES, Variant
from flash3.kernels.quant.centre import Centre
from flash3.kernels.quant.format import KEY_BLOCK, padded
from flash3.kernels.quant.kernel import Quantiser
from flash3.kernels.quant.layout import CENTRE_COLUMNS, Geometry
from flash3.problem import Descales, Lengths, Problem, RoundTrip
from flash3.recipe import Recipe


def kernels_of(variant: Variant, recipe: Recipe | None, restores: bool) -> list[Centre | Quantiser]:
    """With no recipe the inputs are e4m3 already."""
    if recipe is None:
        return [Quantiser("e4m3", 0, padded(variant.dim_v))]
    kernel = Quantiser(
        variant.dtype,
        variant.dim,
        padded(variant.dim_v),
        recipe.format,
        recipe.rotate,
        recipe.centre,
        restores,
    )
    # A head's peak is known only once every block has been seen, so then the kernel runs twice.
    return [*[Centre(variant.dtype)] * recipe.centre, *[kernel] * (2 if recipe.scales == "head" else 1)]


class QuantiserPass:
    def __init__(self, problem: Problem, variant: Variant, restores: bool) -> None:
        self.problem, self.dim, recipe = problem, variant.dim, problem.recipe
        self.centres = recipe is not None and recipe.centre
        self.by_head = recipe is not None and recipe.scales == "head"
        self.launchers = [cache.launcher(kernel) for kernel in kernels_of(variant, recipe, restores)]
        self.slots_q = plan.slots(problem.batch, problem.rows_q, problem.packed_q, KEY_BLOCK)
        self.slots_k = plan.slots(problem.batch, problem.rows_k, problem.packed_k, KEY_BLOCK)
        self.geometries: dict[tuple[object, ...], Any] = {}

    def quantize(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, descales: Descales
    ) -> tuple[Any, ...]:
        """Q, K and V, then their ScaleAddresses as tensors or None."""
        q, k, v = inputs = walkable(q), walkable(k), walkable(v)
        blocks = self.slots_k[0], self.problem.heads_kv
        v = v.new_empty((*blocks, v.shape[-1], KEY_BLOCK), dtype=torch.int8).transpose(1, 2)
        row_scales = None
        if self.problem.recipe is not None:
            q, k = (x.new_empty((*x.shape[:-1], self.dim), dtype=torch.int8) for x in (q, k))
            row_scales = self._floats(*self.problem.lse_shape)
        centres, shifts = self._centring()
        scales = row_scales, shifts, self._floats(*blocks, SCALE_BYTES // 4)
        self._run((*inputs, q, k, v), (*scales, centres), descales, lengths)
        return q, k, v, *scales

    def round_trip(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> RoundTrip:
        results = [blank(x, x.shape) for x in (q, k, v)]
        centres, shifts = self._centring()
        self._run((*map(walkable, (q, k, v)), *results), (None, shifts, None, centres), Descales(), lengths)
        q, k, v = map(trimmed, results, (q, k, v))
        return RoundTrip(q, k, v, None if centres is None else centres[..., : q.shape[-1]], shifts)

    def _run(
        self,
        tensors: tuple[Tensor, ...],
        statistics: tuple[Tensor | None, ...],
        descales: Descales,
        lengths: Lengths,
    ) -> None:
        problem, peaks = self.problem, None
        if self.by_head:
            peaks = self._floats(problem.batch, 2 * problem.heads_kv + problem.heads).zero_()
        *scales, centres = addresses(statistics)
        at = compiler.constant(
            (*addresses(tensors), scales, centres, *addresses((peaks, *descales, *lengths)))
        )
        strides = tuple(x.stride() for x in tensors[:3])
        with cache.geometry(self.geometries, strides, lambda: self._geometry(tensors)) as geometry:
            launching(problem.device, self._launch, geometry, at)

    def _launch(self, geometry: Any, at: Any, counter: int, stream: int) -> None:
        for launcher in self.launchers:
            launcher(geometry, at, stream)

    def _geometry(self, tensors: tuple[Tensor, ...]) -> Geometry:
        others = row_layout(self.problem), self.problem.batch, self.slots_q, self.slots_k
        return Geometry._make((*map(layout, tensors), *others))

    def _centring(self) -> tuple[Tensor | None, Tensor | None]:
        if not self.centres:
            return None, None
        centres = self._floats(self.problem.batch, self.problem.heads_kv, CENTRE_COLUMNS)
        return centres, self._floats(*self.problem.lse_shape)

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.problem.device)
