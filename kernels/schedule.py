"""Hands tiles to the CTAs of a persistent grid, in an order that balances them and keeps operands in L2.

A unit is what one tile spans across: a pack of heads of one sequence. A run is a stretch of units with
equally many tiles: a whole padded batch, or one sequence of a packed one. A run goes out unit by unit,
longest tile first, so that the CTAs at work share few units. Only in its tail are units interleaved, so
that the run ends on short tiles alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.config import DRAWN, FIRST_DEALT
from flash3.kernels.hopper.dsl import ceil_div, divide, global_array, jit, registers, select
from flash3.kernels.sequence import Sequences

WARP = 32
NO_TICKET = 2**31 - 1
MOST_TICKETS = 2**30 - 1  # totals stop here, which only sequences that overlap can reach

# What a sequence adds to each total, tickets first, and a note that is kept for it.
Sizes = Callable[[Int32], tuple[list[Int32], Int32]]


class Order(NamedTuple):
    units: Int32  # of one sequence
    tile_rows: Int32
    convoy: Int32  # tiles of one unit that stay together in the tail
    tail_tiles: Int32  # more balance better, but spread over more units than L2 may hold
    across: Int32  # whether a padded batch goes out a head at a time, which keeps that head's bias in L2
    backwards: Int32  # whether a run's units go out last first, to meet what the launch before left in L2
    dealing: Int32  # DRAWN, FIRST_DEALT or ALL_DEALT
    folded: Int32  # whether a ticket is worth two tiles: see backward/fold.py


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
    totals: cute.Tensor  # up to and with this lane's sequence
    note: cute.Tensor  # on this lane's sequence

    @staticmethod
    def create(totals: int) -> "Tally":
        return Tally(registers(1, Int32, -WARP), registers(totals, Int32, 0), registers(1, Int32, 0))

    def rewind(self) -> None:
        self.first[0] = -WARP
        self.totals.fill(0)

    @jit
    def find(self, ticket: Int32, count: Int32, sizes: Constexpr[Sizes]) -> tuple[Int32, list[Int32], Int32]:
        """The ticket's sequence, the totals at its end, and its note. Past the last, the grand totals."""
        while cute.arch.vote_all_sync((ticket >= self.totals[0]) & (self.first[0] + WARP < count)):
            self._slide(count, sizes)
        passed = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ticket >= self.totals[0])))
        lane = cutlass.min(passed, WARP - 1)
        return self.first[0] + lane, _of_lane(self.totals, lane), _of_lane(self.note, lane)[0]

    def _slide(self, count: Int32, sizes: Sizes) -> None:
        passed, lane = _of_lane(self.totals, WARP - 1), cute.arch.lane_idx()
        self.first[0] += WARP
        amounts, self.note[0] = sizes(cutlass.min(self.first[0] + lane, count - 1))
        for i, amount in enumerate(amounts):
            total = select(self.first[0] + lane < count, amount, 0)
            for distance in (1, 2, 4, 8, 16):
                before = cute.arch.shuffle_sync_up(total, distance, mask_and_clamp=0)
                total = cutlass.min(total + select(lane >= distance, before, 0), MOST_TICKETS)
            self.totals[i] = cutlass.min(passed[i] + total, MOST_TICKETS)


def _of_lane(values: cute.Tensor, lane: Int32 | int) -> list[Int32]:
    return [cute.arch.shuffle_sync(values[i], lane) for i in range(cute.size(values))]


@dataclass(frozen=True)
class Schedule:
    """One warp of each CTA runs this. Tickets that are not dealt come from a counter, which starts at
    zero. Dealing saves a CTA a trip to L2, but one that starts late then holds work up."""

    order: Order
    sequences: Sequences
    counter: Int64
    tally: Tally
    # Under a causal mask the longest tile of keys is the first, and of queries the last.
    ascending: Constexpr[bool]
    resets: Constexpr[bool] = False  # the counter, for a later launch. A backward pass brings its own
    claims: cute.Tensor = field(default_factory=lambda: registers(1, Int32, 0))

    @classmethod
    def create(
        cls, order: Order, sequences: Sequences, counter: Int64, ascending: bool = False, resets: bool = False
    ) -> "Schedule":
        return cls(order, sequences, counter, Tally.create(1), ascending, resets)

    @jit
    def claim(self) -> Assignment:
        """The next tile. Each CTA must claim until the result is not valid, and no further."""
        ticket = self.draw()
        first, units = Int32(0), self.order.units
        tiles, end = Int32(0), Int32(0)
        if self.sequences.packed:
            first, totals, tiles = self.tally.find(ticket, self.sequences.count, self._tickets)
            end = totals[0]
        else:
            units, tiles = units * self.sequences.batch, ceil_div(self.sequences.extent, self.order.tile_rows)
            end = units * tiles
        unit, tile = Int32(0), Int32(0)
        if ticket < end:
            unit, tile = self.place(end - 1 - ticket, units, tiles)
        if cutlass.const_expr(self.resets):
            self.reset(ticket, end)
        unit = select((self.order.backwards != 0) & (ticket < end), units - 1 - unit, unit)
        across = self.order.across != 0
        outer, inner = divide(unit, select(across, self.sequences.batch, self.order.units))
        sequence, unit = select(across, inner, outer), select(across, outer, inner)
        return Assignment(ticket < end, first + sequence, unit, tile)

    @jit
    def draw(self) -> Int32:
        dealing, first = self.order.dealing, self.claims[0] == 0
        ticket = select(first, cute.arch.block_idx()[0], NO_TICKET)
        if (dealing == DRAWN) | ((dealing == FIRST_DEALT) & ~first):
            ticket = self.count_off() + select(dealing == DRAWN, 0, cute.arch.grid_dim()[0])
        self.claims[0] = 1
        return ticket

    @jit
    def count_off(self) -> Int32:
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

    def _tickets(self, sequence: Int32) -> tuple[list[Int32], Int32]:
        tiles = ceil_div(self.sequences.span(sequence).rows, self.order.tile_rows)
        return [tiles * self.order.units], tiles


@dataclass(frozen=True)
class OneUnit(Schedule):
    """As in the first FlashAttention: the grid has a CTA for each unit, which takes all of its tiles."""

    def claim(self) -> Assignment:
        (sequence, unit), tile = divide(cute.arch.block_idx()[0], self.order.units), self.claims[0]
        self.claims[0] += 1
        return Assignment(
            tile * self.order.tile_rows < self.sequences.span(sequence).rows, sequence, unit, tile
        )
