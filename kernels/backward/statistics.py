"""What the backward pass needs of each query: its LSE, and delta = dO . O - dLSE.

A sweep that owns queries computes delta, keeps both in registers and leaves delta in global memory. Where
there is no such sweep, the opening bookend does. A sweep that walks queries has a producer warp wait for each
block's deltas, and bring both to shared memory.
"""

import math
import operator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.backward.handover import acquire, settled
from flash3.kernels.backward.layout import Call
from flash3.kernels.backward.residue import is_huge, residue_of
from flash3.kernels.config import OFFSET_BYTES, Sweep
from flash3.kernels.hopper.dsl import load_shared, registers, select, store_shared
from flash3.kernels.hopper.fragment import HALVES, fold, own_column, row_dots
from flash3.kernels.hopper.gemm import offset_row
from flash3.kernels.hopper.ring import Ring
from flash3.kernels.hopper.tma import Box
from flash3.kernels.sequence import OwnRows, RowValues
from flash3.kernels.softmax import LOG2E

LSE, OFFSET, DELTA = FIELDS = range(3)


class Query(NamedTuple):
    lse: Float32
    delta: Float32
    residue: Float32  # log2 of a factor that rounding took from a huge LSE
    present: Boolean


def _fields(queries: list[Query]) -> tuple[list[list[Float32]], Int32]:
    """The FIELDS of each query, and whether the warp holds an LSE past FUSED_LIMIT.

    If it does, all of its LSEs are subtracted apart, and the offset is only the residue. A query that is
    absent or sees no key gets P = dS = 0.
    """
    live = [query.present & (query.lse != -math.inf) for query in queries]
    huge = cute.arch.vote_any_sync(fold([x.present & is_huge(x.lse) for x in queries], operator.or_))
    fields = []
    for alive, (lse, delta, residue, _) in zip(live, queries, strict=True):
        lse = select(alive, lse, math.inf)
        fields.append([lse, select(huge, residue, lse * LOG2E), select(alive, delta, 0.0)])
    return fields, Int32(huge)


