"""vLLM's fork of FlashAttention, `vllm.vllm_flash_attn`. It has no gradient."""

from typing import Any

import torch
from torch import Tensor

import flash3
from flash3.arguments import Window, check_tensor
from flash3.compat.conventions import attend_with_qv, descales, no_metadata, splitting

FA_VERSIONS = (2, 3)  # both run the same kernels


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """As in the original, return_attn_probs has no effect, and q_v has no part in the default scale."""
    _check_mode(fa_version, cp_world_size, cp_rank, cp_tot_seqused_k)
    _check_keys(cu_seqlens_k, seqused_k, block_table)
    options: dict[str, Any] = dict(
        cu_seqlens_q=cu_seqlens_q, page_table=block_table, softmax_scale=softmax_scale, causal=causal,
        window_size=(-1, -1) if window_size is None else window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=s_aux, out=out, return_lse=return_softmax_lse,
        **descales(q, k, q_descale, k_descale, v_descale), **splitting(num_splits, deterministic),
    )  # fmt: skip
    with torch.no_grad():
        if q_v is None:
            return flash3.flash_attn_varlen_func(
                q, k, v, cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k, dropout_p=dropout_p, **options
            )
        if dropout_p:
            raise ValueError(f"dropout_p={dropout_p} is not supported with q_v; pass 0")
        if softmax_scale is None:
            check_tensor("q", q)
            options["softmax_scale"] = q.shape[-1] ** -0.5
        return attend_with_qv(q, k, v, cu_seqlens_k, seqused_k, qv=q_v, **options)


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
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    return no_metadata(cache_seqlens)


def is_fa_version_supported(fa_version: int, device: torch.device | int | None = None) -> bool:
    return fa_version in FA_VERSIONS


def fa_version_unsupported_reason(fa_version: int, device: torch.device | int | None = None) -> str | None:
    return None if is_fa_version_supported(fa_version) else f"fa_version must be 2 or 3, got {fa_version!r}"


def _check_mode(fa_version: int, cp_world_size: int, cp_rank: int, cp_tot_seqused_k: Tensor | None) -> None:
    if reason := fa_version_unsupported_reason(fa_version):
        raise ValueError(reason)
    if cp_world_size != 1 or cp_rank != 0 or cp_tot_seqused_k is not None:
        raise ValueError(
            "keys interleaved among ranks are not supported; "
            "pass cp_world_size=1, cp_rank=0 and cp_tot_seqused_k=None"
        )


def _check_keys(cu_seqlens_k: Tensor | None, seqused_k: Tensor | None, block_table: Tensor | None) -> None:
    if (cu_seqlens_k is None) == (seqused_k is None):
        raise ValueError("pass one of cu_seqlens_k, for packed keys, and seqused_k, for a cache")
    if block_table is not None and seqused_k is None:
        raise ValueError("with a block_table, pass the lengths as seqused_k and not as cu_seqlens_k")
