"""Launches attention over a KV cache."""

from typing import Any

import torch
from torch import Tensor

from flash3.cache_problem import CacheOperands, CacheProblem
from flash3.hopper import cache, compiler, plan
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
from flash3.kernels.config import ROW_STATISTICS, SLAB, SLABS_PER_CONSUMER, Tiling, Variant, tile_bytes
from flash3.kernels.serving.kernel import Serving
from flash3.kernels.serving.layout import Addresses, Descale, Geometry, Paging
from flash3.kernels.softmax import TINY_SCALE
from flash3.problem import E4M3, Repeat

IN_FLIGHT_BYTES = 64 * 1024  # of an SM. More only make DRAM's accesses less orderly
MERGE_BYTES = 128 * 1024  # of 16-bit K and V, which a CTA walks in the time that a merge of splits takes
WAVE_KEYS = 512  # a CTA takes a further wave of splits only if each is about this long


def paging(problem: CacheProblem, operands: CacheOperands) -> Paging:
    capacity, table = problem.attention.rows_k, operands.page_table
    return Paging(
        problem.attention.batch,
        problem.pages,
        max(problem.page_size, 1),
        problem.entries,
        0 if table is None else table.stride(0),
        min(capacity, problem.rotary.rows) if problem.rotary else capacity,
        problem.rows_new,
    )


def requests(operands: CacheOperands) -> tuple[int, ...]:
    """Field for field, the kernels' Requests."""
    x = operands
    seqlen, seqlens = (0, x.seqlens.data_ptr()) if isinstance(x.seqlens, Tensor) else (x.seqlens, 0)
    arrays = x.page_table, x.batch_idx, x.leftpad, x.cu_seqlens_q, x.seqused_q, x.cu_seqlens_new
    return seqlen, seqlens, *addresses(arrays)


def descale(x: Tensor | None, problem: CacheProblem) -> Descale:
    if x is None:
        return Descale(0, 0)
    shape = problem.attention.batch, problem.attention.heads_kv
    return Descale._make(stride * x.itemsize for stride in x.expand(shape).stride())


def fetch_bytes(x: Tensor) -> int:
    """Where neighbouring heads share a line of L2, half a line keeps each from fetching the other's part."""
    return 64 if x.shape[-1] * x.itemsize % 128 and x.stride(-2) == x.shape[-1] else 128


def load(variant: Variant, tiling: Tiling) -> compiler.Launcher:
    return cache.launcher(Serving(variant, tiling))


