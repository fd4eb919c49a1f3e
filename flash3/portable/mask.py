"""Which keys each query sees. Lengths, causality and windows all come down to one range of keys a row."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.portable.sequences import spans
from flash3.problem import Lengths, Problem


class KeyRanges(NamedTuple):
    """Row i of entry b sees the keys start[b, i]:stop[b, i]. The first axis may be broadcast.

    If q or k is packed there is one entry, which holds every sequence's rows end to end.
    """

    start: Tensor
    stop: Tensor


class RangeMask:
    """Walks the keys in blocks. Given the ranges on the host too, it skips the blocks that are hidden."""

    def __init__(self, ranges: KeyRanges, on_host: KeyRanges | None, group: int, total_keys: int) -> None:
        self.ranges, self.on_host, self.group, self.total_keys = ranges, on_host, group, total_keys

    def blocks(self, rows: slice, size: int, align: int = 1) -> Iterator[tuple[slice, Tensor | None]]:
        """Yields each block of keys that `rows` may see, with its hidden pairs, or None if it has none.

        The first block starts at a multiple of `align`.
        """
        some, every = self._seen_by(rows)
        start, stop = (x[:, None, rows, None].repeat_interleave(self.group, 2) for x in self.ranges)
        for first in range(some.start // align * align, some.stop, size):
            end = min(first + size, some.stop)
            if every.start <= first and end <= every.stop:
                yield slice(first, end), None
            else:
                keys = torch.arange(first, end, device=start.device)
                yield slice(first, end), (keys < start) | (keys >= stop)

    def _seen_by(self, rows: slice) -> tuple[range, range]:
        """The keys that some of these rows may see, and those that all of them do."""
        if self.on_host is None:  # reading lengths from a GPU would stall it, and break graph capture
            return range(self.total_keys), range(0)
        start, stop = (x[:, rows] for x in self.on_host)
        live = start < stop
        if not live.any():
            return range(0), range(0)
        return range(int(start[live].min()), int(stop[live].max())), range(int(start.max()), int(stop.min()))


class Mask(RangeMask):
    def __init__(self, problem: Problem, lengths: Lengths, total_keys: int) -> None:
        ranges, on_host = _key_ranges(problem, lengths, problem.device), None
        if problem.device.type == "cpu":
            on_host = ranges
        elif all(x is None for x in lengths):
            on_host = _key_ranges(problem, lengths, torch.device("cpu"))
        super().__init__(ranges, on_host, problem.heads // problem.heads_kv, total_keys)


def keys_seen(problem: Problem, row: Tensor, used_q: Tensor, first_k: Tensor, used_k: Tensor) -> KeyRanges:
    """Of rows that are counted from the start of their sequence."""
    left, right = problem.window
    diagonal = row + used_k - used_q
    start = first_k.expand_as(diagonal) if left is None else first_k + (diagonal - left).clamp(min=0)
    stop = first_k + (used_k if right is None else used_k.minimum(diagonal + right + 1))
    return KeyRanges(start, stop.where((row >= 0) & (row < used_q), 0))


def _key_ranges(problem: Problem, lengths: Lengths, device: torch.device) -> KeyRanges:
    if problem.batch == 0:
        nothing = torch.zeros(1, problem.rows_q, dtype=torch.int64, device=device)
        return KeyRanges(nothing, nothing)
    flat = problem.packed_q or problem.packed_k
    sequences = torch.arange(problem.batch if any(x is not None for x in lengths) else 1, device=device)
    first_q, used_q = spans(sequences * flat, problem.rows_q, lengths.cu_seqlens_q, lengths.seqused_q)
    first_k, used_k = spans(sequences * flat, problem.rows_k, lengths.cu_seqlens_k, lengths.seqused_k)

    row = torch.arange(problem.rows_q, device=device)[None]
    if problem.packed_q:
        owner = (torch.searchsorted(first_q, row, right=True) - 1).clamp(min=0)
        row = row - first_q[owner]
    else:
        owner = sequences[:, None].expand(-1, problem.rows_q)
    start, stop = keys_seen(problem, row, used_q[owner], first_k[owner], used_k[owner])
    return KeyRanges(start.reshape(1, -1), stop.reshape(1, -1)) if flat else KeyRanges(start, stop)
