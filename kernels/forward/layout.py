"""What the roles of the forward kernel share: the call's geometry and the buffers."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32

from flash3.kernels.config import ROWS, SCALE_BYTES, Tiling, Variant
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.ring import Queue, Ring, TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Layout
from flash3.kernels.sequence import RowLayout, Slots
from flash3.kernels.work import Partition, Work


class Geometry(NamedTuple):
    """All that is the same for calls of one shape."""

    q: Layout
    k: Layout
    v: Layout
    out: Layout
    lse: RowLayout
    partition: Partition
    slots: Slots  # of the blocks of 8-bit V and their scales
    scale: Float32  # positive, unless in 8 bits


@dataclass(frozen=True)
class Buffers:
    queue: Queue
    q: TileRing  # one ring for each warpgroup, so that none waits for another to be done with its Q
    k: TileRing
    v: TileRing
    out: Tile | None
    scales: Int32 | None  # of each stage of 8-bit K

    @staticmethod
    def allocate(variant: Variant, tiling: Tiling) -> "Buffers":
        arena = Arena(tiling.shared_bytes(variant))
        count, stages, keys = tiling.warpgroups, tiling.stages, tiling.block_keys
        q = Tile.allocate(arena, count * tiling.q_stages, ROWS, variant.qk_columns)
        k = Tile.allocate(arena, stages, keys, variant.qk_columns)
        v = Tile.allocate(arena, stages, *variant.v_tile(keys))
        out = Tile.allocate(arena, count, ROWS, variant.dim_v) if tiling.stage_output else None
        return Buffers(
            Queue.create(arena, Work, readers=4 * count + 2),  # the consumers, and the loaders of Q and V
            TileRing(Ring.create(arena, tiling.q_stages, readers=4, copies=count), q),
            TileRing(Ring.create(arena, stages, readers=4 * count), k),
            TileRing(Ring.create(arena, stages, readers=4 * count), v),
            out,
            arena.take(stages * SCALE_BYTES) if variant.format else None,
        )
