"""What the roles of the forward kernel share: the call's arguments, a work item and the buffers."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64

from flash3.kernels.config import ROWS, Tiling, Variant
from flash3.kernels.hopper.dsl import select
from flash3.kernels.hopper.ring import Queue, Ring, TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Layout
from flash3.kernels.mask import Window
from flash3.kernels.schedule import Order
from flash3.kernels.sequence import Packing


class Geometry(NamedTuple):
    """All that is the same for calls of one shape."""

    q: Layout
    k: Layout
    v: Layout
    out: Layout
    batch: Int32
    lse_batch_stride: Int64  # in elements; 0 if q is packed
    packing: Packing
    window: Window
    order: Order
    scale: Float32  # positive, and times log2(e)
    grid: Int32


@dataclass(frozen=True)
class Work:
    """Some positions of a pack of query heads: 64 rows for each consumer warpgroup, or for the first few."""

    sequence: Int32  # negative when no work is left
    head: Int32
    position: Int32
    lead: Int32  # the warpgroup that takes the first rows
    q_start: Int32
    q_rows: Int32
    q_used: Int32
    head_kv: Int32
    k_start: Int32
    k_used: Int32
    key_begin: Int32  # the keys that any of the rows sees
    key_end: Int32

    def position_of(self, warpgroup: Int32 | int, count: int, packing: Packing) -> Int32:
        rank = warpgroup - self.lead
        return self.position + select(rank < 0, rank + count, rank) * packing.positions

    def queries_from(self, position: Int32, limit: Int32) -> Int32:
        """How many of `limit` positions are in use; not positive if none is."""
        return cutlass.min(self.q_used - position, limit)


@dataclass(frozen=True)
class Buffers:
    queue: Queue
    q: TileRing  # one ring for each warpgroup, so that none waits for another to be done with its Q
    k: TileRing
    v: TileRing
    out: Tile | None

    @staticmethod
    def allocate(variant: Variant, tiling: Tiling) -> "Buffers":
        count, stages, keys = tiling.warpgroups, tiling.stages, tiling.block_keys
        q = TileRing.buffers(count * tiling.q_stages, ROWS, variant.dim)
        k = TileRing.buffers(stages, keys, variant.dim)
        v = TileRing.buffers(stages, keys, variant.dim_v)
        out = TileRing.buffers(count, ROWS, variant.dim_v) if tiling.stage_output else None
        return Buffers(
            Queue.create(Work, readers=4 * count + 2),  # the consumers, and the loaders of Q and V
            TileRing(Ring.create(tiling.q_stages, readers=4, copies=count), q),
            TileRing(Ring.create(stages, readers=4 * count), k),
            TileRing(Ring.create(stages, readers=4 * count), v),
            out,
        )
