"""Which keys each query sees. Lengths, causality, windows and chunks come down to one range of keys a row."""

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


class Places(NamedTuple):
    """Where rows lie in their sequences. Each field broadcasts to (entries, rows), as in KeyRanges."""

    sequence: Tensor
    row: Tensor  # from the sequence's first
    diagonal: Tensor  # the key at the row's own position, from the sequence's first
    first_key: Tensor
    keys: Tensor
    is_used: Tensor

    @classmethod
    def of(cls, sequence: Tensor, row: Tensor, used_q: Tensor, first_k: Tensor, used_k: Tensor) -> "Places":
        return cls(sequence, row, row + used_k - used_q, first_k, used_k, (row >= 0) & (row < used_q))

    def tile(self, rows: slice) -> "Places":
        return Places(*(x if x.shape[1] == 1 else x[:, rows] for x in self))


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
        self.places = _places(problem, lengths, problem.device)
        ranges, on_host = keys_seen(problem, self.places), None
        if problem.device.type == "cpu":
            on_host = ranges
        elif all(x is None for x in lengths):
            on_host = keys_seen(problem, _places(problem, lengths, torch.device("cpu")))
        super().__init__(ranges, on_host, problem.heads // problem.heads_kv, total_keys)


def keys_seen(problem: Problem, places: Places) -> KeyRanges:
    (left, right), chunk, diagonal = problem.window, problem.chunk, places.diagonal
    start = torch.zeros_like(diagonal) if left is None else (diagonal - left).clamp(min=0)
    stop = places.keys if right is None else places.keys.minimum(diagonal + right + 1)
    if chunk:
        edge = diagonal // chunk * chunk
        start, stop = start.maximum(edge), stop.minimum(edge + chunk)
    return KeyRanges(places.first_key + start, (places.first_key + stop).where(places.is_used, 0))


def _places(problem: Problem, lengths: Lengths, device: torch.device) -> Places:
    row = torch.arange(problem.rows_q, device=device)[None]
    if problem.batch == 0:
        nothing = row.new_zeros((1, 1))
        return Places.of(nothing, row, nothing, nothing, nothing)
    flat = problem.packed_q or problem.packed_k
    sequences = torch.arange(problem.batch, device=device)
    first_q, used_q = spans(sequences * flat, problem.rows_q, lengths.cu_seqlens_q, lengths.seqused_q)
    first_k, used_k = spans(sequences * flat, problem.rows_k, lengths.cu_seqlens_k, lengths.seqused_k)

    owner = sequences[:, None]
    if problem.packed_q:
        owner = (torch.searchsorted(first_q, row, right=True) - 1).clamp(min=0)
        row = row - first_q[owner]
    elif flat:
        owner, row = (x.reshape(1, -1) for x in torch.broadcast_tensors(owner, row))
    like = owner if any(x is not None for x in lengths) else owner[:1]  # dense sequences are all alike
    return Places.of(owner, row, used_q[like], first_k[like], used_k[like])
