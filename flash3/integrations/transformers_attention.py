"""The function that a transformers model calls in each attention layer."""

import math
from dataclasses import replace
from inspect import signature
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flash3 import cache_dispatch
from flash3.arguments import Options
from flash3.cache_arguments import CacheOptions
from flash3.cache_interface import attend_to_cache
from flash3.cache_problem import CacheOperands
from flash3.integrations.transformers_masks import Pattern, pattern_of
from flash3.interface import flash_attn_func, flash_attn_varlen_func
from flash3.routes import autocast_operands

# Arguments of particular models that would change the result.
_UNSUPPORTED = ("indices", "block_indices", "block_table", "head_mask", "sinks")

Step = tuple[object, ...]


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """For `AttentionInterface`: takes (batch, heads, seqlen, dim), returns (batch, seqlen, heads, dim)."""
    _refuse_unsupported(kwargs)
    cu_q, cu_k = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    step = None
    if cu_q is None and s_aux is None and position_bias is None and "read_index" not in kwargs:
        step = _step(query, key, value, attention_mask, dropout, scaling, softcap, deterministic)
    if step is not None:
        repeat = pattern_of(cast(Tensor, attention_mask)).repeats.get(step)
        if repeat is not None and (out := repeat(query, key, value)) is not None:
            return out, None

    if "read_index" in kwargs:  # continuous batching, where a mask that the model made misses the cached keys
        attention_mask, sliding_window = None, sliding_window or getattr(module, "sliding_window", None)
        key, value, cu_k = _read_pages(module, key, value, bool(sliding_window), kwargs)
    q, k, v = _one_dtype(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))

    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        reach = sliding_window - 1 if sliding_window else None
        pattern = Pattern(bool(causal), reach, reach)
    else:
        pattern = pattern_of(attention_mask)
    if cu_q is None:
        cu_q = cu_k = None if pattern.sequence_ids is None else pattern.cu_seqlens
    if position_bias is not None:
        pattern = replace(pattern, attn_mask=_both(pattern.attn_mask, position_bias))

    options = {
        "softmax_scale": scaling,
        "causal": pattern.causal,
        "window_size": (pattern.left, pattern.right),
        "softcap": softcap or 0.0,
        "sinks": s_aux,
        "deterministic": bool(deterministic),
    }
    if cu_q is None:
        return _padded(q, k, v, pattern, dropout, options, step), None
    return _packed(q, k, v, pattern, cu_q, cu_q if cu_k is None else cu_k, dropout, options), None


def _refuse_unsupported(kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions"):
        raise ValueError('flash3 stores no attention weights; output_attentions needs "eager" attention')
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise ValueError(f'flash3 does not support the attention argument {name}; use "eager" attention')


def _step(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: object) -> Step | None:
    """All that a layer's call depends on besides its mask and addresses, if it may repeat an earlier one.

    Eager decoding is bound by the host, and the layers of one step mostly differ only in their addresses.
    """
    if is_compiling() or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        return None
    shape, dtype = q.shape, q.dtype
    if getattr(mask, "flash3_pattern", None) is None or shape[2] != 1 or not dtype == k.dtype == v.dtype:
        return None
    return (
        shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), dtype, q.device, k.device, v.device,
        options, torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip


def _read_pages(
    module: Any, key: Tensor, value: Tensor, is_sliding: bool, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Every request's keys and values end to end, and their bounds."""
    layer_type = "sliding_attention" if is_sliding else "full_attention"
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != layer_type:
        raise ValueError(f"flash3 cannot batch {layer_types[module.layer_idx]} layers continuously")
    cache = kwargs.get("cache")  # in the newest releases the layer keeps it, and has updated it
    if cache is not None and "kwargs" in signature(cache.update).parameters:
        key, value = cache.update(key, value, module.layer_idx, kwargs)
    elif cache is not None:
        pair = cache.update(key, value, module.layer_idx, kwargs["read_index"], kwargs["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in pair)
    bounds = kwargs["cu_seq_lens_k"]
    return key, value, bounds[layer_type] if isinstance(bounds, dict) else bounds


def _one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 norms and rotary tables may have widened q and k."""
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast_operands(q, k, v)
    return (q, k, v) if q.dtype == k.dtype == v.dtype else (q.to(v.dtype), k.to(v.dtype), v)


def _both(mask: Tensor | None, other: Tensor) -> Tensor:
    """Joins two masks, each boolean or additive."""
    if mask is None:
        return other
    if mask.dtype == torch.bool:
        return mask & other if other.dtype == torch.bool else other.where(mask, -math.inf)
    return _both(other, mask) if other.dtype == torch.bool else mask + other


def _padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    dropout: float,
    options: dict[str, Any],
    step: Step | None = None,
) -> Any:
    mask, used = pattern.attn_mask, pattern.used
    if q.shape[1] == 1 and not dropout and not torch.is_grad_enabled() and _is_cache(k) and _is_cache(v):
        return _decode(q, k, v, pattern, step, **options)
    if used is None:
        return flash_attn_func(q, k, v, attn_mask=mask, dropout_p=dropout, **options)
    return flash_attn_varlen_func(q, k, v, None, seqused_k=used, attn_mask=mask, dropout_p=dropout, **options)


def _decode(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, step: Step | None, sinks: Tensor | None, **given: Any
) -> Any:
    """`flash_attn_with_kvcache`, which also leaves the step's later layers a way to repeat it."""
    operands = CacheOperands(q, k, v, cast(Tensor, pattern.used), sinks=sinks, attn_mask=pattern.attn_mask)
    options = CacheOptions(Options(tiling=None, **given), num_splits=0)
    out = attend_to_cache(operands, options, None, False)
    if step is not None and step not in pattern.repeats:
        pattern.repeats[step] = cache_dispatch.repeater(operands, options, out)
    return out


def _is_cache(x: Tensor) -> bool:
    """Whether its rows are what the decoding kernel, which never copies them, can read."""
    return x.stride(-1) == 1 and x.shape[-1] % 8 == 0


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    cu_q: Tensor,
    cu_k: Tensor,
    dropout: float,
    options: dict[str, Any],
) -> Any:
    if pattern.attn_mask is None and pattern.used is None:
        rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = flash_attn_varlen_func(*rows, cu_q, cu_k, dropout_p=dropout, **options)
        return out.unflatten(0, q.shape[:2])
    # A packed call takes no mask, so the bounds join the mask.
    together = _owners(q, cu_q)[:, None, :, None] == _owners(k, cu_k)[:, None, None, :]
    return _padded(q, k, v, replace(pattern, attn_mask=_both(pattern.attn_mask, together)), dropout, options)


def _owners(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    """(batch, seqlen): the sequence of each row."""
    rows = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
    return torch.bucketize(rows, cu_seqlens.to(rows), right=True)
