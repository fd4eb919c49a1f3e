"""Walks only the blocks in which a boolean attn_mask and a block mask leave something to see.

Both are known by cell: 64 queries by 64 keys. A lane looks at the cells of one step, so a ballot lists 32
steps. Every role scans for itself, from the same bytes, so all take the same steps.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.config import CELL, Features
from flash3.kernels.hopper.dsl import divide, jit, ptx, registers, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator
from flash3.kernels.schedule import WARP
from flash3.kernels.terms import Site, Terms, nearest_used
from flash3.kernels.work import Partition, Portion, Work

SOME, ALL = 1, 2  # the bits of a cell's summary: which of its entries are True


@dataclass(frozen=True)
class Pruned(Portion):
    steps: Int32


def record_of(features: Features) -> type[Work]:
    return Pruned if features.sparse else Work


@dataclass(frozen=True)
class Stop:
    """One step of a walk."""

    column: Int32
    head: Int32  # of the queries
    tested: Boolean  # whether a mask hides any of this warpgroup's scores


@dataclass(frozen=True)
class Sparse:
    """Steps are numbered block by block, with the walked heads innermost, and taken from the last."""

    terms: Terms
    partition: Partition
    heads: Int32  # walked heads to an owned one
    cursor: cute.Tensor  # the first step of the window, and bits for its steps: still to take, and tested
    features: Constexpr[Features]
    block: Constexpr[int]
    groups: Constexpr[int]  # of 64 rows, in a tile
    transposed: Constexpr[bool]

    @staticmethod
    def create(
        terms: Terms | None,
        partition: Partition,
        features: Features,
        block: int,
        groups: int,
        heads: Int32 | None = None,
    ) -> "Sparse | None":
        """`heads` is given if rows are keys."""
        if terms is None or not features.sparse:
            return None
        cursor, transposed = registers(3, Int32, 0), heads is not None
        return Sparse(
            terms, partition, heads if transposed else Int32(1), cursor, features, block, groups, transposed
        )

    @jit
    def prune(self, work: Work) -> Pruned:
        steps = Int32(0)
        for first in cutlass.range(0, select(work.sequence < 0, 0, self._count(work)), WARP, unroll=1):
            steps += Int32(cute.arch.popc(self._scan(work, first, Int32(0))[0]))
        return Pruned(**vars(work) | {"end": select(steps > 0, work.end, work.begin)}, steps=steps)

    def start(self, work: Work) -> Int32:
        """Returns the number of steps."""
        assert isinstance(work, Pruned)
        self.cursor[0], self.cursor[1] = self._count(work), 0
        return work.steps

    @jit
    def next(self, work: Work, rank: Int32) -> Stop:
        """To be called once for each of the work's steps."""
        cursor = self.cursor
        while cursor[1] == 0:
            cursor[0] -= WARP
            cursor[1], cursor[2] = self._scan(work, cursor[0], rank)
            cursor[1] |= Int32(cursor[0] <= -WARP)  # ends the search even if the mask has changed meanwhile
        (lane,) = ptx("bfind.u32 $0, $1;", cursor[1], returns=[Int32], pure=True)
        cursor[1] ^= 1 << lane
        return Stop(*self._place(work, cutlass.max(cursor[0] + lane, 0)), (cursor[2] >> lane) & 1 != 0)

    def hide_blocks(self, s: Accumulator, site: Site, column: Int32, hidden: float) -> None:
        """Replaces the cells that the block mask hides."""
        for half in HALVES:
            cells = [nearest_used(column + i, site.columns) for i in range(0, s.columns, CELL)]
            kept = [
                self._block(site.sequence, site.heads[0], site.rows[half], x, Boolean(True)) for x in cells
            ]
            s.set_row(half, [select(kept[4 * i // CELL], x, hidden) for i, x in enumerate(s.row(half))])

    def _count(self, work: Work) -> Int32:
        return work.blocks(self.block) * self.heads

    def _place(self, work: Work, step: Int32) -> tuple[Int32, Int32]:
        if not self.transposed:
            return work.begin + step * self.block, work.head
        block, head = divide(step, self.heads)
        return work.begin + block * self.block, work.head_kv * self.heads + head

    def _scan(self, work: Work, first: Int32, rank: Int32) -> tuple[Int32, Int32]:
        step = first + cute.arch.lane_idx()
        column, head = self._place(work, cutlass.max(step, 0))
        live, tested = Boolean(False), Boolean(False)
        for group in range(self.groups):
            row = work.position + group * self.partition.packing.positions
            for i in range(0, self.block, CELL):
                inside = (step >= 0) & (row < work.stop) & (column + i < work.end)
                state = self._state(work.sequence, head, row, column + i, inside)
                live, tested = live | (state != 0), tested | ((rank == group) & (state & ALL == 0))
        return Int32(cute.arch.vote_ballot_sync(live)), Int32(cute.arch.vote_ballot_sync(tested))

    def _state(self, sequence: Int32, head: Int32, row: Int32, column: Int32, inside: Boolean) -> Int32:
        state = select(inside, SOME | ALL, 0)
        if self.features.mask == "bool":
            offset = self.terms.settings.summary.offset(sequence, head, *self._cell(row, column))
            state = _load_byte(self.terms.at.summary + offset, inside)
        return (
            select(self._block(sequence, head, row, column, inside), state, 0)
            if self.features.blocks
            else state
        )

    def _block(self, sequence: Int32, head: Int32, row: Int32, column: Int32, inside: Boolean) -> Boolean:
        place = (i >> self.terms.settings.block_shift for i in self._cell(row, column))
        return (
            _load_byte(
                self.terms.at.blocks + self.terms.settings.blocks.offset(sequence, head, *place), inside
            )
            != 0
        )

    def _cell(self, row: Int32, column: Int32) -> list[Int32]:
        return [divide(i, CELL)[0] for i in ((column, row) if self.transposed else (row, column))]


def _load_byte(address: Int64, wanted: Boolean) -> Int32:
    return ptx("@$2 ld.global.u8 $0, [$1];", address, wanted, updates=[Int32(0)])[0]
