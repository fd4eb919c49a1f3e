"""`flash3.explain`."""

from torch import Tensor

from flash3 import cache_dispatch, dispatch, routes
from flash3.arguments import Options, Window, check_splits, to_lengths
from flash3.block_mask import BlockMask
from flash3.cache_arguments import CacheOptions
from flash3.cache_interface import autocast_operands, varlen_operands
from flash3.extras import to_extras
from flash3.kernels.config import Tiling
from flash3.problem import Lengths
from flash3.quantized import Operand
from flash3.recipe import Precision


def explain(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    qv: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    attn_mask: Tensor | None = None,
    block_mask: BlockMask | None = None,
    dropout_p: float = 0.0,
    precision: Precision = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
    num_splits: int = 0,
    tiling: Tiling | None = None,
) -> str:
    """Says which path and tiling a call with these arguments would run, and why. Launches nothing.

    With any of page_table, cache_seqlens, cache_batch_idx and qv, the call is one on the caches k and v.
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        deterministic,
        tiling,
        precision,
        attention_chunk,
        softcap,
        dropout_p,
    )
    extras = to_extras(q_descale, k_descale, v_descale, alibi_slopes, sinks, attn_mask, block_mask)
    if any(x is not None for x in (page_table, cache_seqlens, cache_batch_idx, qv)):
        if cache_seqlens is not None and seqused_k is not None:
            raise ValueError("cache_seqlens and seqused_k both give the cache's lengths; pass one of them")
        lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        operands = varlen_operands(q, k, v, lengths, page_table, extras)._replace(
            batch_idx=cache_batch_idx, qv=qv
        )
        if cache_seqlens is not None:
            operands = operands._replace(seqlens=cache_seqlens)
        cache_options = CacheOptions(options, num_splits, varlen=cache_seqlens is None)
        return cache_dispatch.plan(autocast_operands(operands), cache_options).describe()
    check_splits(num_splits)
    lengths = to_lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    q, k, v = routes.autocast_operands(q, k, v)
    problem, path, _ = routes.plan(q, k, v, lengths, options, extras)
    return f"{dispatch.reason(problem)}\n{path.describe()}"