@dataclass(frozen=True)
class RowStatistics:
    """Of this thread's two rows."""

    call: Call
    rows: OwnRows
    out: tuple[cute.Tensor, ...]  # this thread's quarter of each row of O
    lse: cute.Tensor
    dlse: cute.Tensor
    fields: cute.Tensor
    huge: cute.Tensor
    dtype: Constexpr[str]
    dim_v: Constexpr[int]

    @staticmethod
    def create(call: Call, rows: OwnRows, dtype: str, dim_v: int) -> "RowStatistics":
        out = tuple(registers(4 * math.ceil(dim_v / 32), Int32, 0) for _ in HALVES)
        lse, dlse, fields = (registers(2 * count, Float32, 0) for count in (1, 1, len(FIELDS)))
        return RowStatistics(call, rows, out, lse, dlse, fields, registers(1, Int32, 0), dtype, dim_v)

    def request(self, box: Box) -> None:
        """Starts the loads from global memory, which only `compute` waits for."""
        geometry, at = self.call.geometry, self.call.at
        for half in HALVES:
            row, inside = self.rows.at(box, half), self.rows.inside(box, half)
            self.lse[half] = RowValues(at.lse, geometry.lse).read(row, inside)
            self.dlse[half] = RowValues(at.dlse, geometry.lse).read(row, inside)
        for half in HALVES:
            for i, word in enumerate(self.rows.read(at.out, geometry.out, box, half, self.dim_v)):
                self.out[half][i] = word

    def compute(self, box: Box, dout: list[list[Int32]]) -> None:
        """`dout` is this thread's two rows, as OwnRows.read would give them."""
        out, queries = [[row[i] for i in range(cute.size(row))] for row in self.out], []
        for half, dot in enumerate(row_dots(dout, out, self.dtype)):
            delta, inside = dot - self.dlse[half], self.rows.inside(box, half)
            self.call.deltas.write(self.rows.at(box, half), delta, inside)
            queries.append(Query(self.lse[half], delta, Float32(0.0), inside))
        fields, self.huge[0] = _fields(queries)
        for half, field in product(HALVES, FIELDS):
            self.fields[2 * field + half] = fields[half][field]

    def skip(self, box: Box) -> None:
        """These rows see no key, but a tile of keys may walk them all the same, and wait for their delta."""
        for half in HALVES:
            self.call.deltas.write(self.rows.at(box, half), Float32(0.0), self.rows.inside(box, half))

    def correct(self, box: Box, weights: cute.Tensor) -> None:
        """Takes this thread's share of each row's recomputed weights. Residues in memory start as zeros."""
        residues = RowValues(self.call.at.residue, self.call.geometry.lse)
        for half in HALVES:
            residue = residue_of(weights[half], self.fields[2 * LSE + half])
            residues.write(self.rows.at(box, half), residue, self.rows.inside(box, half))
            self.fields[2 * OFFSET + half] += residue

    def any_huge(self) -> Boolean:
        return self.huge[0] != 0

    def table(self, first: Int32) -> None:
        """A thread has its deltas at hand."""

    def spread(self, field: int, first: Int32, width: int) -> list[Float32]:
        """The field for each of this thread's values in an Accumulator."""
        upper, lower = self.fields[2 * field], self.fields[2 * field + 1]
        return [upper, upper, lower, lower] * (width // 8)


@dataclass(frozen=True)
class ColumnStatistics:
    """Of the walked ring's current stage: an array for each field, then a word: whether any LSE is huge."""

    call: Call
    ring: Ring
    address: Int32
    sweep: Constexpr[Sweep]
    has_residues: Constexpr[bool]

    def fetch(self, box: Box) -> None:
        """A producer warp fills the next stage."""
        lane, block = cute.arch.lane_idx(), self.sweep.block
        columns = [cutlass.min(lane + first, block - 1) for first in range(0, block, 32)]
        rows = [box._replace(row=box.row + column) for column in columns]
        queries = [self._read(row) for row in rows]
        queries = [
            query._replace(delta=settled(self.call.deltas.locate(row), query.delta))
            for row, query in zip(rows, queries, strict=True)
        ]
        if self.sweep.shares_dq:  # a row's delta also says that its workspace has been zeroed
            acquire()
        fields, huge = _fields(queries)
        self.ring.acquire()
        for (column, values), field in product(zip(columns, fields, strict=True), FIELDS):
            words = offset_row(values[field]) if self._in_table(field) else [values[field]]
            store_shared(self._locate(field, column), words)
        store_shared(self._flag, [huge])
        if self.sweep.tensor_deltas:
            cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        self.ring.publish()

    def any_huge(self) -> Boolean:
        return load_shared(self._flag, [Int32])[0] != 0

    def table(self, first: Int32) -> Int32 | None:
        """Of the deltas from column `first` on, if the tensor cores are to subtract them."""
        return self._locate(DELTA, first) if self.sweep.tensor_deltas else None

    def spread(self, field: int, first: Int32, width: int) -> list[Float32]:
        """The field for each of this thread's values in an Accumulator that starts at column `first`."""
        if self._in_table(field):  # nothing is left to subtract
            return [Float32(0.0)] * (width // 2)
        address = self._locate(field, first + own_column())
        return [x for i in range(0, width, 8) for x in 2 * load_shared(address + 4 * i, [Float32] * 2)]

    def _read(self, row: Box) -> Query:
        at, layout, inside, zero = self.call.at, self.call.geometry.lse, row.row < row.end, Float32(0.0)
        return Query(
            RowValues(at.lse, layout).read(row, inside),
            self.call.deltas.read(row, inside),
            RowValues(at.residue, layout).read(row, inside) if self.has_residues else zero,
            inside,
        )

    def _locate(self, field: int, column: Int32 | int) -> Int32:
        stage = self.address + self.ring.stage * self.sweep.statistics_bytes
        return stage + 4 * field * self.sweep.block + (OFFSET_BYTES if self._in_table(field) else 4) * column

    def _in_table(self, field: int) -> bool:
        return field == DELTA and self.sweep.tensor_deltas

    @property
    def _flag(self) -> Int32:
        return self._locate(DELTA, self.sweep.block)


Statistics = RowStatistics | ColumnStatistics
