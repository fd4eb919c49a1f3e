"""The results of a tile's splits. The warpgroup that finishes last merges them, always in the same order.

No CTA waits for another, so none can deadlock, and the merge needs no launch of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from flash3.kernels.config import SLAB
from flash3.kernels.hopper.dsl import divide, jit, ptx, thread, vector
from flash3.kernels.hopper.fragment import HALVES, Accumulator, own_column, own_row
from flash3.kernels.hopper.ring import any_of_warpgroup, sync_warpgroup
from flash3.kernels.softmax import Merger, Part

LOADS = 16  # of four floats, that a thread has in flight

# Takes a row, a column, the four values from there on, and the row's LSE.
Sink = Callable[[Int32, Int32, list[Float32], Float32], None]


@dataclass(frozen=True)
class Partials:
    """One consumer's rows of a tile, in float32 and normalised, once for each split."""

    values: Int64  # (split, row, column)
    lses: Int64  # (split, row), each with its excess
    arrivals: Int64  # a counter, which is zero between launches
    height: Int32  # rows from one split to the next
    rows: Int32
    splits: Int32
    columns: Constexpr[int]

    @staticmethod
    def at(
        workspace: Int64,
        counters: Int64,
        capacity: Int32,
        slab: Int32,
        height: Int32,
        rows: Int32,
        splits: Int32,
        columns: int,
    ) -> "Partials":
        """The workspace has the LSEs and excesses of `capacity` slabs, and then their values."""
        values = workspace + Int64(2 * capacity + slab * columns) * (4 * SLAB)
        return Partials(
            values,
            workspace + Int64(slab) * (8 * SLAB),
            counters + 4 * Int64(slab),
            height,
            rows,
            splits,
            columns,
        )

    def store(self, split: Int32, o: Accumulator, lses: cute.Tensor, excesses: list[Float32]) -> None:
        for half in HALVES:
            row, inside, values = split * self.height + own_row(half), own_row(half) < self.rows, o.row(half)
            ptx(
                "@$3 st.global.v2.f32 [$0], {$1, $2};",
                self.lses + 8 * Int64(row),
                lses[half],
                excesses[half],
                inside,
            )
            address = self.values + 4 * Int64(row * self.columns + own_column())
            for i in range(0, len(values), 2):
                ptx("@$3 st.global.v2.f32 [$0], {$1, $2};", address + 16 * i, *values[i : i + 2], inside)

    def arrive(self, warpgroup: Int32) -> Boolean:
        """Whether this split is the last to have been stored. The counter then wraps to zero."""
        sync_warpgroup(warpgroup)
        code = "@$3 atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"
        (before,) = ptx(code, self.arrivals, self.splits - 1, thread() == 0, updates=[Int32(0)])
        return any_of_warpgroup(warpgroup, before == self.splits - 1)

    @jit
    def merge(self, sink: Constexpr[Sink]) -> None:
        """Latency binds. So loads go side by side over splits if rows are few, and else over columns too."""
        if self.rows * self.columns <= 8 * 128:
            self._merge(1, sink)
        else:
            self._merge(4, sink)

    @jit
    def _merge(self, vectors: Constexpr[int], sink: Constexpr[Sink]) -> None:
        threads = self.columns // (4 * vectors)  # to a row
        for index in cutlass.range(thread(), self.rows * threads, 128, unroll=1):
            row, place = divide(index, threads)
            columns, merger = [4 * (place + i * threads) for i in range(vectors)], Merger.create(4 * vectors)
            for first in cutlass.range(0, self.splits, LOADS // vectors, unroll=1):
                merger.add([self._load(first + i, row, columns) for i in range(LOADS // vectors)])
            values, lse = merger.finish()
            for i in cutlass.range_constexpr(vectors):
                sink(row, columns[i], values[4 * i : 4 * i + 4], lse)

    def _load(self, split: Int32, row: Int32, columns: list[Int32]) -> Part:
        """The row is unsigned, so that an address takes one instruction."""
        row, wanted = Uint32(split * self.height + row), split < self.splits
        lse, excess = _read(self.lses + Int64(row) * 8, [Float32(-math.inf), Float32(0.0)], wanted)
        first = self.values + 4 * Int64(columns[0]) + Int64(row) * (4 * self.columns)
        addresses = (first + 4 * i * (self.columns // len(columns)) for i in range(len(columns)))
        return Part(
            [x for address in addresses for x in _read(address, [Float32(0.0)] * 4, wanted)], lse, excess
        )


def _read(address: Int64, defaults: list[Float32], wanted: Boolean) -> list[Float32]:
    """From L2, as another SM wrote it."""
    count = len(defaults)
    code = f"@${count + 1} ld.global.cg.v{count}.f32 {vector(0, count)}, [${count}];"
    return ptx(code, address, wanted, updates=defaults)
