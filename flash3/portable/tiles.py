"""The algorithm, for one tile of queries. Tensors here are (batch, heads_kv, rows, dim)."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """A block of keys and values, and the (query, key) pairs that the mask hides, if any."""

    k: Tensor
    v: Tensor
    hidden: Tensor | None


def attend(
    q: Tensor, blocks: Iterable[Block], dim_v: int, rounded: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Online softmax of scaled queries over the blocks, normalised once at the end. Returns (out, lse).

    `rounded` changes the weights by which v is averaged, and not those of the LSE.
    """
    out = q.new_zeros((*q.shape[:-1], dim_v))
    row_sum, rounded_sum = q.new_zeros((2, *q.shape[:-1], 1))
    row_max = torch.full_like(row_sum, torch.finfo(q.dtype).min)  # finite, so that no -inf meets -inf
    for k, v, hidden in blocks:
        s = q @ k.mT
        if hidden is not None:
            s.masked_fill_(hidden, -math.inf)
        new_max = row_max.maximum(s.amax(-1, keepdim=True))
        rescale = (row_max - new_max).exp_()
        p = s.sub_(new_max).exp_()
        row_sum.mul_(rescale).add_(p.sum(-1, keepdim=True))
        if rounded:
            p = rounded(p)
            rounded_sum.mul_(rescale).add_(p.sum(-1, keepdim=True))
        out.mul_(rescale).add_(_product(p, v, hidden))
        row_max = new_max
    total = rounded_sum if rounded else row_sum
    return out.div_(total.masked_fill(total == 0, 1)), row_max + row_sum.log()


def gradients(
    q: Tensor, dout: Tensor, lse: Tensor, delta: Tensor, block: Block
) -> tuple[Tensor, Tensor, Tensor]:
    """One block's share of the gradients of scaled q, k and v, with P recomputed from the LSE."""
    k, v, hidden = block
    hidden_t = None if hidden is None else hidden.mT
    p = (q @ k.mT).sub_(lse).exp_()
    ds = (dout @ v.mT).sub_(delta).mul_(p)
    return _product(ds, k, hidden), _product(ds.mT, q, hidden_t), _product(p.mT, dout, hidden_t)


def _product(weights: Tensor, rows: Tensor, hidden: Tensor | None) -> Tensor:
    """weights @ rows, in which hidden pairs take no part, even if they hold NaN.

    A weight of zero is not enough, as 0 * NaN is NaN. So a row's NaN or infinity moves into its
    weights, where the mask can remove it, and still reaches the results that it belongs to.
    """
    if hidden is None:
        return weights @ rows
    nan_or_zero = (rows * 0).sum(-1).unsqueeze(-2)
    return (weights + nan_or_zero).masked_fill_(hidden, 0) @ rows.nan_to_num(0, 0, 0)
