"""The public functions, but for `flash_attn_with_kvcache` and `flash_attn_combine`.

docs/api.md describes their arguments in full.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flash3 import cache_dispatch, dispatch, ops, quantized
from flash3.arguments import Extras, Options, Window, autocast, check_splits, to_extras
from flash3.autograd import Attention
from flash3.buffers import check_like, lse_dtype
from flash3.cache_arguments import CacheOptions
from flash3.cache_interface import attend_to_cache, autocast_operands
from flash3.cache_problem import CacheOperands
from flash3.dispatch import DENSE
from flash3.eight_bit import own_share
from flash3.kernels.config import Tiling
from flash3.problem import E4M3, Lengths
from flash3.quantized import Quantized, any_quantized
from flash3.recipe import Precision, to_recipe

Operand = Tensor | Quantized
_Function = TypeVar("_Function", bound=Callable[..., Any])

_NO_GRADIENT = (
    f"{E4M3} inputs and their descales have no gradient; detach them or use torch.no_grad(), "
    "or train with 16-bit inputs and precision="
)


def flash_attn_func(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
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
        precision: "fp8", "int8" or a Recipe quantises q, k and v to 8 bits. None is exact attention.
        q_descale, k_descale, v_descale: What float8_e4m3fn inputs are multiplied by: float32, and
            broadcastable to (batch, heads_kv). Such inputs give a bfloat16 output and no gradient.
        deterministic: Makes the gradients the same bits on every run, as the output always is.
        num_splits: The most parts that a sequence's keys may be split into. Only calls on a cache split.
        tiling: Overrides the tiling of the Hopper forward kernel.
        out: Where to write the output, if no gradient is needed.
        return_lse: Also returns each row's log-sum-exp of scaled scores, (batch, heads, Sq).

    Returns:
        out, (batch, Sq, heads, dim_v), or (out, lse). A row that sees no key has out 0 and LSE -inf.
    """
    if num_splits != 0:
        check_splits(num_splits)
    options = Options(softmax_scale, causal, window_size, deterministic, tiling, precision)
    return _attend(q, k, v, DENSE, options, out, return_lse, to_extras(q_descale, k_descale, v_descale))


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
    options = Options(softmax_scale, causal, window_size, deterministic, tiling, precision)
    extras = to_extras(q_descale, k_descale, v_descale)
    if page_table is not None:
        lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        operands = _cache_operands(q, k, v, lengths, page_table, extras)
        return attend_to_cache(operands, CacheOptions(options, num_splits, varlen=True), out, return_lse)
    if num_splits != 0:
        check_splits(num_splits)
    lengths = _lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return _attend(q, k, v, lengths, options, out, return_lse, extras)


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
    lengths = _lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    q, k, v = _autocast("q", q), _autocast("k", k), _autocast("v", v)
    return _untraced(quantized.quantize)(q, k, v, lengths, precision)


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
    precision: Precision = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
    num_splits: int = 0,
    tiling: Tiling | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The forward pass alone, dense or ragged, outside autograd and autocast. Returns (out, lse)."""
    if num_splits != 0:
        check_splits(num_splits)
    lengths = _lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    options = Options(softmax_scale, causal, window_size, deterministic, tiling, precision)
    with torch.no_grad():
        out, lse = _forward(q, k, v, lengths, options, out, True, to_extras(q_descale, k_descale, v_descale))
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
    precision: Precision = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward pass alone, outside autograd and autocast. Returns (dq, dk, dv).

    `out` and `lse` may cover more keys than k holds, as in ring attention. Then dk and dv are the
    gradients of these keys, and dq is their share of the whole.
    """
    lengths = _lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    options = Options(softmax_scale, causal, window_size, deterministic, None, precision)
    if not is_compiling():
        dispatch.plan(q, k, v, lengths, options)  # checks the operands, which the next check relies on
    if q.dtype == E4M3:
        raise ValueError(_NO_GRADIENT)
    _check_results(dout, q, v, out, lse, dlse)
    recipe = to_recipe(precision)
    with torch.no_grad():
        if recipe is not None and recipe.centre:
            own_out, own_lse = _forward(q, k, v, lengths, options, None, True, None)
            assert own_lse is not None
            dout, dlse = own_share(dout, dlse, (out, lse), (own_out, own_lse))
            out, lse = own_out, own_lse
        if is_compiling():
            dq, dk, dv = ops.backward_op(dout, q, k, v, out, lse, dlse, *ops.flatten(lengths, options))
            return dq, dk, dv
        return dispatch.backward(dout, q, k, v, out, lse, dlse, lengths, options)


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
    options = Options(softmax_scale, causal, window_size, deterministic, tiling, precision)
    extras = to_extras(q_descale, k_descale, v_descale)
    if any(x is not None for x in (page_table, cache_seqlens, cache_batch_idx, qv)):
        if cache_seqlens is not None and seqused_k is not None:
            raise ValueError("cache_seqlens and seqused_k both give the cache's lengths; pass one of them")
        lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        operands = _cache_operands(q, k, v, lengths, page_table, extras)._replace(
            batch_idx=cache_batch_idx, qv=qv
        )
        if cache_seqlens is not None:
            operands = operands._replace(seqlens=cache_seqlens)
        cache_options = CacheOptions(options, num_splits, varlen=cache_seqlens is None)
        return cache_dispatch.plan(autocast_operands(operands), cache_options).describe()
    check_splits(num_splits)
    lengths = _lengths(k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    q, k, v = _autocast("q", q), _autocast("k", k), _autocast("v", v)
    plan: Callable[..., dispatch.Plan] = quantized.plan if any_quantized(q, k, v) else dispatch.plan
    problem, path, _ = plan(q, k, v, lengths, options, extras)
    return f"{dispatch.reason(problem)}\n{path.describe()}"


def _attend(
    q: Any,
    k: Any,
    v: Any,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    return_lse: bool,
    extras: Extras | None,
) -> Any:
    """Takes the cheapest route that serves the call: each layer costs more than a small kernel does."""
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast("q", q), _autocast("k", k), _autocast("v", v)
    if torch.is_grad_enabled() and _any_requires_grad(q, k, v, out, extras):
        results = _differentiable(q, k, v, lengths, options, out, extras)
    else:
        results = _forward(q, k, v, lengths, options, out, return_lse, extras)
    return results if return_lse else results[0]


def _forward(
    q: Any,
    k: Any,
    v: Any,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    need_lse: bool,
    extras: Extras | None,
) -> tuple[Tensor, Tensor | None]:
    if any_quantized(q, k, v):
        return _untraced(quantized.attend)(q, k, v, lengths, options, out, need_lse, extras)
    if is_compiling():
        return ops.forward(q, k, v, lengths, options, out, extras)
    return dispatch.forward(q, k, v, lengths, options, out, need_lse, extras)


def _differentiable(
    q: Any, k: Any, v: Any, lengths: Lengths, options: Options, out: Tensor | None, extras: Extras | None
) -> Any:
    if out is not None:
        raise ValueError(
            "out= records no gradient, but a tensor requires one; drop out= or use torch.no_grad()"
        )
    if getattr(q, "dtype", None) == E4M3:
        raise ValueError(_NO_GRADIENT)
    if is_compiling():
        return ops.forward(q, k, v, lengths, options, None, extras)
    return Attention.apply(q, k, v, lengths, options, extras)  # type: ignore[no-untyped-call, unused-ignore]


def _untraced(function: _Function) -> _Function:
    """Keeps torch.compile out. As a decorator, `disable` would import the compiler along with flash3."""
    return cast(_Function, torch.compiler.disable(function)) if is_compiling() else function


def _any_requires_grad(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, extras: Extras | None) -> bool:
    try:
        if extras is not None and any(x is not None and x.requires_grad for x in extras):
            return True
        return (
            q.requires_grad or k.requires_grad or v.requires_grad or (out is not None and out.requires_grad)
        )
    except AttributeError:
        return False  # not a tensor, which the checks will say


def _autocast(name: str, x: Any) -> Any:
    return x if isinstance(x, Quantized) else autocast(name, x)


def _lengths(
    k: Operand, cu_q: Tensor | None, cu_k: Tensor | None, used_q: Tensor | None, used_k: Tensor | None
) -> Lengths:
    if cu_k is None and getattr(k, "ndim", None) == 3:
        cu_k = cu_q
    return Lengths(cu_q, cu_k, used_q, used_k)


def _cache_operands(
    q: Any, k: Any, v: Any, lengths: Lengths, page_table: Tensor | None, extras: Extras | None
) -> CacheOperands:
    cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k = lengths
    if cu_seqlens_k is not None:
        raise ValueError("a cache is not packed, so it takes no cu_seqlens_k; pass its lengths as seqused_k")
    q_descale, k_descale, v_descale = extras or (None, None, None)
    return CacheOperands(
        q, k, v, cast(Tensor, seqused_k), page_table, cu_seqlens_q=cu_seqlens_q, seqused_q=seqused_q,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
    )  # fmt: skip


def _check_results(dout: Tensor, q: Tensor, v: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None) -> None:
    *batch, rows, heads, _ = q.shape
    like_out = (*batch, rows, heads, v.shape[-1]), q.dtype, q.device
    like_lse = (*batch, heads, rows), lse_dtype(q.dtype), q.device
    check_like("dout", dout, *like_out)
    check_like("out", out, *like_out)
    check_like("lse", lse, *like_lse)
    if dlse is not None:
        check_like("dlse", dlse, *like_lse)
