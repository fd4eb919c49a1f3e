"""The results of a tile's splits. The warpgroup that finishes last merges them, always in the same order.

No CTA waits for another, so none can deadlock, and the merge needs no launch of its own. Many splits are
merged in two levels: group by group on several SMs, each into its first split's place, and then the groups.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from flash3.kernels.config import ROW_STATISTICS, SLAB, SLABS_PER_CONSUMER
from flash3.kernels.hopper.dsl import ceil_div, divide, jit, ptx, select, store_global, thread, vector
from flash3.kernels.hopper.fragment import own_column, own_row
from flash3.kernels.hopper.ring import any_of_warpgroup, sync_warpgroup
from flash3.kernels.softmax import Merger, Part

LOADS = 16  # of four floats, that a thread has in flight
LEVEL_ROWS = 200  # a second level takes as long as merging this many rows does

# Takes a row, some columns, and the merger of four values from each of those on.
Writer = Callable[[Int32, list[Int32], Merger], None]


def merge_levels(consumers: int) -> int:
    """Three lack the registers for a second."""
    return 1 if consumers == 3 else 2


@dataclass(frozen=True)
class Group:
    """What one merge takes: adjacent splits at level 0, or at level 1 the results of those merges."""

    level: Int32
    first: Int32  # in rows, as is the stride
    stride: Int32
    count: Int32


@dataclass(frozen=True)
class Partials:
    """One consumer's rows of a tile, in float32 and normalised, once for each split."""

    values: Int64  # (split, row, column)
    summaries: Int64  # (split, row, level): a reference, and the sum of the weights against it
    arrivals: Int64  # a counter for each slab, which is zero between launches
    splits: Int32
    height: Int32  # rows from one split to the next
    rows: Int32
    columns: Constexpr[int]
    levels: Constexpr[int]  # at most

    @staticmethod
    def at(
        workspace: Int64,
        counters: Int64,
        slab: Int32,
        shape: tuple[Int32, Int32, Int32],
        columns: int,
        consumers: int,
    ) -> "Partials":
        """`shape` is the splits, their height and their rows. The workspace has the summaries of all slabs,
        and then their values."""
        capacity = SLABS_PER_CONSUMER * consumers * cute.arch.grid_dim()[0]
        values = workspace + Int64(ROW_STATISTICS * capacity + slab * columns) * (4 * SLAB)
        summaries = workspace + Int64(slab) * (4 * ROW_STATISTICS * SLAB)
        return Partials(
            values, summaries, counters + 4 * Int64(slab), *shape, columns, merge_levels(consumers)
        )

    def store(self, split: Int32, half: int, part: Part) -> None:
        """A thread's share of one of its rows of an Accumulator."""
        row, inside = split * self.height + own_row(half), own_row(half) < self.rows
        _write(self._summary_at(row, 0), [part.reference, Float32(part.total)], inside)
        for i in range(0, len(part.values), 2):
            _write(self._values_at(row, own_column()) + 16 * i, part.values[i : i + 2], inside)

    @jit
    def merge(self, split: Int32, warpgroup: Int32, write: Constexpr[Writer]) -> None:
        """For a split that has been stored. Only the last of a group to arrive does any work."""
        whole = Group(Int32(0), Int32(0), self.height, self.splits)
        size = Int32(cute.math.sqrt(Float32(self.splits), fastmath=True)) + 1
        # A short call runs this code once, from a cold instruction cache. So one level has a copy of its own.
        if cutlass.const_expr(self.levels == 1):
            self._try(whole, Boolean(True), warpgroup, write)
        elif (self.splits - 2 * size) * self.rows <= LEVEL_ROWS:
            self._try(whole, Boolean(True), warpgroup, write)
        else:
            level = Int32(0)
            while level < 2:
                last = self._try(self._group(split, size, level), level == 1, warpgroup, write)
                level = select(last, level + 1, 2)

    @jit
    def _try(self, group: Group, final: Boolean, warpgroup: Int32, write: Constexpr[Writer]) -> Boolean:
        """Latency binds. So loads go side by side over splits if rows are few, and else over columns too."""
        last = self._arrive(group, warpgroup)
        if last:
            if self.rows * self.columns <= 8 * 128:
                self._merge(group, final, 1, write)
            else:
                self._merge(group, final, 4, write)
        return last

    def _group(self, split: Int32, size: Int32, level: Int32) -> Group:
        first = select(level == 0, split - divide(split, size)[1], 0)
        count = select(level == 0, cutlass.min(size, self.splits - first), ceil_div(self.splits, size))
        return Group(level, first * self.height, select(level == 0, 1, size) * self.height, count)

    def _arrive(self, group: Group, warpgroup: Int32) -> Boolean:
        """Whether all of the group is now stored. Its counter, that of its first split or at level 1 of
        split 1, then wraps to zero."""
        counter = self.arrivals + 4 * Int64(divide(group.first + group.level * self.height, SLAB)[0])
        sync_warpgroup(warpgroup)
        code = "@$3 atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"
        (before,) = ptx(code, counter, group.count - 1, thread() == 0, updates=[Int32(0)])
        return any_of_warpgroup(warpgroup, before == group.count - 1)

    @jit
    def _merge(self, group: Group, final: Boolean, vectors: Constexpr[int], write: Constexpr[Writer]) -> None:
        threads = self.columns // (4 * vectors)  # to a row
        for index in cutlass.range(thread(), self.rows * threads, 128, unroll=1):
            row, place = divide(index, threads)
            columns, merger = [4 * (place + i * threads) for i in range(vectors)], Merger.create(4 * vectors)
            for first in cutlass.range(0, group.count, LOADS // vectors, unroll=1):
                merger.add([self._load(group, first + i, row, columns) for i in range(LOADS // vectors)])
            if final:
                write(row, columns, merger)
            else:
                self.keep(group.first, 1, row, columns, merger)

    def keep(self, first: Int32, level: int, row: Int32, columns: list[Int32], merger: Merger) -> None:
        """Stores a merge's result for this level. A thread overwrites only values that it alone has read."""
        row, (values, _) = first + row, merger.finish()
        _write(self._summary_at(row, level), [merger.peak[0], merger.total[0]], columns[0] == 0)
        for i, column in enumerate(columns):
            _write(self._values_at(row, column), values[4 * i : 4 * i + 4], Boolean(True))

    def _load(self, group: Group, index: Int32, row: Int32, columns: list[Int32]) -> Part:
        row, wanted = group.first + row + index * group.stride, index < group.count
        summary = _read(self._summary_at(row, group.level), [Float32(-math.inf), Float32(0.0)], wanted)
        first = self._values_at(row, columns[0])
        addresses = (first + 4 * i * (self.columns // len(columns)) for i in range(len(columns)))
        return Part(
            [x for address in addresses for x in _read(address, [Float32(0.0)] * 4, wanted)], *summary
        )

    # The row is made unsigned, so that an address takes one instruction.
    def _summary_at(self, row: Int32, level: Int32 | int) -> Int64:
        return self.summaries + 8 * Int64(level) + Int64(Uint32(row)) * (4 * ROW_STATISTICS)

    def _values_at(self, row: Int32, column: Int32) -> Int64:
        return self.values + 4 * Int64(column) + Int64(Uint32(row)) * (4 * self.columns)


def _read(address: Int64, defaults: list[Float32], wanted: Boolean) -> list[Float32]:
    """From L2, as another SM wrote it."""
    count = len(defaults)
    code = f"@${count + 1} ld.global.cg.v{count}.f32 {vector(0, count)}, [${count}];"
    return ptx(code, address, wanted, updates=defaults)


def _write(address: Int64, values: list[Float32], wanted: Boolean) -> None:
    store_global(address, [value.bitcast(Int32) for value in values], wanted)
