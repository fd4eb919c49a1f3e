"""What FlashAttention's interfaces have in common, in flash3's terms."""

from typing import Any

import torch
from torch import Tensor

from flash3.arguments import check_tensor
from flash3.cache_interface import flash_attn_with_kvcache
from flash3.problem import E4M3


def unstack(name: str, x: Tensor, axes: int) -> tuple[Tensor, ...]:
    """Views of the parts of "qkv" or "kv", which has one for each letter."""
    check_tensor(name, x)
    if x.ndim != axes or x.shape[-3] != len(name):
        rows = "batch, seqlen" if axes == 5 else "total"
        raise ValueError(f"{name} must be ({rows}, {len(name)}, heads, dim), got shape {tuple(x.shape)}")
    return x.unbind(-3)


def descales(
    q: Tensor, k: Tensor, q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None
) -> dict[str, Any]:
    """Engines pass them with every dtype, and they apply only to e4m3."""
    of_q = {"q_descale": q_descale} if getattr(q, "dtype", None) == E4M3 else {}
    of_kv = {"k_descale": k_descale, "v_descale": v_descale} if getattr(k, "dtype", None) == E4M3 else {}
    return of_q | of_kv


def splitting(num_splits: int, deterministic: bool = False) -> dict[str, Any]:
    """Engines ask for one split to make a request's bits independent of its batch."""
    return {"num_splits": num_splits, "deterministic": deterministic or num_splits == 1}


def returned(results: Any, with_lse: bool, *rest: None) -> Any:
    """No gradient flows through FlashAttention's LSE."""
    return (results[0], results[1].detach(), *rest) if with_lse else results


def no_metadata(cache_seqlens: Tensor) -> Tensor:
    """The kernels plan their work as they run. Engines copy this into a buffer, so it is a flat tensor."""
    check_tensor("cache_seqlens", cache_seqlens)
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def attend_with_qv(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_k: Tensor | None, seqused_k: Tensor | None, **options: Any
) -> Any:
    """Only a cache takes qv. Packed keys are one row of a cache, where each sequence has its own leftpad."""
    if cu_seqlens_k is None:
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=seqused_k, **options)
    starts, ends = cu_seqlens_k[:-1], cu_seqlens_k[1:]
    return flash_attn_with_kvcache(
        q,
        k[None],
        v[None],
        cache_seqlens=ends if seqused_k is None else ends.minimum(starts + seqused_k),
        cache_batch_idx=torch.zeros_like(starts),
        cache_leftpad=starts,
        **options,
    )
