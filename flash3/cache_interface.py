"""Attention over a KV cache. docs/serving.md is its manual."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flash3 import cache_dispatch, cache_ops
from flash3.arguments import Options, Window, autocast
from flash3.cache_arguments import CacheOptions
from flash3.cache_problem import CacheOperands
from flash3.extras import Extras
from flash3.kernels.config import Tiling
from flash3.problem import Lengths


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: Tensor | int | None = None,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    qv: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    attn_mask: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
    num_splits: int = 0,
    tiling: Tiling | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Appends k and v to a cache, if they are given, and attends to it. There is no gradient.

    Args:
        q: (batch, Sq, heads, dim), or (total, heads, dim) with cu_seqlens_q.
        k_cache: (batch, capacity, heads_kv, dim), or (pages, page_size, heads_kv, dim) with a page table.
            It has q's dtype or float8_e4m3fn, and is never copied.
        v_cache: The same, with dim_v.
        k, v: New keys and values in q's dtype, (batch, new, heads_kv, dim), or (total, heads_kv, dim) with
            cu_seqlens_k_new. They are written to the slots from cache_seqlens on.
        cache_seqlens: The slots in use before the append: (batch,), an int, or None for all. Not updated.
        page_table: (batch, pages a request). Slot s of request b lies in page page_table[b, s // page_size].
        cache_batch_idx: (batch,). Each request's row of the page table, or of a contiguous cache.
        cache_leftpad: (batch,). Each request's first slot. cache_seqlens counts the slots before it too.
        cu_seqlens_q, cu_seqlens_k_new: (batch + 1,). The second applies only if there are new keys.
        max_seqlen_q: A hint that other libraries need. It is never read.
        rotary_cos, rotary_sin: (slots, rotary_dim / 2). They turn each new key by its slot, and query t by
            cache_seqlens + t if the call is causal or has a window or chunks, or else by cache_seqlens.
        rotary_interleaved: Pairs columns 0 and 1, rather than 0 and rotary_dim / 2.
        qv: Shaped as the output is. Adds qv v^T to the scores, whose scale defaults to (dim + dim_v) ** -0.5.
        attn_mask: Broadcastable to (batch, heads, Sq, capacity), by slot. Or a tree mask, whose last axis has
            Sq entries, for each request's last Sq keys: all earlier ones are then visible.
        q_descale, k_descale, v_descale: What float8_e4m3fn queries and caches are multiplied by.
        deterministic: Makes a request's bits independent of the rest of the batch.
        num_splits: The most parts that a request's keys may be split into. 0 sets no bound.

    Returns:
        As `flash_attn_func`, whose other options these are too. A request that passes the capacity, or needs
        a page that does not exist, gets NaN in out and lse.
    """
    operands = CacheOperands(
        q, k_cache, v_cache, cast(Tensor, cache_seqlens), page_table, cache_batch_idx, cache_leftpad,
        cu_seqlens_q, None, k, v, None if k is None else cu_seqlens_k_new, rotary_cos, rotary_sin, qv,
        q_descale, k_descale, v_descale, alibi_slopes, sinks, attn_mask,
    )  # fmt: skip
    options = Options(
        softmax_scale, causal, window_size, deterministic, tiling, None, attention_chunk, softcap
    )
    return attend_to_cache(operands, CacheOptions(options, num_splits, rotary_interleaved), out, return_lse)


def attend_to_cache(
    operands: CacheOperands, options: CacheOptions, out: Tensor | None, return_lse: bool
) -> Any:
    """Takes the operands as the caller gave them: unchecked, unconverted, and perhaps without seqlens."""
    if torch._C._is_any_autocast_enabled():
        operands = autocast_operands(operands)
    if torch.is_grad_enabled():
        _refuse_gradients(operands, options, out)
    results: tuple[Tensor, Tensor | None]
    if is_compiling():
        results = cache_ops.attend(operands, options, out)
    else:
        results = cache_dispatch.attend(operands, options, out, return_lse)
    return results if return_lse else results[0]


def varlen_operands(
    q: Any, k: Any, v: Any, lengths: Lengths, page_table: Tensor | None, extras: Extras | None
) -> CacheOperands:
    """Of a call that is spelled as `flash_attn_varlen_func` spells it."""
    cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k = lengths
    if cu_seqlens_k is not None:
        raise ValueError("a cache is not packed, so it takes no cu_seqlens_k; pass its lengths as seqused_k")
    x = Extras() if extras is None else extras
    if x.blocks is not None:
        raise ValueError("block_mask is not supported with a cache; pass attn_mask, or k and v themselves")
    return CacheOperands(
        q, k, v, cast(Tensor, seqused_k), page_table, cu_seqlens_q=cu_seqlens_q, seqused_q=seqused_q,
        q_descale=x.q_descale, k_descale=x.k_descale, v_descale=x.v_descale,
        alibi_slopes=x.alibi_slopes, sinks=x.sinks, attn_mask=x.attn_mask,
    )  # fmt: skip


def autocast_operands(operands: CacheOperands) -> CacheOperands:
    """The caches stay as they are, since a cast would copy them."""
    given = {"q": operands.q, "k": operands.k, "v": operands.v, "qv": operands.qv}
    return operands._replace(**{name: autocast(name, x) for name, x in given.items() if x is not None})


def _refuse_gradients(operands: CacheOperands, options: CacheOptions, out: Tensor | None) -> None:
    for index, x in enumerate((*operands, out)):
        if x is not None and isinstance(x, Tensor) and x.requires_grad:
            name = options.name((*CacheOperands._fields, "out")[index])
            raise ValueError(
                f"attention over a cache has no gradient, but {name} requires one; "
                "detach it, or use torch.no_grad() or torch.inference_mode()"
            )
