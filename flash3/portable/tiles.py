"""The algorithm, for one tile of queries. Tensors here are (batch, heads_kv, rows, dim)."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Pairs(NamedTuple):
    """What happens to each (query, key) pair of a block."""

    hidden: Tensor | None
    softcap: float = 0.0
    bias: Tensor | None = None
    keep: Tensor | None = None  # dropout's factor on the weight


class Block(NamedTuple):
    k: Tensor
    v: Tensor
    pairs: Pairs


class BlockGradients(NamedTuple):
    dq: Tensor  # of scaled q
    dk: Tensor
    dv: Tensor
    dbias: Tensor  # of each pair


def attend(
    q: Tensor, blocks: Iterable[Block], dim_v: int, rounded: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Online softmax of scaled queries over the blocks, normalised once at the end. Returns (out, lse).

    `rounded` changes the weights by which v is averaged, and not those of the LSE.
    """
    out = q.new_zeros((*q.shape[:-1], dim_v))
    row_sum, rounded_sum = q.new_zeros((2, *q.shape[:-1], 1))
    row_max = torch.full_like(row_sum, torch.finfo(q.dtype).min)  # finite, so that no -inf meets -inf
    for k, v, pairs in blocks:
        s = _scores(q @ k.mT, pairs)
        new_max = row_max.maximum(s.amax(-1, keepdim=True))
        rescale = (row_max - new_max).exp_()
        p = s.sub_(new_max).exp_()
        row_sum.mul_(rescale).add_(p.sum(-1, keepdim=True))
        if rounded:
            p = rounded(p)
            rounded_sum.mul_(rescale).add_(p.sum(-1, keepdim=True))
        out.mul_(rescale).add_(_product(_dropped(p, pairs), v, pairs.hidden))
        row_max = new_max
    total = rounded_sum if rounded else row_sum
    return out.div_(total.masked_fill(total == 0, 1)), row_max + row_sum.log()


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Adds one more key to each row, whose score is the sink and whose value is zero."""
    return out * (lse - sinks).sigmoid().masked_fill_(lse.isneginf(), 0), lse.logaddexp(sinks)


def total_weight(q: Tensor, lse: Tensor, blocks: Iterable[Block]) -> Tensor:
    """Each row's sum of the weights that `gradients` recomputes."""
    sums = (_scores(q @ k.mT, pairs).sub_(lse).exp_().sum(-1, keepdim=True) for k, _, pairs in blocks)
    return sum(sums, torch.zeros_like(lse))


def gradients(q: Tensor, dout: Tensor, lse: Tensor, delta: Tensor, block: Block) -> BlockGradients:
    """One block's share of the gradients, with P recomputed from the LSE."""
    k, v, pairs = block
    hidden, hidden_t = pairs.hidden, None if pairs.hidden is None else pairs.hidden.mT
    products = q @ k.mT
    cap_slope = (products / pairs.softcap).cosh_().pow_(-2) if pairs.softcap else None
    p = _scores(products, pairs).sub_(lse).exp_()
    dbias = _dropped(dout @ v.mT, pairs).sub_(delta).mul_(p)
    if hidden is not None:
        dbias.masked_fill_(hidden, 0)
    ds = dbias if cap_slope is None else dbias * cap_slope
    dv = _product(_dropped(p, pairs).mT, dout, hidden_t)
    return BlockGradients(_product(ds, k, hidden), _product(ds.mT, q, hidden_t), dv, dbias)


def _scores(s: Tensor, pairs: Pairs) -> Tensor:
    """From scaled products, in place."""
    if pairs.softcap:
        s.div_(pairs.softcap).tanh_().mul_(pairs.softcap)
    if pairs.bias is not None:
        s.add_(pairs.bias)
    return s if pairs.hidden is None else s.masked_fill_(pairs.hidden, -math.inf)


def _dropped(x: Tensor, pairs: Pairs) -> Tensor:
    return x if pairs.keep is None else x.mul_(pairs.keep)


def _product(weights: Tensor, rows: Tensor, hidden: Tensor | None) -> Tensor:
    """weights @ rows, in which hidden pairs take no part, even if they hold NaN.

    A weight of zero is not enough, as 0 * NaN is NaN. So a row's NaN or infinity moves into its
    weights, where the mask can remove it, and still reaches the results that it belongs to.
    """
    if hidden is None:
        return weights @ rows
    nan_or_zero = (rows * 0).sum(-1).unsqueeze(-2)
    return (weights + nan_or_zero).masked_fill_(hidden, 0) @ rows.nan_to_num(0, 0, 0)
