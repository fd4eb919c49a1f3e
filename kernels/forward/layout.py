"""What the roles of the forward kernel share: the call's geometry and the buffers."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32

from flash3.kernels.config import ROWS, Tiling, Variant
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.ring import Queue, Ring, TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Layout
from flash3.kernels.sequence import RowLayout
from flash3.kernels.work import Partition, Work


class Geometry(NamedTuple):
    """All that is the same for calls of one shape."""

    q: Layout
    k: Layout
    v: Layout
    out: Layout
    lse: RowLayout
    partition: Partition
    scale: Float32  # positive


@dataclass(frozen=True)
class Buffers:
    queue: Queue
    q: TileRing  # one ring for each warpgroup, so that none waits for another to be done with its Q
    k: TileRing
    v: TileRing
    out: Tile | None

    @staticmethod
    def allocate(variant: Variant, tiling: Tiling) -> "Buffers":
        arena = Arena(tiling.shared_bytes(variant))
        count, stages, keys = tiling.warpgroups, tiling.stages, tiling.block_keys
        q = Tile.allocate(arena, count * tiling.q_stages, ROWS, variant.dim)
        k = Tile.allocate(arena, stages, keys, variant.dim)
        v = Tile.allocate(arena, stages, keys, variant.dim_v)
        out = Tile.allocate(arena, count, ROWS, variant.dim_v) if tiling.stage_output else None
        return Buffers(
            Queue.create(arena, Work, readers=4 * count + 2),  # the consumers, and the loaders of Q and V
            TileRing(Ring.create(arena, tiling.q_stages, readers=4, copies=count), q),
            TileRing(Ring.create(arena, stages, readers=4 * count), k),
            TileRing(Ring.create(arena, stages, readers=4 * count), v),
            out,
        )