class ServingPass:
    def __init__(self, problem: CacheProblem, variant: Variant, tiling: Tiling, sms: int) -> None:
        self.problem, self.tiling, attention = problem, tiling, problem.attention
        self.cut = plan.cut_requests(attention, tiling.rows, tiling.row_groups(variant), sms)
        self.out_shape, self.out_dtype = attention.out_shape, attention.out_dtype
        self.negates = attention.scale < 0 and variant.cache != "e4m3"
        slabs = SLABS_PER_CONSUMER * tiling.warpgroups * sms * (problem.max_splits != 1)
        self.workspace_size = slabs * SLAB * (ROW_STATISTICS + tiling.out_columns(variant))
        block_bytes = tiling.block_keys * (attention.dim + attention.dim_v) * problem.dtype.itemsize
        stages = tiling.e4m3_stages if tiling.widens(variant) else tiling.stages
        self.in_flight = min(max(round(IN_FLIGHT_BYTES / block_bytes), 2), stages)
        self.launcher = load(variant, tiling)
        self.terms = TermsPass(attention, variant.features, problem.tree) if variant.features else None
        self.geometries: dict[tuple[object, ...], Any] = {}
        self.direct: set[tuple[object, ...]] = set()  # shapes and strides that TMA is known to walk

    def check(self, operands: CacheOperands) -> None:
        for name, x in (("k", operands.k_cache), ("v", operands.v_cache)):
            if not self._walks(x) and (x.numel() or x.shape[-1] * x.itemsize % ALIGNMENT):
                raise ValueError(
                    f"a cache is never copied, so {name}'s address, strides and head dim must be multiples "
                    f"of {ALIGNMENT} bytes, with a last stride of 1; got shape {tuple(x.shape)} and strides "
                    f"{x.stride()} of {x.dtype}, at storage offset {x.storage_offset()}"
                )

    def __call__(
        self, q: Tensor, operands: CacheOperands, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        attention, x = self.problem.attention, operands
        if out is None:
            out = q.new_empty(self.out_shape, dtype=self.out_dtype)
        lse = q.new_empty(attention.lse_shape, dtype=torch.float32) if need_lse else None
        workspace = q.new_empty(self.workspace_size, dtype=torch.float32)
        q = self._queries(q)
        qv = q if x.qv is None else self._queries(x.qv)
        result = out if self._walks(out) else blank(out, out.shape)
        # TMA needs a real address even for a cache with no slot, which it then never reads.
        k, v = (x.k_cache, x.v_cache) if x.k_cache.data_ptr() else (q, q)
        tensors = q, qv, k, v, result
        at = addresses((*tensors, workspace, lse, x.q_descale, x.k_descale, x.v_descale))
        terms = self.terms(x.terms)[0] if self.terms else None
        strides = q.stride(), qv.stride(), result.stride()
        with cache.geometry(self.geometries, strides, lambda: self._geometry(tensors, x)) as geometry:
            launching(attention.device, self.launcher, geometry, at, requests(x), terms)
        if result is not out:
            out.copy_(result[..., : out.shape[-1]])
        return out, lse

    def repeater(self, operands: CacheOperands, out: Tensor) -> Repeat | None:
        x = operands
        if self.negates or x.qv is not None or x.k_cache.dtype == E4M3 or not x.k_cache.data_ptr():
            return None
        if not (self._walks(x.q) and self._walks(out)):
            return None
        geometry = self.geometries.get((x.q.stride(), x.q.stride(), out.stride()))
        return None if geometry is None else RepeatedPass(self, geometry, x)

    def _queries(self, q: Tensor) -> Tensor:
        q = -q if self.negates else q  # the softmax needs a positive scale
        return q if self._walks(q) else walkable(q)

    def _walks(self, x: Tensor) -> bool:
        key = x.shape, x.stride(), x.dtype
        if key not in self.direct and is_walkable(x):
            self.direct.add(key)
        return key in self.direct and x.data_ptr() % ALIGNMENT == 0

    def _geometry(self, tensors: tuple[Tensor, ...], operands: CacheOperands) -> Geometry:
        problem, attention, scale = self.problem, self.problem.attention, self.problem.attention.scale
        descales = operands.q_descale, operands.k_descale, operands.v_descale
        return Geometry._make(
            (
                *map(tile_layout, tensors),
                row_layout(attention),
                self.cut,
                paging(problem, operands),
                *plan.pieces(problem, self.tiling.block_keys),
                self.in_flight,
                *map(fetch_bytes, tensors[2:4]),
                min(problem.max_splits or plan.MAX_ROWS, plan.MAX_ROWS),
                WAVE_KEYS,
                MERGE_BYTES // sum(tile_bytes(1, dim) for dim in (attention.dim, attention.dim_v)),
                *(descale(x, problem) for x in descales),
                max(abs(scale), TINY_SCALE),
                -1.0 if scale < 0 else 1.0,
            )
        )


class RepeatedPass:
    """A launch with no LSE, qv or descales, all of whose arguments but the addresses are converted once."""

    def __init__(self, serving: ServingPass, geometry: Any, x: CacheOperands) -> None:
        self.problem, self.serving, self.geometry = serving.problem, serving, geometry
        self.requests = compiler.constant(requests(x))
        self.terms = compiler.constant(serving.terms(x.terms)[0]) if serving.terms else None
        self.held = x[3:]  # what those two point to: all but q and the caches

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        if (q_at | k_at | v_at) % ALIGNMENT:
            return None
        serving = self.serving
        out = q.new_empty(serving.out_shape)
        workspace = q.new_empty(serving.workspace_size, dtype=torch.float32)
        at = Addresses(q_at, q_at, k_at, v_at, out.data_ptr(), workspace.data_ptr())
        device = self.problem.attention.device
        launching(device, serving.launcher, self.geometry, at, self.requests, self.terms)
        return out
