"""Turns the arguments of a call on a cache into a CacheProblem, or says what is wrong with them.

This runs once for each call signature, so it may look only at what `cache_dispatch._signature` records.
"""

from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.arguments import (
    Options,
    agreed_batch,
    check_flag,
    check_float,
    check_integers,
    check_options,
    check_shapes,
    check_splits,
    check_tensor,
    count_sequences,
    is_bounded,
    new_problem,
)
from flash3.buffers import check_device, check_like, check_unexpanded
from flash3.cache_problem import CacheOperands, CacheProblem, Rotary
from flash3.extras import Extras, with_extras
from flash3.problem import E4M3, Problem

ROTARY_STEP = 16  # columns
PER_REQUEST = ("seqlens", "batch_idx", "leftpad", "cu_seqlens_q", "seqused_q", "cu_seqlens_new")

_VARLEN_NAMES = {"k_cache": "k", "v_cache": "v", "seqlens": "seqused_k", "batch_idx": "cache_batch_idx"}
_KVCACHE_NAMES = {
    "seqlens": "cache_seqlens",
    "batch_idx": "cache_batch_idx",
    "leftpad": "cache_leftpad",
    "cu_seqlens_new": "cu_seqlens_k_new",
}


class CacheOptions(NamedTuple):
    """A call's options, as the caller spelled them."""

    attention: Options
    num_splits: int
    rotary_interleaved: bool = True
    varlen: bool = False  # the call came through flash_attn_varlen_func

    def name(self, field: str) -> str:
        """What the caller knows a field of CacheOperands as."""
        return (_VARLEN_NAMES if self.varlen else _KVCACHE_NAMES).get(field, field)


def to_cache_problem(operands: CacheOperands, options: CacheOptions) -> CacheProblem:
    check_cache_options(options)
    _check_queries(operands)
    _check_caches(operands, options)
    _check_append(operands)
    pages, page_size = operands.k_cache.shape[:2]
    entries, width = (pages, 1) if operands.page_table is None else _table_shape(operands.page_table)
    attention = _attention(operands, options.attention, _batch(operands, options, entries), width * page_size)
    tree = _is_tree(operands.attn_mask, attention)
    return CacheProblem(
        attention=with_extras(attention, extras_of(operands), operands.k_cache.dtype, tree),
        dtype=operands.k_cache.dtype,
        pages=pages,
        page_size=page_size,
        entries=entries,
        paged=operands.page_table is not None,
        rows_new=0 if operands.k is None else operands.k.shape[-3],
        packed_new=operands.cu_seqlens_new is not None,
        rotary=_rotary(operands, options),
        latent=operands.qv is not None,
        max_splits=int(options.num_splits),
        tree=tree,
    )


def extras_of(operands: CacheOperands) -> Extras:
    x = operands
    return Extras(x.q_descale, x.k_descale, x.v_descale, x.alibi_slopes, x.sinks, x.attn_mask)


def check_cache_options(options: CacheOptions) -> None:
    check_options(options.attention)
    check_splits(options.num_splits)
    check_flag("rotary_interleaved", options.rotary_interleaved)
    if options.attention.precision is not None:
        raise ValueError(
            f"precision={options.attention.precision!r} would quantise the whole cache on every call; "
            f"drop it, and keep the cache in {E4M3} instead"
        )
    if options.attention.dropout_p:
        raise ValueError(f"dropout_p={options.attention.dropout_p} is not supported with a cache; pass 0")


def _check_rows(name: str, x: Tensor, cu_name: str, cu_seqlens: Tensor | None) -> None:
    check_tensor(name, x)
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"{name} must be (batch, seqlen, heads, dim) without {cu_name}, or (total, heads, dim) with it; "
            f"got shape {tuple(x.shape)} {'without' if cu_seqlens is None else 'with'} it"
        )


def _check_queries(operands: CacheOperands) -> None:
    _check_rows("q", operands.q, "cu_seqlens_q", operands.cu_seqlens_q)
    check_float("q", operands.q)


def _check_caches(operands: CacheOperands, options: CacheOptions) -> None:
    q, k_cache, v_cache = operands[:3]
    k_name, v_name = options.name("k_cache"), options.name("v_cache")
    layout = "batch, capacity" if operands.page_table is None else "pages, page_size"
    for name, x in ((k_name, k_cache), (v_name, v_cache)):
        check_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(f"{name} must be ({layout}, heads_kv, dim), got shape {tuple(x.shape)}")
        check_device(name, x, q.device)
    if k_cache.dtype != v_cache.dtype or k_cache.dtype not in (q.dtype, E4M3):
        raise TypeError(
            f"{k_name} and {v_name} must both have q's dtype, {q.dtype}, or both be {E4M3}; "
            f"got {k_cache.dtype} and {v_cache.dtype}"
        )
    check_shapes(q.shape, k_cache.shape, v_cache.shape, k_name, v_name)


