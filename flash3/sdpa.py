"""`torch.nn.functional.scaled_dot_product_attention`, on top of `flash_attn_func`."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from flash3.arguments import check_flag, check_number, check_tensor
from flash3.extras import check_broadcast, with_axes
from flash3.interface import flash_attn_func


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with the signature and meaning of PyTorch's function of this name.

    Args:
        query: (..., heads, Sq, dim). The leading axes of query, key and value broadcast.
        key: (..., heads_kv, Sk, dim).
        value: (..., heads_kv, Sk, dim_v).
        attn_mask: Broadcastable to (..., heads, Sq, Sk): boolean, where True keeps, or a bias.
        dropout_p: The probability of dropping a weight, from 0 to 1.
        is_causal: Query i sees keys 0 to i. Unlike flash3's `causal`, this is aligned top-left.
        scale: dim ** -0.5 if None.
        enable_gqa: Lets the heads of key and of value be any divisor of query's.

    Returns:
        (..., heads, Sq, dim_v). A row that sees no key is 0.
    """
    _check(query, key, value, dropout_p, is_causal, enable_gqa)
    if attn_mask is None and dropout_p != 1 and _is_plain(query, key, value, is_causal, enable_gqa):
        return _heads_first(query, key, value, None, scale, 0 if is_causal else None, dropout_p)
    axes = max(query.ndim, key.ndim, value.ndim)
    q, k, v = _broadcast(query, key, value, enable_gqa)
    mask, alignment = _unpack_mask(attn_mask, (*q.shape[:-1], k.shape[-2]))

    rows, keys = q.shape[-2], k.shape[-2]
    top_left = is_causal or alignment == "UPPER_LEFT"
    if top_left and rows < keys:  # no query sees the later keys, and what is left is square
        k, v, mask = k[..., :rows, :], v[..., :rows, :], None if mask is None else mask[..., :rows]
    right = 0 if alignment == "LOWER_RIGHT" else max(rows - keys, 0) if top_left else None

    drops_all = dropout_p == 1
    attention = partial(_heads_first, scale=scale, right=right, dropout_p=0.0 if drops_all else dropout_p)
    out = _over_batches(attention, q, k, v, mask)
    if axes < out.ndim:
        out = out.reshape(out.shape[-axes:])
    return out * 0 if drops_all else out


def _check(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> None:
    check_flag("is_causal", is_causal)
    check_flag("enable_gqa", enable_gqa)
    check_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        if x.ndim < 2:
            raise ValueError(f"{name} must be (..., heads, seqlen, dim), got shape {tuple(x.shape)}")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"key must have query's head dim and value's length, got {_shapes(query, key, value)}; "
            "the layout is (..., heads, seqlen, dim)"
        )


def _is_plain(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether there is nothing to broadcast or realign. Finding that out the long way costs a small call."""
    if not query.ndim == key.ndim == value.ndim == 4:
        return False
    (batch, heads, rows, _), (batch_k, heads_k, keys, _) = query.shape, key.shape
    batch_v, heads_v, _, _ = value.shape
    if batch != batch_k or batch != batch_v or heads_k != heads_v or (is_causal and rows != keys):
        return False
    return bool(heads == heads_k or (enable_gqa and heads_k > 0 and heads % heads_k == 0))


def _heads_first(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    right: int | None,
    dropout_p: float,
) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out: Tensor = flash_attn_func(
        q, k, v, softmax_scale=scale, window_size=(None, right), attn_mask=mask, dropout_p=dropout_p
    )
    return out.transpose(1, 2)


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views with the same batch axes, one or more. K and V are copied only if their groups differ."""
    axes = max(query.ndim, key.ndim, value.ndim, 4)
    q, k, v = (with_axes(x, axes) for x in (query, key, value))
    sizes = [_common_size(*each) for each in zip(q.shape[:-2], k.shape[:-2], v.shape[:-2], strict=True)]
    heads_q, heads_k, heads_v = q.shape[-3], k.shape[-3], v.shape[-3]
    if enable_gqa and heads_k and heads_v and heads_q % heads_k == 0 and heads_q % heads_v == 0:
        sizes[-1] = heads_q
    if any(size < 0 for size in sizes):
        raise ValueError(
            f"all but the last two axes must broadcast, got {_shapes(query, key, value)}; "
            "with enable_gqa=True, the heads of key and value may also divide query's"
        )
    *batch, heads = sizes
    heads_kv = heads_k if heads_v in (1, heads_k) else heads_v if heads_k == 1 else heads
    return _spread(q, batch, heads), _spread(k, batch, heads_kv), _spread(v, batch, heads_kv)


def _common_size(q: int, k: int, v: int) -> int:
    """What three sizes broadcast to, or -1."""
    size = q if q != 1 else k if k != 1 else v
    return size if all(each == 1 or each == size for each in (k, v)) else -1


def _spread(x: Tensor, batch: list[int], heads: int) -> Tensor:
    if x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    shape = (*batch, heads, *x.shape[-2:])
    return x if x.shape == shape else x.expand(shape)


def _unpack_mask(mask: Tensor | None, scores: tuple[int, ...]) -> tuple[Tensor | None, str | None]:
    """A mask with as many axes as the scores, or the alignment of one of torch's CausalBias objects."""
    if mask is None:
        return None, None
    check_tensor("attn_mask", mask)
    if type(mask).__name__ == "CausalBias":  # holds no values; importing it would import the compiler
        return None, vars(mask)["variant"].name
    check_broadcast("attn_mask", mask, "(..., heads, Sq, Sk)", scores)
    return with_axes(mask, len(scores)), None


def _over_batches(
    attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """One call, unless joining the batch axes would copy the mask: then one for each entry of the first."""
    batch = q.shape[:-3]
    if mask is not None and 0 in batch:
        mask = mask.expand(*batch, -1, -1, -1)  # which is empty too
    elif mask is not None and not _joins(mask, batch):
        masks = [mask.squeeze(0)] * len(q) if len(mask) == 1 else mask
        return torch.stack([_over_batches(attention, *each) for each in zip(q, k, v, masks, strict=True)])
    if len(batch) == 1:
        return attention(q, k, v, mask)
    out = attention(*(x if x is None else x.flatten(0, -4) for x in (q, k, v, mask)))
    return torch.unflatten(out, 0, batch)


def _joins(mask: Tensor, batch: torch.Size) -> bool:
    """Whether a view of the mask has one batch axis that stands for all of these."""
    if len(batch) == 1 or mask.shape[:-3].numel() == 1:
        return True
    long = [axis for axis, size in enumerate(batch) if size != 1]
    return mask.shape[:-3] == batch and all(
        mask.stride(outer) == mask.stride(inner) * batch[inner] for outer, inner in pairwise(long)
    )


def _shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
