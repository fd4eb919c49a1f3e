"""The cases on a KV cache, and the work that each one cannot avoid."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash3.problem import E4M3
from flash3.profiling.workloads import PEAK_FLOPS, Direction, Workload, lognormal_lengths, normal_source

READ_BANDWIDTH = 3.16e12  # what an H100 SXM sustains when it only reads
ROTATION_BYTES = 300e6  # six times its L2

DECODE, SERVING = "decode", "serving"


class CacheInputs(NamedTuple):
    """One step's tensors. The caches are equal copies, at different addresses, for calls to take in turn."""

    q: Tensor  # (B, Sq, H, D), in 16 bits
    caches: list[tuple[Tensor, Tensor]]  # K and V, as (B, S, Hkv, D) or (pages, page size, Hkv, D)
    cache_seqlens: Tensor
    page_table: Tensor | None
    qv: Tensor | None
    descale: Tensor | None  # ones, (B, Hkv), with an e4m3 cache

    def gather(self, cache: Tensor, requests: slice = slice(None)) -> Tensor:
        """These requests' part of a cache, as (requests, S, Hkv, D)."""
        return cache[requests] if self.page_table is None else cache[self.page_table[requests]].flatten(1, 2)


@dataclass(frozen=True)
class CacheCase(Workload):
    """Requests whose keys are already in a cache. `lengths` count those; a causal mask ends at the last."""

    queries: int = 1  # of each request
    page_size: int | None = None
    e4m3: bool = False  # the cache is
    latent: bool = False  # absorbed MLA: scores are q k + qv v, and K and V are slices of one buffer

    @property
    def directions(self) -> tuple[Direction, ...]:
        return (Direction.FORWARD,)

    @property
    def ragged(self) -> bool:
        return min(self.lengths) != self.longest

    @property
    def shape(self) -> str:
        return self._describe(
            self.ragged,
            f"Sq {self.queries}",
            f"page {self.page_size}" if self.page_size else "",
            "e4m3" if self.e4m3 else "",
            "qv" if self.latent else "",
        )

    @property
    def dim_scores(self) -> int:
        """The length of the dot product behind a score."""
        return self.dim + self.dim_v if self.latent else self.dim

    def sees(self, length: int, device: torch.device) -> Tensor:
        """The (queries, keys) mask of a request of this length."""
        everything = torch.ones(self.queries, length, dtype=torch.bool, device=device)
        return everything.tril(length - self.queries) if self.causal else everything

    def flops(self) -> int:
        hidden = math.comb(self.queries, 2) if self.causal else 0
        pairs = sum(self.queries * length - hidden for length in self.lengths)
        return 2 * (self.dim_scores + self.dim_v) * self.heads * pairs

    def cache_bytes(self) -> int:
        """Of the keys and values in use."""
        itemsize = 1 if self.e4m3 else self.dtype.itemsize
        return sum(self.lengths) * self.heads_kv * (self.dim + self.dim_v) * itemsize

    def read_bytes(self) -> int:
        return self.cache_bytes() + self._query_bytes(self.dim_scores)

    def floor_us(self) -> float:
        traffic = self.read_bytes() + self._query_bytes(self.dim_v)
        return 1e6 * max(self.flops() / PEAK_FLOPS, traffic / READ_BANDWIDTH)

    def inputs(self, device: str = "cuda") -> CacheInputs:
        """Standard normal tensors, the same on every call, with enough caches that L2 does not help."""
        batch, normal = len(self.lengths), normal_source(self.dtype, device)
        table = self._page_table(device)
        slots = (batch if table is None else table.numel(), self.page_size or self.longest)
        widths = [self.dim_v + self.dim] if self.latent else [self.dim, self.dim_v]
        stored = E4M3 if self.e4m3 else self.dtype
        buffers = [self._laid_out(normal, *slots, self.heads_kv, width).to(stored) for width in widths]
        spares = range(math.ceil(ROTATION_BYTES / self.cache_bytes()) - 1)
        copies = [buffers, *([buffer.clone() for buffer in buffers] for _ in spares)]
        return CacheInputs(
            q=self._laid_out(normal, batch, self.queries, self.heads, self.dim),
            caches=[(copy[0][..., -self.dim :], copy[-1][..., : self.dim_v]) for copy in copies],
            cache_seqlens=torch.tensor(self.lengths, dtype=torch.int32, device=device),
            page_table=table,
            qv=normal(batch, self.queries, self.heads, self.dim_v) if self.latent else None,
            descale=torch.ones(batch, self.heads_kv, device=device) if self.e4m3 else None,
        )

    def _page_table(self, device: str) -> Tensor | None:
        """Every page once, shuffled."""
        if self.page_size is None:
            return None
        pages = len(self.lengths) * math.ceil(self.longest / self.page_size)
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        return order.view(len(self.lengths), -1).to(device)

    def _query_bytes(self, width: int) -> int:
        """Of a tensor with a row for each query and head."""
        return len(self.lengths) * self.queries * self.heads * width * self.dtype.itemsize


def _llama(name: str, group: str, lengths: tuple[int, ...], **options: Any) -> CacheCase:
    return CacheCase(name, group, lengths, 32, 8, 128, 128, **options)


def _decode(batch: int, length: int, suffix: str = "", **options: Any) -> CacheCase:
    return _llama(f"decode-b{batch}-s{length}{suffix}", DECODE, (length,) * batch, **options)


_RAGGED = lognormal_lengths(seed=4, median=1500, sigma=1.3, cap=32768, total=200000)

SHORT_DECODES = [_decode(1, 1024), _decode(1, 8192)]
SINGLE_SLOT_PAGES = replace(_decode(64, 8192, "-page1", page_size=1), group=SERVING)
LATENT_DECODES = [
    CacheCase(f"mla-decode-h{heads}", SERVING, (8192,) * 64, heads, 1, 64, 512, latent=True)
    for heads in (16, 128)
]
PAGED_PREFILL = _llama("prefill-8k-page16", SERVING, (8192,) * 2, causal=True, queries=8192, page_size=16)

CACHE_CASES = {
    case.name: case
    for case in (
        *SHORT_DECODES,
        *(_decode(*size) for size in ((1, 131072), (8, 4096), (64, 1024), (64, 8192), (256, 512))),
        _decode(32, 8192, "-sq4", causal=True, queries=4),
        _llama("decode-ragged", DECODE, _RAGGED),
        _decode(64, 8192, "-page16", page_size=16),
        *(_decode(*size, "-e4m3", e4m3=True) for size in ((1, 131072), (8, 4096), (64, 8192))),
        SINGLE_SLOT_PAGES,
        *LATENT_DECODES,
        PAGED_PREFILL,
    )
}
