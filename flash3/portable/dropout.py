"""Dropout's mask, as kernels/dropout_format.py defines it. A uint32 is held in an int64."""

import torch
from torch import Tensor

from flash3.kernels.dropout_format import MIX_FACTORS, MIX_SHIFTS, PAIR_FACTORS, threshold

UINT32 = 2**32 - 1


def kept(seed: Tensor, p: float, sequence: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Whether each weight is kept. The indices are int64, and broadcast against each other."""
    row = _mix(_mix(_mix(seed[0] + sequence) + head) ^ (i >> 1)) | 1
    column = _mix(_mix(seed[1] + sequence) ^ (j >> 1)) | 1
    in_even_rows, in_odd_rows = (column * torch.where(j % 2 == 0, even, odd) for even, odd in PAIR_FACTORS)
    return (row * torch.where(i % 2 == 0, in_even_rows, in_odd_rows)).bitwise_and_(UINT32) >= threshold(p)


def _mix(x: Tensor) -> Tensor:
    x = x & UINT32
    for shift, factor in zip(MIX_SHIFTS, (*MIX_FACTORS, 1), strict=True):
        x = (x ^ (x >> shift)) * factor & UINT32
    return x
