"""Hands a call's masks, biases, sinks and dropout seed to the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from flash3.hopper import cache, compiler
from flash3.hopper.operands import addresses, launching
from flash3.hopper.plan import MAX_ROWS, ceil_div
from flash3.kernels import summary
from flash3.kernels.config import CELL, RUN, Features
from flash3.kernels.dropout_format import threshold
from flash3.kernels.terms import Settings, Strides
from flash3.problem import Problem, Terms

NO_TENSORS = Terms()


def strides(x: Tensor | None) -> Strides:
    """Of a 4-D tensor."""
    if x is None:
        return Strides(0, 0, 0, 0)
    return Strides._make(
        step * x.itemsize * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True)
    )


def unexpanded(x: Tensor) -> Tensor:
    return x.as_strided(
        [size if step else min(size, 1) for size, step in zip(x.shape, x.stride(), strict=True)], x.stride()
    )


class TermsPass:
    def __init__(self, problem: Problem, features: Features, tree: bool = False) -> None:
        self.problem, self.tree = problem, tree
        self.summariser = (
            cache.launcher(summary.Summary()) if features.sparse and features.mask == "bool" else None
        )
        self.settings: dict[tuple[object, ...], Any] = {}
        self.geometries: dict[tuple[object, ...], Any] = {}

    def __call__(
        self, terms: Terms | None, dbias: Tensor | None = None, dbias_unit: Tensor | None = None
    ) -> tuple[Any, Tensor | None]:
        """The kernels' Terms, and a tensor that must be held until they are launched."""
        slopes, sinks, mask, blocks, seed = terms or NO_TENSORS
        cells = self._summarise(unexpanded(mask)) if self.summariser and mask is not None else None
        tensors = slopes, sinks, mask, cells, blocks, dbias
        key = tuple(x is None or (x.shape, x.stride(), x.dtype, x.data_ptr() & 31) for x in tensors)
        if key not in self.settings:
            self.settings[key] = compiler.constant(self._settings(*tensors))
        return (
            self.settings[key],
            addresses((slopes, sinks, mask, cells, blocks, seed, dbias, dbias_unit)),
        ), cells

    def _settings(self, *tensors: Tensor | None) -> Settings:
        problem, (slopes, sinks, mask, cells, blocks, dbias) = self.problem, tensors
        keys = 0 if mask is None else mask.shape[-1]
        return Settings(
            cap=problem.softcap,
            chunk=problem.chunk,
            threshold=(threshold(problem.dropout) + 2**31) % 2**32 - 2**31,
            keep_scale=1 / (1 - problem.dropout),
            slopes=strides(None if slopes is None else torch.atleast_2d(slopes)[..., None, None]),
            sink_bytes=0 if sinks is None else sinks.itemsize,
            mask=strides(mask),
            mask_keys=keys if strides(mask).key or self.tree else MAX_ROWS,
            mask_runs=int(mask is not None and _has_runs(mask)),
            tree=int(self.tree),
            summary=strides(cells),
            blocks=strides(blocks),
            block_shift=int(problem.block_size > CELL),
            dbias=strides(None if dbias is None else dbias.flatten(-2)[..., :keys]),
        )

    def _summarise(self, mask: Tensor) -> Tensor:
        batch, heads, queries, keys = mask.shape
        cells = mask.new_empty(
            (batch, heads, ceil_div(queries, CELL), ceil_div(keys, CELL)), dtype=torch.uint8
        )
        geometry = summary.Geometry(strides(mask), heads, queries, keys, cells.numel())
        with cache.geometry(self.geometries, geometry, lambda: geometry) as converted:
            launching(self.problem.device, self._launch, converted, mask.data_ptr(), cells.data_ptr())
        return cells

    def _launch(self, geometry: Any, mask: int, cells: int, counters: int, stream: int) -> None:
        assert self.summariser is not None
        self.summariser(geometry, mask, cells, stream)


def _has_runs(mask: Tensor) -> bool:
    *outer, step = map(int, strides(mask))
    return (
        step == mask.itemsize and math.gcd(mask.data_ptr(), mask.shape[-1] * step, *outer) % (RUN * step) == 0
    )
