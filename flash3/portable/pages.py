"""Where each request's slots lie in a cache, worked out without reading a value on the host."""

from dataclasses import replace

import torch
from torch import Tensor

from flash3.cache_problem import CacheOperands, CacheProblem
from flash3.portable.mask import Places, keys_seen
from flash3.portable.sequences import Sequences, take
from flash3.problem import E4M3, Lengths

MISSING = -1  # in place of a page that does not exist


class Requests:
    """A call's requests. Tensors here have one row for each."""

    def __init__(self, problem: CacheProblem, operands: CacheOperands) -> None:
        attention, self.page_size = problem.attention, problem.page_size
        lengths = Lengths(operands.cu_seqlens_q, operands.cu_seqlens_new, operands.seqused_q)
        self.queries = Sequences.of_queries(attention, lengths)
        self.new = Sequences.of_keys(replace(attention, rows_k=problem.rows_new), lengths)
        self.room = min(attention.rows_k, problem.rotary.rows) if problem.rotary else attention.rows_k
        self.table = _table(problem, operands)

        zero = torch.zeros_like(self.queries.used)
        self.cached = (zero + operands.seqlens).clamp(min=0)
        self.first = zero if operands.leftpad is None else zero.maximum(operands.leftpad)
        end = self.cached + self.new.used
        self.keys = (end - self.first).clamp(min=0)

        # Between them, the queries see every key from the first query's first.
        start = keys_seen(attention, Places.of(zero, zero, self.queries.used, self.first, self.keys)).start
        needed = self._pages_of(start, end.where(self.queries.used > 0, 0))
        self.faulty = (end > self.room) | (needed & (self.table == MISSING)).any(1)
        self.readable = self.table.where(needed, MISSING).clamp(min=0)

    def read(self, cache: Tensor, request: Tensor, slot: Tensor) -> Tensor:
        """The rows in these slots. Page 0 stands in for any that is missing, or that no query needs."""
        column = (slot // self.page_size).clamp(max=self.table.shape[1] - 1)
        return _bits(cache)[self.readable[request, column], slot % self.page_size].view(cache.dtype)

    def new_slots(self) -> Tensor:
        return self.new.spread(self.cached) + self.new.position

    def append(self, cache: Tensor, rows: Tensor) -> None:
        """Writes each new row whose slot exists.

        Leaving the others out would take their count. So each repeats a write that is wanted or, if there is
        none, puts back what the cache's first slot holds.
        """
        slot = self.new_slots()
        page = self.table[self.new.owner, slot.clamp(max=self.room - 1) // self.page_size]
        wanted = self.new.is_used & (slot < self.room) & (page != MISSING)
        source = self.new.row.where(wanted, wanted.byte().argmax())
        some, cache = wanted.any(), _bits(cache)
        place = page[source] * some, slot[source] % self.page_size * some
        cache[place] = _bits(rows)[source].where(some, cache[0, 0])

    def _pages_of(self, start: Tensor, stop: Tensor) -> Tensor:
        """Which columns of the table hold a slot of start:stop."""
        first_slot = torch.arange(self.table.shape[1], device=start.device) * self.page_size
        return first_slot.maximum(start[:, None]) < (first_slot + self.page_size).minimum(stop[:, None])


def _table(problem: CacheProblem, operands: CacheOperands) -> Tensor:
    """Each request's pages. Those of a contiguous cache are its rows."""
    table, entry = operands.page_table, operands.batch_idx
    if table is None:
        table = torch.arange(problem.pages, device=problem.attention.device)[:, None]
    exists = (table >= 0) & (table < problem.pages)
    if entry is not None:
        entry = entry.where((entry >= 0) & (entry < problem.entries), -1)
        table, exists = take(table, entry), take(exists, entry)
    return table.long().where(exists, MISSING)


def _bits(x: Tensor) -> Tensor:
    """Indexing does not take 8-bit floats on every device."""
    return x.view(torch.uint8) if x.dtype == E4M3 else x
