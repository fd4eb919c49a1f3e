"""Hands tiles to the CTAs of a persistent grid, in an order that balances them and keeps operands in L2.

A unit is what one tile spans across: a pack of heads of one sequence. A run is a stretch of units with
equally many tiles: a whole padded batch, or one sequence of a packed one. A run goes out unit by unit,
longest tile first, so that the CTAs at work share few units. Only in its tail are units interleaved, so
that the run ends on short tiles alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.hopper.dsl import ceil_div, divide, global_array, jit, registers, select
from flash3.kernels.sequence import Sequences

WARP = 32

Sizes = Callable[[Int32], list[Int32]]  # what a sequence adds to each total, tickets first


class Order(NamedTuple):
    units: Int32  # of one sequence
    tile_rows: Int32
    convoy: Int32  # tiles of one unit that stay together in the tail
    tail_tiles: Int32  # more balance better, but spread over more units than L2 may hold


class Assignment(NamedTuple):
    valid: Boolean
    sequence: Int32
    unit: Int32
    tile: Int32


@dataclass(frozen=True)
class Tally:
    """Running totals over a batch's sequences, of tickets and of whatever else a schedule counts.

    Tickets only grow, so the batch is searched through a window that slides forward: a sequence to a lane.
    """

    first: cute.Tensor  # the window's first sequence
    begin: cute.Tensor  # the totals before this lane's sequence
    end: cute.Tensor  # and with it

    @staticmethod
    def create(totals: int) -> "Tally":
        return Tally(registers(1, Int32, -WARP), registers(totals, Int32, 0), registers(totals, Int32, 0))

    @jit
    def find(self, ticket: Int32, count: Int32, sizes: Constexpr[Sizes]) -> tuple[Int32, list[Int32], Int32]:
        """The ticket's sequence, the totals before it, and the end of its tickets, or of all if none has it."""
        while (ticket >= _of_lane(self.end, WARP - 1)[0]) & (self.first[0] + WARP < count):
            self._slide(count, sizes)
        lane = cutlass.min(Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ticket >= self.end[0]))), WARP - 1)
        return self.first[0] + lane, _of_lane(self.begin, lane), _of_lane(self.end, lane)[0]

    @jit
    def _slide(self, count: Int32, sizes: Constexpr[Sizes]) -> None:
        passed, lane = _of_lane(self.end, WARP - 1), cute.arch.lane_idx()
        self.first[0] += WARP
        self.end.fill(0)
        if self.first[0] + lane < count:
            _assign(self.end, sizes(self.first[0] + lane))
        for i in cutlass.range_constexpr(len(passed)):
            own = total = self.end[i]
            for step in cutlass.range_constexpr(5):
                below = cute.arch.shuffle_sync_up(total, 1 << step, mask_and_clamp=0)
                total += select(lane >= 1 << step, below, 0)
            self.begin[i], self.end[i] = passed[i] + total - own, passed[i] + total


def _of_lane(values: cute.Tensor, lane: Int32 | int) -> list[Int32]:
    return [cute.arch.shuffle_sync(values[i], lane) for i in range(cute.size(values))]


def _assign(tensor: cute.Tensor, values: list[Int32]) -> None:
    for i, value in enumerate(values):
        tensor[i] = value


@dataclass(frozen=True)
class Schedule:
    """One warp of each CTA runs this. Tickets come from a counter that is zero between launches."""

    order: Order
    sequences: Sequences
    counter: Int64
    tally: Tally
    # Under a causal mask the longest tile of keys is the first, and of queries the last.
    ascending: Constexpr[bool]

    @staticmethod
    def create(order: Order, sequences: Sequences, counter: Int64, ascending: bool = False) -> "Schedule":
        return Schedule(order, sequences, counter, Tally.create(1), ascending)

    @jit
    def claim(self) -> Assignment:
        """The next tile. Each CTA must claim until the result is not valid, and no further."""
        ticket = self.draw()
        first, units = Int32(0), self.order.units
        begin, end = Int32(0), Int32(0)
        if self.sequences.packed:
            first, before, end = self.tally.find(ticket, self.sequences.count, self._tickets)
            begin = before[0]
        else:
            units = units * self.sequences.batch
            end = units * ceil_div(self.sequences.extent, self.order.tile_rows)
        unit, tile = Int32(0), Int32(0)
        if ticket < end:
            unit, tile = self.place(end - 1 - ticket, units, divide(end - begin, units)[0])
        self.reset(ticket, end)
        sequence, unit = divide(unit, self.order.units)
        return Assignment(ticket < end, first + sequence, unit, tile)

    @jit
    def draw(self) -> Int32:
        ticket = Int32(0)
        if cute.arch.lane_idx() == 0:
            ticket = cute.arch.atomic_add(global_array(self.counter, Int32).iterator, Int32(1))
        return cute.arch.shuffle_sync(ticket, 0)

    @jit
    def reset(self, ticket: Int32, end: Int32) -> None:
        """Zeroes the counter if this ticket was the launch's last: each CTA gets one past the end."""
        if (ticket >= end) & (ticket == end + cute.arch.grid_dim()[0] - 1):
            global_array(self.counter, Int32)[0] = 0

    def place(self, remaining: Int32, units: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        """The unit and the tile that are `remaining` tickets from the run's end."""
        tail_units = cutlass.min(ceil_div(self.order.tail_tiles, tiles), units)
        in_tail = remaining < tail_units * tiles
        convoy = select(in_tail, self.order.convoy, tiles)
        passed = select(in_tail, divide(remaining, convoy * tail_units)[0] * convoy, 0)
        unit, tile = divide(remaining - passed * tail_units, cutlass.min(convoy, tiles - passed))
        tile += passed
        return units - 1 - unit, tiles - 1 - tile if self.ascending else tile

    def _tickets(self, sequence: Int32) -> list[Int32]:
        return [ceil_div(self.sequences.span(sequence).rows, self.order.tile_rows) * self.order.units]
