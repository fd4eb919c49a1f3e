"""Rotary position embedding."""

import torch
from torch import Tensor

from flash3.cache_problem import CacheOperands, Rotary


def rotate(x: Tensor, position: Tensor, rotary: Rotary, operands: CacheOperands) -> Tensor:
    """Turns each row of x, (rows, heads, dim), by the tables' row at its position, or by their last."""
    assert operands.rotary_cos is not None
    assert operands.rotary_sin is not None
    row = position.clamp(0, rotary.rows - 1)
    cos, sin = (table[row, None].to(x.dtype) for table in (operands.rotary_cos, operands.rotary_sin))
    pairs, axis = ((rotary.dim // 2, 2), -1) if rotary.interleaved else ((2, rotary.dim // 2), -2)
    a, b = torch.unflatten(x[..., : rotary.dim], -1, pairs).unbind(axis)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), axis)
    return torch.cat((turned.flatten(-2), x[..., rotary.dim :]), -1)
