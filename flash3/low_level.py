"""The two passes as separate functions, for ring attention and others that do their own differentiating."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flash3 import dispatch, ops, routes
from flash3.arguments import Options, Window, check_splits, to_lengths
from flash3.block_mask import BlockMask
from flash3.buffers import check_like, lse_dtype
from flash3.eight_bit import own_share
from flash3.extras import Extras, to_extras
from flash3.kernels.config import Tiling
from flash3.problem import Lengths
from flash3.quantized import Operand
from flash3.recipe import Precision, to_recipe
from flash3.sinks import sink_gradient


def forward(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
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
    dropout_seed: Tensor | None = None,
    precision: Precision = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
    num_splits: int = 0,
    tiling: Tiling | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The forward pass alone, dense or ragged, outside autograd and autocast. Returns (out, lse).

    Dropout needs a `dropout_seed`, from `flash3.dropout_seed`, and `backward` needs the same one.
    """
    if num_splits != 0:
        check_splits(num_splits)
    lengths = to_lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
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
    extras = to_extras(
        q_descale, k_descale, v_descale, alibi_slopes, sinks, attn_mask, block_mask, dropout_seed
    )
    if dropout_p or dropout_seed is not None:
        routes.check(q, k, v, lengths, options, extras)
        _check_seed(dropout_seed, dropout_p, q)
    with torch.no_grad():
        out, lse = routes.forward(q, k, v, lengths, options, out, True, extras)
    assert lse is not None
    return out, lse


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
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
    dropout_seed: Tensor | None = None,
    precision: Precision = None,
    deterministic: bool = False,
    return_dbias: bool = False,
    return_dsinks: bool = False,
) -> tuple[Tensor, ...]:
    """The backward pass alone, outside autograd and autocast. Returns (dq, dk, dv).

    `out` and `lse` may cover more keys than k holds, as in ring attention. Then dk and dv are the
    gradients of these keys, and dq is their share of the whole. `return_dbias` and `return_dsinks`
    append the gradients of attn_mask and of the sinks, in that order.
    """
    lengths = to_lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    options = Options(
        softmax_scale,
        causal,
        window_size,
        deterministic,
        None,
        precision,
        attention_chunk,
        softcap,
        dropout_p,
    )
    extras = to_extras(None, None, None, alibi_slopes, sinks, attn_mask, block_mask, dropout_seed)
    routes.check(q, k, v, lengths, options, extras)
    routes.check_differentiable(q, k, v)
    _check_seed(dropout_seed, dropout_p, q)
    _check_results(dout, q, v, out, lse, dlse)
    if return_dbias and (attn_mask is None or attn_mask.dtype == torch.bool):
        raise ValueError("return_dbias needs a bias; pass a floating-point attn_mask")
    if return_dsinks and sinks is None:
        raise ValueError("return_dsinks needs sinks, got None")
    with torch.no_grad():
        gradients = _gradients(dout, q, k, v, out, lse, dlse, lengths, options, extras, bool(return_dbias))
        if return_dsinks and sinks is not None:
            gradients.append(_dsinks(sinks, dout, out, lse, dlse))
    return tuple(gradients)


def _gradients(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dlse: Tensor | None,
    lengths: Lengths,
    options: Options,
    extras: Extras | None,
    need_dbias: bool,
) -> list[Tensor]:
    recipe = to_recipe(options.precision)
    if recipe is not None and recipe.centre:
        own_out, own_lse = routes.forward(q, k, v, lengths, options, None, True, extras)
        assert own_lse is not None
        dout, dlse = own_share(dout, dlse, (out, lse), (own_out, own_lse))
        out, lse = own_out, own_lse
    if is_compiling():
        flat = ops.flatten(lengths, options, extras)
        return list(ops.backward_op(dout, q, k, v, out, lse, dlse, *flat, need_dbias, False))
    gradients = dispatch.backward(dout, q, k, v, out, lse, dlse, lengths, options, extras, need_dbias)
    return [x for x in gradients if x is not None]


def _dsinks(sinks: Tensor, dout: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None) -> Tensor:
    """A path's delta will not do here: it leaves out the rows that see only other calls' keys."""
    delta = (dout * out.to(lse.dtype)).sum(-1).mT
    return sink_gradient(sinks, lse, delta if dlse is None else delta - dlse, dlse)


def _check_seed(seed: Tensor | None, dropout_p: float, q: Any) -> None:
    if (dropout_p and seed is None) or (seed is not None and not dropout_p):
        given = "dropout_p" if dropout_p else "dropout_seed"
        raise ValueError(
            f"dropout_p and dropout_seed go together, got only {given}; "
            "pass the same flash3.dropout_seed(device) to forward and backward"
        )
    if seed is not None:
        check_like("dropout_seed", seed, (2,), torch.int32, q.device)


def _check_results(dout: Tensor, q: Tensor, v: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None) -> None:
    *batch, rows, heads, _ = q.shape
    like_out = (*batch, rows, heads, v.shape[-1]), q.dtype, q.device
    like_lse = (*batch, heads, rows), lse_dtype(q.dtype), q.device
    check_like("dout", dout, *like_out)
    check_like("out", out, *like_out)
    check_like("lse", lse, *like_lse)
    if dlse is not None:
        check_like("dlse", dlse, *like_lse)
