"""What a call on a KV cache asks for: the contract between the interface and a path.

A contiguous cache is a paged one with a single page to a request, and no table. Request b takes entry
e = batch_idx[b], or b. Its slot s is row s % page_size of page page_table[e, s // page_size], or of page e.
New keys go to the slots from seqlens[b] on, and the request's keys are the slots from leftpad[b] to the
last of those. Negative lengths count as 0.

A request is faulty if its keys pass the capacity or the end of the rotary tables, or if a key that one of its
queries sees has an entry or a page that does not exist. All its rows then get a NaN output and LSE. A new key
is written if its slot, and its row of the rotary tables, exist.

ALiBi and chunks count a request's keys from its leftpad. The key axis of attn_mask is the slot, unless the
mask is a tree: then column c is the key at query c's own position, c + Sk - Sq by the request's lengths, and
all earlier keys are visible and unbiased. attn_mask has no part in whether a request is faulty.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flash3.problem import Problem, Terms


class Rotary(NamedTuple):
    """The new key in slot s is rotated by the tables' row s. Query t takes row seqlens + t if `advances`,
    or else row seqlens; past the tables' end it takes their last."""

    dim: int  # leading columns that turn
    rows: int  # of the tables
    dtype: torch.dtype  # of the tables
    interleaved: bool
    advances: bool  # the call is causal, or has a window or chunks


@dataclass(frozen=True)
class CacheProblem:
    attention: Problem  # its dtype is q's, its rows_k is a request's capacity, and packed_k is False
    dtype: torch.dtype  # of the cache: q's, or e4m3
    pages: int
    page_size: int
    entries: int  # rows of the page table; `pages` if there is none
    paged: bool
    rows_new: int = 0  # new keys a request, or their total if packed_new. They have q's dtype
    packed_new: bool = False
    rotary: Rotary | None = None
    latent: bool = False  # qv is given: scores are q k + qv v
    max_splits: int = 0  # 0 sets no bound
    tree: bool = False  # attn_mask's key axis has rows_q entries, which is neither 1 nor the capacity


class CacheOperands(NamedTuple):
    """All on q's device. Integers are int32, with a last stride of 1. Others may have any strides."""

    q: Tensor
    k_cache: Tensor  # (pages, page_size, heads_kv, dim)
    v_cache: Tensor
    seqlens: Tensor | int  # before the append
    page_table: Tensor | None = None
    batch_idx: Tensor | None = None
    leftpad: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    seqused_q: Tensor | None = None
    k: Tensor | None = None  # an e4m3 cache stores wider ones divided by their descale, saturating
    v: Tensor | None = None
    cu_seqlens_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    qv: Tensor | None = None
    q_descale: Tensor | None = None  # float32, and broadcastable to (batch, heads_kv)
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    alibi_slopes: Tensor | None = None  # these three as in Terms
    sinks: Tensor | None = None
    attn_mask: Tensor | None = None

    @property
    def terms(self) -> Terms | None:
        if self.alibi_slopes is None and self.sinks is None and self.attn_mask is None:
            return None
        return Terms(self.alibi_slopes, self.sinks, self.attn_mask)


class CachePath(Protocol):
    """One way to compute a CacheProblem, under the same terms as a Path. It never copies a whole cache."""

    def describe(self) -> str:
        """The tiling that would run, and why."""

    def attend(
        self, operands: CacheOperands, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Appends, and returns (out, lse). Rotated queries are rounded to 16 bits or more."""