def _check_append(operands: CacheOperands) -> None:
    q, k, v = operands.q, operands.k, operands.v
    if k is None and v is None:
        return
    if k is None or v is None:
        raise ValueError(f"k and v are appended together, got only {'v' if k is None else 'k'}; pass both")
    if operands.seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, which says where they go; got None")
    _check_rows("k", k, "cu_seqlens_k_new", operands.cu_seqlens_new)
    for name, x, cache in (("k", k, operands.k_cache), ("v", v, operands.v_cache)):
        check_like(name, x, (*k.shape[:-2], *cache.shape[2:]), q.dtype, q.device)
        check_unexpanded(f"{name}_cache", cache)


def _table_shape(page_table: Tensor) -> torch.Size:
    check_integers("page_table", page_table)
    if page_table.ndim != 2:
        raise ValueError(
            f"page_table must have shape (batch, pages a request), got {tuple(page_table.shape)}"
        )
    return page_table.shape


def _batch(operands: CacheOperands, options: CacheOptions, entries: int) -> int:
    rows = {"q": operands.q, "k": operands.k}
    counts = {name: x.shape[0] for name, x in rows.items() if x is not None and x.ndim == 4}
    for field in PER_REQUEST:
        x, name = getattr(operands, field), options.name(field)
        if x is not None and not (field == "seqlens" and isinstance(x, Integral)):
            counts[name] = count_sequences(name, x)
    if operands.batch_idx is None:
        unpaged = f"{options.name('k_cache')}, which has no page_table or cache_batch_idx"
        counts[unpaged if operands.page_table is None else "page_table"] = entries
    return agreed_batch(counts)


def _attention(operands: CacheOperands, options: Options, batch: int, capacity: int) -> Problem:
    q, (heads_kv, dim_v) = operands.q, operands.v_cache.shape[2:]
    if operands.qv is not None:
        check_like("qv", operands.qv, (*q.shape[:-1], dim_v), q.dtype, q.device)
        if options.softmax_scale is None:
            options = options._replace(softmax_scale=(q.shape[-1] + dim_v) ** -0.5)
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    return new_problem(q, (batch, capacity, heads_kv, dim_v), batch, options)


def _is_tree(mask: Tensor | None, attention: Problem) -> bool:
    if mask is None or attention.packed_q:
        return False
    check_tensor("attn_mask", mask)
    keys = mask.shape[-1] if mask.ndim else 1
    if keys not in (1, attention.rows_k, attention.rows_q):
        raise ValueError(
            f"with a cache, attn_mask's last axis must cover the {attention.rows_k} slots, "
            f"or a request's last Sq = {attention.rows_q} keys; got shape {tuple(mask.shape)}"
        )
    return keys not in (1, attention.rows_k)


def _rotary(operands: CacheOperands, options: CacheOptions) -> Rotary | None:
    q, cos, sin = operands.q, operands.rotary_cos, operands.rotary_sin
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        given = "rotary_sin" if cos is None else "rotary_cos"
        raise ValueError(f"rotary_cos and rotary_sin go together, got only {given}; pass both")
    if operands.k is None:
        raise ValueError("rotary_cos and rotary_sin turn new keys, and there are none; pass k and v too")
    _check_cosines(cos, q)
    check_like("rotary_sin", sin, cos.shape, cos.dtype, q.device)
    mask = options.attention
    advances = bool(mask.causal or mask.attention_chunk) or any(map(is_bounded, mask.window_size))
    return Rotary(2 * cos.shape[1], cos.shape[0], cos.dtype, bool(options.rotary_interleaved), advances)


def _check_cosines(cos: Tensor, q: Tensor) -> None:
    check_tensor("rotary_cos", cos)
    check_device("rotary_cos", cos, q.device)
    if cos.dtype not in (torch.float16, torch.bfloat16, torch.float32, q.dtype) or cos.dtype == E4M3:
        raise TypeError(
            f"rotary_cos must be float16, bfloat16 or float32, or float64 if q is; got {cos.dtype}"
        )
    dims = range(ROTARY_STEP, q.shape[-1] + 1, ROTARY_STEP)
    if cos.ndim != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] not in dims:
        raise ValueError(
            f"rotary_cos must be (slots, rotary_dim / 2), with a slot or more, and rotary_dim a multiple of "
            f"{ROTARY_STEP} up to the head dim, {q.shape[-1]}; got shape {tuple(cos.shape)}"
        )
