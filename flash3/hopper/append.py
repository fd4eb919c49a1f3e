"""Launches the kernel that appends to a KV cache, and rotates the queries."""

from typing import Any

from torch import Tensor

from flash3.cache_problem import CacheOperands, CacheProblem
from flash3.hopper import cache, plan
from flash3.hopper.operands import addresses, launching, layout, walkable
from flash3.hopper.serving import descale, paging, requests
from flash3.kernels.serving.append import Append, Geometry, Move, Rotary


def kernel_of(problem: CacheProblem) -> Append:
    names, rotary = [plan.DTYPES[x] for x in (problem.attention.dtype, problem.dtype)], problem.rotary
    if rotary is None:
        return Append(names[0], names[1])
    return Append(names[0], names[1], plan.DTYPES.get(rotary.dtype, "f32"), rotary.interleaved)


class AppendPass:
    def __init__(self, problem: CacheProblem) -> None:
        self.problem, self.launcher = problem, cache.launcher(kernel_of(problem))
        self.geometries: dict[tuple[object, ...], Any] = {}

    def __call__(self, x: CacheOperands) -> Tensor:
        """Returns the queries that attention is to take."""
        attention = self.problem.attention
        q = x.q.new_empty(x.q.shape, dtype=attention.out_dtype) if self.problem.rotary else x.q
        moves = [
            (x.k, x.k_cache, x.k_descale),
            (x.v, x.v_cache, x.v_descale),
            (None if q is x.q else x.q, q, None),
        ]
        ends = [(None if source is None else walkable(source), *rest) for source, *rest in moves]
        if any(source is not None and source.numel() for source, *_ in ends):
            tables = [_table(table) for table in (x.rotary_cos, x.rotary_sin)]
            at = (*map(addresses, ends), *addresses(tables))
            strides = tuple(source is None or source.stride() for source, *_ in ends)
            with cache.geometry(self.geometries, strides, lambda: self._geometry(ends, x)) as geometry:
                launching(attention.device, self._launch, geometry, at, requests(x))
        return q

    def _launch(self, geometry: Any, at: Any, arrays: Any, counters: int, stream: int) -> None:
        self.launcher(geometry, at, arrays, stream)

    def _geometry(self, ends: list[Any], operands: CacheOperands) -> Geometry:
        problem, rotary = self.problem, self.problem.rotary
        k, v, q = (
            Move(
                layout(target if source is None else source),
                layout(target),
                descale(factors, problem),
                0 if source is None else source.shape[:-2].numel(),
            )
            for source, target, factors in ends
        )
        turn = Rotary(rotary.dim, rotary.rows, int(rotary.advances)) if rotary else Rotary(0, 0, 0)
        return Geometry(k, v, q, paging(problem, operands), turn)


def _table(x: Tensor | None) -> Tensor | None:
    return None if x is None else walkable((x if x.dtype in plan.DTYPES else x.float()).contiguous())
