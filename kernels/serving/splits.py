"""The warp that hands out a cache call's work items: tiles of queries, each over a part of its keys.

Its first item takes two microseconds to find, which is much of a short call. So for a small batch it guesses
that item while the stream's previous kernel is still running, and afterwards only checks the lengths.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.hopper.dsl import ceil_div, divide, jit, ptx, registers, select, warp
from flash3.kernels.hopper.fragment import fold
from flash3.kernels.hopper.ring import PAIR_BARRIER, Queue
from flash3.kernels.schedule import WARP, Assignment, Schedule, Tally
from flash3.kernels.sequence import Sequences, Span
from flash3.kernels.serving.balance import Balance, Reader, Request, portion
from flash3.kernels.serving.cache import Cache
from flash3.kernels.work import Dispatcher, Portion, Work

FRESH, BUSY, DONE = range(3)  # no item has been announced; the last was a real one; it was the end


@dataclass(frozen=True)
class Split(Portion):
    """A work item over one of several ranges of its tile's keys."""

    entry: Int32  # of the cache
    index: Int32
    count: Int32
    slab: Int32  # where the tile's partial results start


Prefetch = Callable[[Split], None]


def ask_for_more(when: Boolean) -> None:
    """One other warp does so once for each item: any sooner than it must unbalances the SMs."""
    ptx(f"@$0 bar.arrive {PAIR_BARRIER}, 64;", when)


@dataclass(frozen=True)
class Splitter:
    tiles: Dispatcher
    balance: Balance
    cache: Cache
    queue: Queue
    state: cute.Tensor

    @staticmethod
    def create(
        balance: Balance, queries: Sequences, cache: Cache, counter: Int64, queue: Queue
    ) -> "Splitter":
        partition, groups = balance.geometry.partition, balance.tiling.row_groups(balance.variant)
        schedule = Schedule(partition.order, queries, counter, Tally.create(2), ascending=False)
        tiles = Dispatcher.create(partition, schedule, cache, groups)
        queue = replace(queue, ring=queue.ring.copy(0))  # with a cursor of its own
        return Splitter(tiles, balance, cache, queue, registers(1, Int32, FRESH))

    @jit
    def start(self, scratch: Int32, warps: Constexpr[int], prefetch: Constexpr[Prefetch]) -> None:
        """The whole CTA waits here for the previous kernel."""
        if (warp() == 0) & (self.tiles.schedule.sequences.count <= WARP):
            self._guess(prefetch)
        if cutlass.const_expr(self.balance.tiling.prefetch):
            if (warp() == 1) & (self.tiles.schedule.sequences.count > WARP):
                self._warm(prefetch)
        cute.arch.griddepcontrol_wait()
        if (self.state[0] == FRESH) & ((warp() == 0) | (self.cache.paging.batch > WARP)):
            self.balance.weigh(self._read, scratch, warps)

    @jit
    def run(self) -> None:
        schedule = self.tiles.schedule
        while self.state[0] != DONE:
            ticket = cute.arch.block_idx()[0]  # a short call has no time for an atomic before its first load
            if self.state[0] == BUSY:
                ptx(f"bar.sync {PAIR_BARRIER}, 64;")
                ticket = schedule.count_off() + cute.arch.grid_dim()[0]
            self._announce(self._claim(ticket, self._read, resets=True))

    @jit
    def _guess(self, prefetch: Constexpr[Prefetch]) -> None:
        """Works from one copy of the lengths, and writes nothing outside the CTA."""
        seen = self._snapshot()
        self.balance.weigh_few(partial(_recall, seen))
        work = self._claim(cute.arch.block_idx()[0], partial(_recall, seen), resets=False)
        if cutlass.const_expr(self.balance.tiling.prefetch):
            prefetch(work)
        cute.arch.griddepcontrol_wait()
        if cute.arch.vote_all_sync(_same(seen, self._snapshot())):
            self._announce(work)
        else:
            self.tiles.schedule.tally.rewind()

    def _warm(self, prefetch: Prefetch) -> None:
        """A large batch is seldom split, and if it decodes, each of its units is one ticket."""
        index, unit = divide(cute.arch.block_idx()[0], self.tiles.partition.order.units)
        valid, index = index < self.cache.paging.batch, cutlass.min(index, self.cache.paging.batch - 1)
        queries, keys, entry = self._read(index, fresh=True)
        work = self.tiles.describe(Assignment(valid, index, unit, Int32(0)), queries, keys)
        prefetch(Split(**vars(work), entry=entry, index=Int32(0), count=Int32(1), slab=Int32(0)))

    def _announce(self, work: Split) -> None:
        self.queue.put(work)
        real = cute.arch.vote_any_sync(work.sequence >= 0)  # tells the compiler that all lanes agree
        self.state[0] = select(real, BUSY, DONE)

    def _read(self, index: Int32, fresh: bool = False) -> Request:
        queries, cache = (replace(x, fresh=fresh) for x in (self.tiles.schedule.sequences, self.cache))
        return Request(queries.span(index), cache.span(index), cache.entry(index))

    def _snapshot(self) -> list[Int32]:
        index = cutlass.min(cute.arch.lane_idx(), self.tiles.schedule.sequences.count - 1)
        queries, keys, entry = self._read(index, fresh=True)
        return [*queries, *keys, entry]

    @jit
    def _claim(self, ticket: Int32, read: Constexpr[Reader], resets: Constexpr[bool]) -> Split:
        schedule, order = self.tiles.schedule, self.tiles.partition.order
        sizes = lambda index: self.balance.sizes(read(index))  # noqa: E731
        index, (end, slab), count = schedule.tally.find(ticket, schedule.sequences.count, sizes)
        if cutlass.const_expr(resets):
            schedule.reset(ticket, end)
        index = select(ticket < end, index, 0)
        rows = read(index).queries.rows
        row_tiles = ceil_div(rows, order.tile_rows)
        # Heads vary faster than splits, so that CTAs that run together read adjacent memory.
        part, remaining = divide(end - 1 - ticket, cutlass.max(row_tiles * order.units, 1))
        unit, tile = order.units - 1 - remaining, Int32(0)
        if cute.arch.vote_any_sync(row_tiles > 1):
            unit, tile = schedule.place(remaining, order.units, row_tiles)
        slab -= (remaining + 1) * count * self.balance.slabs(rows)
        queries, keys, entry = read(index)
        work = self.tiles.describe(Assignment(ticket < end, index, unit, tile), queries, keys)
        return Split(**vars(self._cut(work, part, count)), entry=entry, index=part, count=count, slab=slab)

    def _cut(self, work: Work, part: Int32, count: Int32) -> Work:
        """Starts where TMA can, if the window hides the keys that this adds."""
        size, alignment = self.balance.tiling.block_keys, self.balance.geometry.alignment
        excess = (work.walked_start + work.begin) & (alignment - 1)
        aligns = (alignment > 0) & (excess <= work.begin) & (work.end > work.begin)
        work = replace(work, begin=work.begin - select(aligns, excess, 0))
        begin, end = (work.begin + size * block for block in portion(work.blocks(size), part, count))
        return replace(work, begin=cutlass.min(begin, work.end), end=cutlass.min(end, work.end))


def _recall(snapshot: list[Int32], index: Int32) -> Request:
    words = [cute.arch.shuffle_sync(word, index) for word in snapshot]
    return Request(Span(*words[:3]), Span(*words[3:6]), words[6])


def _same(a: list[Int32], b: list[Int32]) -> Boolean:
    return fold([x ^ y for x, y in zip(a, b, strict=True)], operator.or_) == 0
