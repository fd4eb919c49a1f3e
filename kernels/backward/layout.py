"""What the roles of a backward sweep share: the call's geometry and the buffers.

A sweep is written once for both directions. Each side of the score matrix has a `score` operand (Q or K)
and a `value` operand (dO or V), and in either direction

    S = owned.score walked.score^T        dP = owned.value walked.value^T        dS = P (dP - delta)

The gradient of owned.score is dS walked.score. If keys are owned, that of V is P walked.value.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from flash3.kernels.backward.handover import LINKS, Place
from flash3.kernels.config import DS_BUFFERS, ROWS, Sweep, Variant
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.relay import Relay
from flash3.kernels.hopper.ring import Queue, Ring, Verdict
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Layout
from flash3.kernels.sequence import RowLayout, RowValues, Sequences, Slots
from flash3.kernels.sparse import record_of
from flash3.kernels.work import Partition


class Geometry(NamedTuple):
    """All that is the same for calls of one shape."""

    q: Layout
    k: Layout
    v: Layout
    out: Layout
    dout: Layout
    dq: Layout
    dk: Layout
    dv: Layout
    lse: RowLayout  # and of dlse and delta
    workspace: Slots  # of one head, in groups of 8 rows
    scale: Float32


class Addresses(NamedTuple):
    q: Int64
    k: Int64
    v: Int64
    out: Int64
    dout: Int64
    dq: Int64
    dk: Int64
    dv: Int64
    lse: Int64
    dlse: Int64  # may be null
    delta: Int64
    residue: Int64  # null without a bias
    workspace: Int64
    cu_seqlens_q: Int64
    cu_seqlens_k: Int64
    seqused_q: Int64
    seqused_k: Int64
    counters: Int64  # of the handover


class Call(NamedTuple):
    geometry: Geometry
    partition: Partition
    at: Addresses
    place: Place

    @property
    def counter(self) -> Int64:
        return self.at.counters + Int64(4 * self.place.number)

    @property
    def deltas(self) -> RowValues:
        return RowValues(self.at.delta, self.geometry.lse, fresh=True)

    def finished(self, sequence: Int32, head_kv: Int32) -> Int64:
        return self.at.counters + 4 * (
            LINKS + Int64(sequence) * Int64(self.geometry.k.heads) + Int64(head_kv)
        )

    @property
    def queries(self) -> Sequences:
        return Sequences(self.partition.batch, self.geometry.q.rows, self.at.cu_seqlens_q, self.at.seqused_q)

    @property
    def keys(self) -> Sequences:
        return Sequences(self.partition.batch, self.geometry.k.rows, self.at.cu_seqlens_k, self.at.seqused_k)


@dataclass(frozen=True)
class Side:
    """A ring whose stages each hold both operands of one side."""

    ring: Ring
    first_score: Tile
    first_value: Tile

    def copy(self, index: Int32 | int) -> "Side":
        return replace(self, ring=self.ring.copy(index))

    @property
    def score(self) -> Tile:
        return self.first_score.nth(self.ring.stage)

    @property
    def value(self) -> Tile:
        return self.first_value.nth(self.ring.stage)


@dataclass(frozen=True)
class Buffers:
    queue: Queue
    verdicts: Queue | None  # for each work item that has keys, whether any of its LSEs needs a residue
    owned: Side
    walked: Side
    statistics: Int32 | None  # of the queries in each walked stage
    outputs: tuple[Tile | None, Tile | None]  # staging for the gradients of owned.score and owned.value
    ds: Tile | None
    added: Ring | None  # says that the consumers have added all of a tile's dQ, even if it has none
    relay: Relay | None  # of a pair

    @staticmethod
    def allocate(variant: Variant, sweep: Sweep) -> "Buffers":
        arena = Arena(sweep.shared_bytes(variant))
        count, rows = sweep.warpgroups, sweep.row_groups * ROWS

        def tiles(wanted: bool, *size: int) -> Tile | None:
            return Tile.allocate(arena, *size) if wanted else None

        dims = variant.dim, variant.dim_v
        owned = [Tile.allocate(arena, sweep.owned_stages, rows, dim) for dim in dims]
        walked = [Tile.allocate(arena, sweep.stages, sweep.block, dim) for dim in dims]
        outputs = (
            tiles(sweep.stage_output, sweep.row_groups, ROWS, variant.dim),
            tiles(sweep.stage_output and sweep.owns_keys, sweep.row_groups, ROWS, variant.dim_v),
        )
        ds = tiles(sweep.shares_dq, DS_BUFFERS, sweep.block, rows)
        statistics = arena.take(sweep.stages * sweep.statistics_bytes) if sweep.owns_keys else None
        followers = 1 + sweep.owns_keys + sweep.shares_dq
        return Buffers(
            Queue.create(arena, record_of(variant.features), readers=4 * count + followers),
            Queue.create(arena, Verdict, readers=4 * count) if sweep.finds_residues(variant) else None,
            Side(
                Ring.create(
                    arena, sweep.owned_stages, 4 * count // sweep.owned_rings, copies=sweep.owned_rings
                ),
                *owned,
            ),
            Side(
                Ring.create(arena, sweep.stages, 4 * count, writers=1 + sweep.owns_keys),
                *walked,
            ),
            statistics,
            outputs,
            ds,
            Ring.create(arena, 1, readers=1, writers=4 * count) if sweep.shares_dq else None,
            Relay.create(arena, sweep.block // 2) if sweep.paired else None,
        )
