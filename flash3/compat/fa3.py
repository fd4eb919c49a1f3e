"""FlashAttention-3's `flash_attn_interface`.

pack_gqa, sm_margin and scheduler_metadata tune that library's kernels, and have no effect here.
"""

from typing import Any

import torch
from torch import Tensor

import flash3
from flash3.arguments import Window, check_tensor
from flash3.buffers import check_like
from flash3.compat.conventions import attend_with_qv, descales, no_metadata, returned, splitting, unstack


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    return flash_attn_varlen_func(
        q, k, v, None, None, 0, 0, None, None, softmax_scale, causal, qv, q_descale, k_descale, v_descale,
        window_size, attention_chunk, softcap, num_splits, pack_gqa, deterministic, sm_margin,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    options: dict[str, Any] = dict(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **descales(q, k, q_descale, k_descale, v_descale),
    )
    if qv is not None:
        if seqused_q is not None:
            raise ValueError("seqused_q is not supported with qv; pack only the used rows of q and qv")
        results = attend_with_qv(
            q, k, v, cu_seqlens_k, seqused_k, cu_seqlens_q=cu_seqlens_q, qv=qv, **options
        )
    elif cu_seqlens_q is None and cu_seqlens_k is None and seqused_q is None and seqused_k is None:
        results = flash3.flash_attn_func(q, k, v, **options)
    else:
        results = flash3.flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k, **options
        )
    return returned(results, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    check_tensor("qkv", qkv)
    q, k, v = _split_heads(qkv, num_heads_q) if qkv.ndim == 4 else unstack("qkv", qkv, 5)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk,
        softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """With return_softmax_lse, two empty tensors follow (out, lse): splits are merged inside the kernel."""
    if rotary_cos is not None and rotary_seqlens is not None and rotary_seqlens is not cache_seqlens:
        raise ValueError(
            "rotary_seqlens is not supported, as positions follow cache_seqlens; rotate q and k beforehand"
        )
    with torch.no_grad():
        results = flash3.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, qv=qv, cache_seqlens=cache_seqlens, page_table=page_table,
            cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k_new=cu_seqlens_k_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
            rotary_interleaved=rotary_interleaved, softmax_scale=softmax_scale, causal=causal,
            window_size=window_size, attention_chunk=attention_chunk, softcap=softcap,
            **descales(q, k_cache, q_descale, k_descale, v_descale), **splitting(num_splits),
            return_lse=return_softmax_lse,
        )  # fmt: skip
    if not return_softmax_lse:
        return results
    out, lse = results
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """LSEs have their heads last here: (n, batch, seqlen, heads) goes in, and (batch, seqlen, heads) out."""
    check_tensor("out_partial", out_partial)
    check_like("lse_partial", lse_partial, out_partial.shape[:-1], torch.float32, out_partial.device)
    merged, lse = flash3.flash_attn_combine(out_partial, lse_partial.mT)
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse.mT
    check_like("out", out, merged.shape, out_dtype or merged.dtype, merged.device)
    return out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    return no_metadata(cache_seqlens)


def _split_heads(qkv: Tensor, heads: int | None) -> tuple[Tensor, ...]:
    total = qkv.shape[2]
    if heads is None or not 0 < heads < total or (total - heads) % 2:
        raise ValueError(
            "a 4-D qkv must be (batch, seqlen, num_heads_q + 2 * heads_kv, dim), "
            f"got shape {tuple(qkv.shape)} and num_heads_q={heads}"
        )
    return qkv.split_with_sizes([heads, (total - heads) // 2, (total - heads) // 2], 2)
