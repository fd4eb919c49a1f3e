"""Folds a causal triangle of work into a rectangle, so that a head's CTAs keep in step and share L2.

One ticket is worth two tiles of keys: a long one, and then the short one that makes up the same total. The
long ones walk down together from the last query. As each ends its short one starts, walking up, just where
the other short ones have got to.
"""

from dataclasses import dataclass, field

from cutlass import Boolean, Int32, cute

from flash3.kernels.backward.layout import Call
from flash3.kernels.hopper.dsl import ceil_div, divide, jit, registers, select
from flash3.kernels.schedule import Schedule
from flash3.kernels.work import Work


@dataclass(frozen=True)
class Folding(Schedule):
    owed: cute.Tensor = field(default_factory=lambda: registers(1, Int32, 0))  # a short tile's ticket, or 0

    @jit
    def draw(self) -> Int32:
        ticket = self.owed[0]
        self.owed[0] = 0
        if ticket == 0:
            ticket = Schedule.draw(self)
            if self.order.folded != 0:
                ticket = self._unfold(ticket)
        return ticket

    def _unfold(self, pair: Int32) -> Int32:
        """If a unit's tiles are odd in number, its longest goes alone."""
        tiles = ceil_div(self.sequences.extent, self.order.tile_rows)
        pairs = ceil_div(tiles, 2)
        unit, long = divide(pair, pairs)
        short = 2 * pairs - 1 - long
        self.owed[0] = select(short < tiles, unit * tiles + short, 0)
        return unit * tiles + long


def walks_up(call: Call, work: Work) -> Boolean:
    return (call.partition.order.folded != 0) & (2 * work.position >= call.keys.extent)
