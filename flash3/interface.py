"""Attention over dense and ragged batches. docs/api.md describes the arguments in full."""

from typing import Any

from torch import Tensor

from flash3 import quantized, routes
from flash3.arguments import Options, Window, check_splits, to_lengths
from flash3.block_mask import BlockMask
from flash3.cache_arguments import CacheOptions
from flash3.cache_interface import attend_to_cache, varlen_operands
from flash3.extras import to_extras
from flash3.kernels.config import Tiling
from flash3.problem import DENSE, Lengths
from flash3.quantized import Operand, Quantized
from flash3.recipe import Precision


def flash_attn_func(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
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
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention, softmax(scale * q k^T) v, over a batch of equally long sequences.

    Args:
        q: (batch, Sq, heads, dim).
        k: (batch, Sk, heads_kv, dim), where heads_kv divides heads.
        v: (batch, Sk, heads_kv, dim_v).
        softmax_scale: The scale; dim ** -0.5 if None.
        causal: Sets the window's right side to 0.
        window_size: (left, right). Query i sees keys p - left to p + right, where p = i + Sk - Sq.
            A side that is negative or None is unbounded.
        attention_chunk: Key j is seen only if j // attention_chunk == p // attention_chunk. 0 is no limit.
        softcap: Turns each scaled score s into softcap * tanh(s / softcap). 0 leaves it as it is.
        alibi_slopes: (heads,) or (batch, heads). Adds -slope * |p - j| to the scores. It gets no gradient.
        sinks: (heads,). A logit that joins each row's softmax and LSE, with a value of zero.
        attn_mask: Broadcastable to (batch, heads, Sq, Sk): boolean, where True keeps, or a bias to add.
        block_mask: The blocks of queries and keys that are computed at all.
        dropout_p: The probability of dropping a weight. The mask is drawn from torch's generator.
        precision: "fp8", "int8" or a Recipe quantises q, k and v to 8 bits. None is exact attention.
        q_descale, k_descale, v_descale: What float8_e4m3fn inputs are multiplied by: float32, and
            broadcastable to (batch, heads_kv). Such inputs give a bfloat16 output and no gradient.
        deterministic: Makes the gradients the same bits on every run, as the output always is.
        num_splits: The most parts that a sequence's keys may be split into. Only calls on a cache split.
        tiling: Overrides the tiling of the Hopper forward kernel.
        out: Where to write the output, if no gradient is needed.
        return_lse: Also returns each row's log-sum-exp of scaled scores, (batch, heads, Sq).

    Returns:
        out, (batch, Sq, heads, dim_v), or (out, lse). A row that sees no key has out 0, and its LSE is
        -inf or its sink.
    """
    if num_splits != 0:
        check_splits(num_splits)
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
    return routes.attend(q, k, v, DENSE, options, out, return_lse, extras)


def flash_attn_varlen_func(
    q: Operand,
    k: Operand,
    v: Operand,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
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
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` over sequences of different lengths.

    Each of q and k/v is either packed, (total, heads, dim) with its cu_seqlens, or padded,
    (batch, seqlen, heads, dim) without. The output is laid out as q is; the LSE of packed q is
    (heads, total). Unused rows may hold anything, and get out 0, LSE -inf and gradient 0.

    Args:
        cu_seqlens_q: (batch + 1,). Sequence b owns the rows cu_seqlens_q[b]:cu_seqlens_q[b + 1].
        cu_seqlens_k: The same for k and v; cu_seqlens_q if None and they are packed.
        max_seqlen_q, max_seqlen_k: Hints that other libraries need. They are never read.
        seqused_q, seqused_k: (batch,). Only the first seqused[b] rows of sequence b are used.
        page_table: (batch, pages a sequence). Makes k and v a paged cache, (pages, page_size, heads_kv, dim),
            and the call that of `flash_attn_with_kvcache`, with seqused_k as its cache_seqlens.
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
    if page_table is not None:
        lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        operands = varlen_operands(q, k, v, lengths, page_table, extras)
        return attend_to_cache(operands, CacheOptions(options, num_splits, varlen=True), out, return_lse)
    if num_splits != 0:
        check_splits(num_splits)
    lengths = to_lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return routes.attend(q, k, v, lengths, options, out, return_lse, extras)


def quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    precision: Precision,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> tuple[Quantized, Quantized, Quantized]:
    """The first half of a call with `precision`: 8-bit operands to pass in place of q, k and v.

    They go together, with the same lengths as here, under any scale and mask. They carry no gradient.
    """
    lengths = to_lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    q, k, v = routes.autocast_operands(q, k, v)
    return routes.untraced(quantized.quantize)(q, k, v, lengths, precision)
