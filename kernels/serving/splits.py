"""The warp that hands out a cache call's work items: tiles of queries, each over a part of its keys.

Its first item takes two microseconds to find, which is much of a short call. So it guesses that item
while the stream's previous kernel is still running, and afterwards only checks the lengths.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.hopper.dsl import ceil_div, divide, jit, ptx, registers, select, warp
from flash3.kernels.hopper.ring import PAIR_BARRIER, Queue, TileRing
from flash3.kernels.schedule import WARP, Assignment, Schedule, Tally
from flash3.kernels.sequence import Sequences
from flash3.kernels.serving.balance import SUM_BYTES, Balance, Reader, Request, portion
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.snapshot import RECORD_BYTES, Snapshot
from flash3.kernels.work import Dispatcher, Portion, Work

FRESH, BUSY, DONE = range(3)  # no item has been announced; the last was a real one; it was the end


@dataclass(frozen=True)
class Split(Portion):
    """A work item over one of several ranges of its tile's keys."""

    entry: Int32  # of the cache
    index: Int32
    count: Int32
    slab: Int32  # where the tile's partial results start


Prefetch = Callable[[Split, int], None]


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
    def start(self, idle: TileRing, warps: Constexpr[int], prefetch: Constexpr[Prefetch]) -> None:
        """The whole CTA waits here for the previous kernel. Until then, the ring is scratch memory."""
        count, scratch = self.tiles.schedule.sequences.count, idle.first.address
        most = min(WARP * warps, (idle.size - SUM_BYTES * warps) // RECORD_BYTES)
        weighs = (warp() == 0) | (count > WARP)
        if weighs & (count <= most):
            self._guess(scratch, warps, prefetch)
        cute.arch.griddepcontrol_wait()
        if weighs & (self.state[0] == FRESH):
            self.balance.weigh(self._read, scratch, warps)

    @jit
    def run(self) -> None:
        schedule = self.tiles.schedule
        ticket = self.balance.first_ticket()
        while self.state[0] != DONE:
            if self.state[0] == BUSY:
                ptx(f"bar.sync {PAIR_BARRIER}, 64;")
                ticket = schedule.count_off() + cute.arch.grid_dim()[0]
            self._announce(self._claim(replace(schedule, resets=True), ticket, self._read))

    @jit
    def _guess(self, scratch: Int32, warps: Constexpr[int], prefetch: Constexpr[Prefetch]) -> None:
        """Works from one copy of the lengths, and writes nothing outside the CTA."""
        schedule, work = self.tiles.schedule, Split(*(Int32(0) for _ in fields(Split)))
        seen = Snapshot(
            scratch + SUM_BYTES * warps, schedule.sequences.count, partial(self._read, fresh=True)
        )
        seen.take()
        self.balance.weigh(seen.read, scratch, warps)
        if warp() == 0:
            work = self._claim(schedule, self.balance.first_ticket(), seen.read)
            prefetch(work, 0)
        cute.arch.griddepcontrol_wait()
        if ~seen.holds():
            schedule.tally.rewind()
        elif warp() == 0:
            self._announce(work)
            prefetch(work, 1)  # or DRAM would idle while the first blocks come from L2
        else:
            self.state[0] = DONE

    def _announce(self, work: Split) -> None:
        self.queue.put(work)
        real = cute.arch.vote_any_sync(work.sequence >= 0)  # tells the compiler that all lanes agree
        self.state[0] = select(real, BUSY, DONE)

    def _read(self, index: Int32, fresh: bool = False) -> Request:
        queries, cache = (replace(x, fresh=fresh) for x in (self.tiles.schedule.sequences, self.cache))
        return Request(queries.span(index), cache.span(index), cache.entry(index))

    @jit
    def _claim(self, schedule: Schedule, ticket: Int32, read: Constexpr[Reader]) -> Split:
        order, sizes = schedule.order, partial(self.balance.sizes, read)
        index, (end, slab), count = schedule.tally.find(ticket, schedule.sequences.count, sizes)
        if cutlass.const_expr(schedule.resets):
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
