"""Hands tiles to the CTAs of a persistent grid, in an order that balances them and keeps operands in L2.

A unit is what one tile spans across: a pack of heads of one sequence. A run is a stretch of units with
equally many tiles: a whole padded batch, or one sequence of a packed one. A run goes out unit by unit,
longest tile first, so that the CTAs at work share few units. Only in its tail are units interleaved, so
that the run ends on short tiles alone.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.hopper.dsl import ceil_div, divide, global_array, jit, registers, select
from flash3.kernels.sequence import MARGINS, Sequences

WARP = 32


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
class Schedule:
    """One warp of each CTA runs this. Tickets come from a counter that is zero between launches."""

    order: Order
    sequences: Sequences
    counter: Int64
    # Tickets only grow, so a packed batch is searched through a window that slides forward: 32
    # sequences, one to a lane. These are the window's first sequence, and each lane's range of tickets.
    window: cute.Tensor
    begin: cute.Tensor
    end: cute.Tensor
    # Under a causal mask the longest tile of keys is the first, and of queries the last.
    ascending: Constexpr[bool]

    @staticmethod
    def create(order: Order, sequences: Sequences, counter: Int64, ascending: bool = False) -> "Schedule":
        window, begin, end = (registers(1, Int32, value) for value in (-WARP, 0, 0))
        return Schedule(order, sequences, counter, window, begin, end, ascending)

    @jit
    def claim(self) -> Assignment:
        """The next tile. Each CTA must claim until the result is not valid, and no further."""
        ticket = self._draw()
        first, units = Int32(0), self.order.units
        begin, end = Int32(0), Int32(0)
        if self.sequences.packed:
            first, begin, end = self._search(ticket)
        else:
            units = units * self.sequences.batch
            end = units * ceil_div(self.sequences.extent, self.order.tile_rows)
        unit, tile = Int32(0), Int32(0)
        if ticket < end:
            unit, tile = self._place(end - 1 - ticket, units, divide(end - begin, units)[0])
        elif ticket == end + cute.arch.grid_dim()[0] - 1:  # the launch's last draw
            global_array(self.counter, Int32)[0] = 0
        sequence, unit = divide(unit, self.order.units)
        return Assignment(ticket < end, first + sequence, unit, tile)

    @jit
    def _draw(self) -> Int32:
        ticket = Int32(0)
        if cute.arch.lane_idx() == 0:
            ticket = cute.arch.atomic_add(global_array(self.counter, Int32).iterator, Int32(1))
        return cute.arch.shuffle_sync(ticket, 0)

    def _place(self, remaining: Int32, units: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        """The unit and the tile that are `remaining` tickets from the run's end."""
        tail_units = cutlass.min(ceil_div(self.order.tail_tiles, tiles), units)
        in_tail = remaining < tail_units * tiles
        convoy = select(in_tail, self.order.convoy, tiles)
        passed = select(in_tail, divide(remaining, convoy * tail_units)[0] * convoy, 0)
        unit, tile = divide(remaining - passed * tail_units, cutlass.min(convoy, tiles - passed))
        tile += passed
        return units - 1 - unit, tiles - 1 - tile if self.ascending else tile

    @jit
    def _search(self, ticket: Int32) -> tuple[Int32, Int32, Int32]:
        """The ticket's sequence and that sequence's range of tickets; past the last, `end` is the total."""
        count = self.sequences.batch + MARGINS
        passed = cute.arch.shuffle_sync(self.end[0], WARP - 1)
        while (ticket >= passed) & (self.window[0] + WARP < count):
            self._slide(passed)
            passed = cute.arch.shuffle_sync(self.end[0], WARP - 1)
        lane = cutlass.min(Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ticket >= self.end[0]))), WARP - 1)
        begin, end = cute.arch.shuffle_sync(self.begin[0], lane), cute.arch.shuffle_sync(self.end[0], lane)
        return self.window[0] + lane, begin, end

    @jit
    def _slide(self, passed: Int32) -> None:
        lane = cute.arch.lane_idx()
        self.window[0] += WARP
        tickets = Int32(0)
        if self.window[0] + lane < self.sequences.batch + MARGINS:
            rows = self.sequences.span(self.window[0] + lane).rows
            tickets = ceil_div(rows, self.order.tile_rows) * self.order.units
        total = tickets
        for step in cutlass.range_constexpr(5):
            total += select(
                lane >= 1 << step, cute.arch.shuffle_sync_up(total, 1 << step, mask_and_clamp=0), 0
            )
        self.begin[0], self.end[0] = passed + total - tickets, passed + total
