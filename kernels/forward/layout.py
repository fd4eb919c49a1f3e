"""What the roles of the forward kernel share: the call's geometry and the buffers."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from flash3.kernels.config import ONES, ROWS, SCALE_BYTES, STEP, Tiling, Variant
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.ring import Queue, Ring, TileRing
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Layout
from flash3.kernels.schedule import WARP
from flash3.kernels.sequence import Packing, RowLayout, Slots
from flash3.kernels.work import Partition, Work

WORD_OF_ONES = {"e4m3": 0x38383838, "f16": 0x3C003C00, "bf16": 0x3F803F80}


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
    ones: Tile | None  # which multiply P, to sum its rows
    out: Tile | None
    scales: Int32 | None  # of each stage of 8-bit K

    @staticmethod
    def allocate(
        arena: Arena, variant: Variant, tiling: Tiling, record: type = Work, followers: int = 2
    ) -> "Buffers":
        """`followers` counts the warps that read the queue and are not consumers."""
        count, groups, stages = tiling.warpgroups, tiling.row_groups(variant), tiling.stages
        q = Tile.allocate(arena, groups * tiling.q_stages, tiling.rows, variant.q_columns)
        k, v = (Tile.allocate(arena, stages, *shape) for shape in tiling.kv_tiles(variant))
        ones = Tile.allocate(arena, 1, STEP, ONES) if tiling.sums_beside_v(variant) else None
        out = (
            Tile.allocate(arena, count, ROWS, tiling.staged_columns(variant)) if tiling.stage_output else None
        )
        writers = 4 if tiling.widens(variant) else 1
        lanes = WARP if variant.cache and not tiling.widens(variant) else 1
        readers = 4 * count + tiling.traced  # a trace has a warp that watches the loads
        return Buffers(
            Queue.create(arena, record, readers + followers),
            TileRing(Ring.create(arena, tiling.q_stages, readers=4 * count // groups, copies=groups), q),
            TileRing(Ring.create(arena, stages, readers, writers, lanes=lanes), k),
            TileRing(Ring.create(arena, stages, readers, writers, lanes=lanes), v),
            ones,
            out,
            arena.take(stages * SCALE_BYTES) if variant.format else None,
        )

    def fill_ones(self, variant: Variant) -> None:
        for stage in range(self.v.ring.stages if variant.format else 0):
            self.v.first.nth(stage).from_row(variant.dim_v).fill(
                ONES, WORD_OF_ONES["e4m3"], when=Boolean(True)
            )
        if self.ones:
            self.ones.fill(STEP, WORD_OF_ONES[variant.dtype], when=Boolean(True))

    def clear_idle_rows(self, variant: Variant, tiling: Tiling, packing: Packing) -> None:
        """Heads that do not divide 64 leave rows of Q that no load fills. Junk there alarms the softmax."""
        idle = (packing.rows < tiling.rows) | variant.e4m3_queries
        self.q.first.clear(tiling.row_groups(variant) * tiling.q_stages, when=idle)
