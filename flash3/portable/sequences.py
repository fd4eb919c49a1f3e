"""Where sequences lie among a tensor's rows, worked out without reading a length on the host."""

from typing import Self

import torch
from torch import Tensor

from flash3.problem import Lengths, Problem


class Sequences:
    """The queries' or the keys' sequences. Rows are counted across the whole batch."""

    def __init__(self, first: Tensor, used: Tensor, rows: int) -> None:
        self.first, self.used = first, used
        self.row = torch.arange(rows, device=first.device)
        self.owner = torch.searchsorted(first, self.row, right=True) - 1
        self.position = self.row - self.spread(first)
        self.is_used = self.position < self.spread(used)

    @classmethod
    def of_queries(cls, problem: Problem, lengths: Lengths) -> Self:
        return cls._of(problem, problem.rows_q, lengths.cu_seqlens_q, lengths.seqused_q)

    @classmethod
    def of_keys(cls, problem: Problem, lengths: Lengths) -> Self:
        return cls._of(problem, problem.rows_k, lengths.cu_seqlens_k, lengths.seqused_k)

    @classmethod
    def _of(cls, problem: Problem, rows: int, cu_seqlens: Tensor | None, seqused: Tensor | None) -> Self:
        slots = torch.arange(problem.batch, device=problem.device)
        total = rows * problem.batch if cu_seqlens is None else rows
        return cls(*spans(slots, rows, cu_seqlens, seqused), total)

    def spread(self, values: Tensor) -> Tensor:
        """Gives each row its sequence's value, and zero to those before the first sequence."""
        return take(values, self.owner)

    def spread_heads(self, values: Tensor, heads: int) -> Tensor:
        """(batch, heads_kv, ...) to (rows, heads, ...)."""
        return self.spread(values.repeat_interleave(heads // values.shape[1], 1))


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[index], with zeros where the index is -1."""
    return torch.cat((x, x.new_zeros((1, *x.shape[1:]))))[index]


def spans(
    slots: Tensor, rows: int, cu_seqlens: Tensor | None, seqused: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each sequence's first row and length, clamped to the tensor. A padded one starts at its slot."""
    if cu_seqlens is None:
        first, length = slots * rows, torch.full_like(slots, rows)
    else:
        bounds = cu_seqlens.long().clamp(0, rows)
        first, length = bounds[:-1], bounds.diff()
    return first, (length if seqused is None else length.minimum(seqused)).clamp(min=0)
