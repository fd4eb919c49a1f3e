"""Merges the results of attention over separate sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import check_tensor
from flash3.buffers import check_like, lse_dtype

Parts = Tensor | Sequence[Tensor]


def flash_attn_combine(out_partial: Parts, lse_partial: Parts) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over all the keys, from those over n disjoint sets of them.

    Args:
        out_partial: (n, batch, Sq, heads, dim_v) or (n, total, heads, dim_v), or a sequence of n outputs.
        lse_partial: (n, batch, heads, Sq) or (n, heads, total), or a sequence of n LSEs.

    Returns:
        (out, lse), each like one part, and differentiable. Where a part's LSE is -inf, its output is
        ignored, even if it is NaN. Where all are, out is 0 and the LSE is -inf.
    """
    outs, lses = _stacked("out_partial", out_partial), _stacked("lse_partial", lse_partial)
    _check(outs, lses)
    if not _suits_kernel(outs, lses):
        return _merge(outs, lses)
    from flash3.hopper.combine import merge

    return merge(outs, lses)


def _suits_kernel(outs: Tensor, lses: Tensor) -> bool:
    """It has no gradient, and torch.compile fuses `_merge` by itself."""
    if torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and (outs.requires_grad or lses.requires_grad)
    ):
        return False
    fits = outs.shape[-1] % 8 == 0 and 0 < outs.shape[1:].numel() < 2**33
    return fits and outs.dtype != torch.float64 and dispatch.is_hopper(outs.device)


def _stacked(name: str, parts: Parts) -> Tensor:
    if not isinstance(parts, (list, tuple)):
        check_tensor(name, parts)
        assert isinstance(parts, Tensor)
        return parts
    if not parts:
        raise ValueError(f"{name} must hold a part or more, got none")
    first = parts[0]
    check_tensor(f"{name}[0]", first)
    for index, x in enumerate(parts):
        check_like(f"{name}[{index}]", x, first.shape, first.dtype, first.device)
    return torch.stack(parts)


def _check(outs: Tensor, lses: Tensor) -> None:
    if outs.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"out_partial must be float16, bfloat16, float32 or float64, got {outs.dtype}")
    if outs.ndim not in (4, 5) or outs.shape[0] == 0:
        raise ValueError(
            "out_partial must be (n, batch, seqlen, heads, dim) or (n, total, heads, dim), "
            f"with a part or more, got shape {tuple(outs.shape)}"
        )
    *leading, rows, heads, _ = outs.shape
    check_like("lse_partial", lses, (*leading, heads, rows), lse_dtype(outs.dtype), outs.device)


def _merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Empty parts and rows are masked on both sides of the arithmetic, so that no gradient is NaN either."""
    empty = lses.isneginf()
    blind = empty.all(0)
    top = lses.detach().amax(0).masked_fill(blind, 0)
    weights = (lses - top).exp()
    total = weights.sum(0).masked_fill(blind, 1)
    out = (outs.masked_fill(_by_row(empty), 0) * _by_row(weights / total)).sum(0)
    out, lse = out.masked_fill(_by_row(blind), 0), (top + total.log()).masked_fill(blind, -math.inf)
    return out.to(outs.dtype).contiguous(), lse.contiguous()


def _by_row(x: Tensor) -> Tensor:
    """From the layout of the LSE to that of the output."""
    return x.mT[..., None]
