"""How a block of keys or values, or a tile of queries, gets into its ring."""

from dataclasses import dataclass
from typing import Protocol

from cutlass import Constexpr, Int32

from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tma import Box, Tma
from flash3.kernels.quant.format import KEY_BLOCK
from flash3.kernels.quant.scales import Scales
from flash3.kernels.sequence import Slots
from flash3.kernels.trace import Tracer
from flash3.kernels.trace_format import Phase
from flash3.kernels.work import Work


class Blocks(Protocol):
    def load(self, work: Work, key: Int32) -> None:
        """Fills the next stage from this key on, with zeros past the work's last."""


class Queries(Protocol):
    def load(self, tiles: TileRing, box: Box) -> None: ...


@dataclass(frozen=True)
class Rows:
    tma: Tma
    tiles: TileRing

    def load(self, work: Work, key: Int32) -> None:
        self.tma.load(self.tiles, work.block(key, work.head_kv))


@dataclass(frozen=True)
class ScaledKeys(Rows):
    """8-bit keys, which bring their block's scales along."""

    slots: Slots
    scales: Scales

    def load(self, work: Work, key: Int32) -> None:
        self.tma.fill(self.tiles.acquire(), work.block(key, work.head_kv), self.tiles.ring)
        self.scales.fill(_slot(self.slots, work, key), work.head_kv)
        self.tiles.ring.publish()


@dataclass(frozen=True)
class TransposedValues(Rows):
    """8-bit values, which the quantiser stores block by block."""

    slots: Slots

    def load(self, work: Work, key: Int32) -> None:
        box = Box(_slot(self.slots, work, key), Int32(0), work.head_kv, self.tma.layout.rows)
        self.tma.load(self.tiles, box)


@dataclass(frozen=True)
class Marked:
    """Any source, with each load's start in the trace."""

    source: Blocks
    tracer: Tracer
    phase: Constexpr[Phase]

    def load(self, work: Work, key: Int32) -> None:
        self.source.load(work, key)
        self.tracer.mark(self.phase)


def _slot(slots: Slots, work: Work, key: Int32) -> Int32:
    return slots.first(work.sequence, work.walked_start + key, KEY_BLOCK)
