"""A work item, and the warp that makes one out of each ticket.

A CTA owns a tile of rows on one side of the score matrix and walks the other side in blocks. The forward
and dQ passes own queries and walk keys; the dK and dV passes do the opposite, with the window mirrored.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from flash3.kernels.config import Features
from flash3.kernels.hopper.dsl import ceil_div, divide, jit, registers, select
from flash3.kernels.hopper.ring import Queue
from flash3.kernels.hopper.tma import Box
from flash3.kernels.mask import Band, ChunkedWindow, Window
from flash3.kernels.schedule import Assignment, Order, Schedule
from flash3.kernels.sequence import Packing, Span, Spans
from flash3.kernels.terms import Terms


class Partition(NamedTuple):
    """How a call is cut into work items."""

    batch: Int32
    packing: Packing
    window: Window
    order: Order
    ctas: Int32

    def chunked(self, terms: Terms | None, features: Features, transposed: bool = False) -> "Partition":
        if not features.chunk:
            return self
        return self._replace(
            window=cast(Window, ChunkedWindow(*self.window, terms.settings.chunk, transposed))
        )


@dataclass(frozen=True)
class Share:
    """One warpgroup's part of a work item."""

    rank: Int32  # which 64 rows of the tile
    position: Int32  # of its first row, in the sequence
    has_rows: Boolean  # that it must write, be they only zeros
    used: Int32  # positions in use; not positive if none is
    band: Band
    begin: Int32  # the columns that its rows reach
    end: Int32


@dataclass(frozen=True)
class Work:
    """Some positions of a pack of heads: 64 rows for each consumer warpgroup, or for the first few."""

    sequence: Int32  # negative when no work is left
    head: Int32
    head_kv: Int32
    position: Int32
    lead: Int32  # the warpgroup that takes the first rows
    start: Int32  # the sequence's Span on the owned side
    rows: Int32  # which may be cut off where the tile ends
    used: Int32
    walked_start: Int32  # and on the walked side
    walked_used: Int32
    begin: Int32  # the columns that any of the rows reaches
    end: Int32

    def blocks(self, size: int) -> Int32:
        return ceil_div(self.end - self.begin, size)

    def aligned(self, size: int) -> "Work":
        """With the first block at a multiple of `size`, a power of two."""
        if size == 1:
            return self
        return replace(self, begin=select(self.end > self.begin, self.begin & -size, self.begin))

    def share_of(self, warpgroup: Int32 | int, count: int, partition: Partition) -> Share:
        """The ranks of `count` warpgroups go round, starting from the lead."""
        rank = warpgroup - self.lead
        return self.share(select(rank < 0, rank + count, rank) if count > 1 else 0, partition)

    def share(self, rank: Int32 | int, partition: Partition) -> Share:
        position = self.position + rank * partition.packing.positions
        used = cutlass.min(self.stop - position, partition.packing.positions)
        band = partition.window.band(position, self.used, self.walked_used)
        return Share(Int32(rank), position, position < self.rows, used, band, *band.reach(used))

    def fills(self, count: int, packing: Packing) -> Boolean:
        """Whether every warpgroup has rows in use. If not, they are not worth keeping in step."""
        return self.position + (count - 1) * packing.positions < self.stop

    def source(self, share: Share, head: Int32) -> Box:
        return Box(self.sequence, self.start + share.position, head, self.start + self.stop)

    def target(self, share: Share) -> Box:
        """Unlike a source it takes in the unused rows, which are to be zeroed."""
        return Box(self.sequence, self.start + share.position, self.head, self.start + self.rows)

    def block(self, column: Int32, head: Int32) -> Box:
        return Box(self.sequence, self.walked_start + column, head, self.walked_start + self.end)

    @property
    def stop(self) -> Int32:
        """The end of the positions that are both in use and this item's."""
        return cutlass.min(self.used, self.rows)


@dataclass(frozen=True)
class Portion(Work):
    """A work item that may walk less than its rows reach."""

    def share(self, rank: Int32 | int, partition: Partition) -> Share:
        share = super().share(rank, partition)
        return replace(
            share, begin=cutlass.max(share.begin, self.begin), end=cutlass.min(share.end, self.end)
        )


@dataclass(frozen=True)
class Dispatcher:
    partition: Partition
    schedule: Schedule
    walked: Spans
    lead: cute.Tensor
    warpgroups: Constexpr[int]

    @staticmethod
    def create(partition: Partition, schedule: Schedule, walked: Spans, warpgroups: int) -> "Dispatcher":
        return Dispatcher(partition, schedule, walked, registers(1, Int32, 0), warpgroups)

    def claim(self) -> Work:
        """Best called once the last item's loads are on their way: any sooner unbalances the SMs."""
        valid, sequence, unit, tile = self.schedule.claim()
        sequence = select(valid, sequence, 0)
        owned, walked = self.schedule.sequences.span(sequence), self.walked.span(sequence)
        end = (tile + 1) * self.partition.order.tile_rows  # which may leave some warpgroups without rows
        owned = owned._replace(rows=cutlass.min(owned.rows, end))
        return self.describe(Assignment(valid, sequence, unit, tile), owned, walked)

    def describe(self, assignment: Assignment, owned: Span, walked: Span) -> Work:
        packing, tile_rows = self.partition.packing, self.partition.order.tile_rows
        valid, sequence, unit, tile = assignment
        head, position = unit * packing.heads, tile * tile_rows
        band = self.partition.window.band(position, owned.used, walked.used)
        return Work(
            select(valid, sequence, -1),
            head,
            divide(head, packing.group)[0],
            position,
            self._take_lead(owned.rows - position),
            *owned,
            walked.start,
            walked.used,
            *band.reach(cutlass.min(owned.used - position, tile_rows)),
        )

    def _take_lead(self, rows: Int32) -> Int32:
        """Warpgroups that one item leaves idle lead the next, so that short sequences run side by side."""
        lead, count = self.lead[0], self.warpgroups
        following = sum(
            (Int32(rank * self.partition.packing.positions < rows) for rank in range(count)), lead
        )
        self.lead[0] = select(following >= count, following - count, following)
        return lead


@jit
def follow(queue: Queue, tasks: Constexpr[list[Callable[[Any], None]]]) -> None:
    """Does the tasks for each work item that the leading warp announces."""
    work = queue.take()
    while work.sequence >= 0:
        for i in cutlass.range_constexpr(len(tasks)):
            tasks[i](work)
        work = queue.take()
