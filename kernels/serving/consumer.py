"""The forward pass's consumer, with the endings that a cache needs: split, faulty, or descaled."""

import math
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.config import SLAB
from flash3.kernels.forward.consumer import Visit
from flash3.kernels.forward.pipelined import Pipelined
from flash3.kernels.hopper.dsl import divide, jit, select, store_global
from flash3.kernels.hopper.fragment import HALVES, Accumulator, pair_up
from flash3.kernels.hopper.ring import Queue, sync_warpgroup
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box
from flash3.kernels.serving.balance import slabs_of
from flash3.kernels.serving.layout import Addresses, Geometry
from flash3.kernels.serving.partials import Partials
from flash3.kernels.serving.queries import as_float16
from flash3.kernels.serving.splits import Split
from flash3.kernels.softmax import Merger, Part
from flash3.kernels.sparse import Stop
from flash3.kernels.work import Share


@dataclass(frozen=True)
class Cached(Pipelined):
    geometry: Geometry  # its `out` has only this warpgroup's columns
    at: Addresses
    counters: Int64
    verdicts: Queue  # whether each item's request is faulty
    score_descales: cute.Tensor  # of each row
    v_descale: cute.Tensor

    def begin(self) -> None:
        super().begin()
        self.softmax.clear()
        if self.variant.cache == "e4m3":
            work, geometry, at = self.buffers.queue.recall(), self.geometry, self.at
            head = cutlass.min(work.sequence, geometry.paging.batch - 1), work.head_kv
            q, k = geometry.q_descale.read(at.q_descale, *head), geometry.k_descale.read(at.k_descale, *head)
            self.v_descale[0] = geometry.v_descale.read(at.v_descale, *head)
            self.score_descales.fill(q * k * geometry.sign)

    def take_queries(self, tile: Tile) -> None:
        if self.q_held:
            self.q_held.assign(self.matched(tile.read()))
        elif self._converts_queries:
            tile.write(self.matched(tile.read()))
            cute.arch.fence_view_async_shared()
            sync_warpgroup(self.index)

    def matched(self, queries: list[Int32]) -> list[Int32]:
        """An e4m3 cache is widened to float16, which bfloat16 queries then have to match."""
        if self._converts_queries:
            queries, descales = as_float16(queries)
            for half in HALVES:
                self.score_descales[half] *= descales[half]
        return queries

    @property
    def _converts_queries(self) -> bool:
        return not self.variant.e4m3_queries and self.variant.dtype != self.variant.qk_dtype

    def score(self, s: Accumulator, visit: Visit, stop: Stop) -> None:
        if self.variant.cache == "e4m3":
            s.scale_rows(self.score_descales)
        super().score(s, visit, stop)

    @jit
    def end(self, visit: Visit) -> None:
        faulty, work = self.verdicts.take().holds, self.buffers.queue.recall()
        share = self.share(work)
        self.drain(partial(self.spoil, faulty))
        if visit.has_rows:
            if work.count == 1:
                self._write_whole(work.target(share), share.used)
            else:
                self._write_split(work, share)

    def spoil(self, faulty: Int32) -> None:
        """A sum of NaN makes the row and its LSE NaN, through any merge."""
        for half in HALVES:
            self.softmax.total[half] = select(faulty == 0, self.softmax.total[half], math.nan)

    def part(self, values: list[Float32], reference: Float32, total: Float32) -> Part:
        """From columns of O as they were summed, and their row's summary."""
        factor = cute.arch.rcp_approx(total) * self.v_descale[0]
        return Part([select(total == 0.0, 0.0, x * factor) for x in values], reference, total)

    def _write_whole(self, box: Box, used: Int32) -> None:
        self.write_lses(box, used)
        normalisers = self.softmax.rescale
        for half in HALVES if self.variant.cache == "e4m3" else ():
            normalisers[half] *= select(normalisers[half] == 0.0, 0.0, self.v_descale[0])
        self.write(box, self.pv.result, normalisers)

    def _write_split(self, work: Split, share: Share) -> None:
        partials = self.partials(work, share)
        for half in HALVES:
            summary = self.softmax.summary(half, self.rows.positions[half] < share.used)
            partials.store(work.index, half, self.part(self.pv.result.row(half), *summary))
        partials.merge(work.index, self.index, partial(self.write_merged, work.target(share), share.used))

    def partials(self, work: Split, share: Share) -> Partials:
        packing, columns = self.partition.packing, self.pv.result.columns
        slabs, rank = (
            slabs_of(work.rows, packing),
            self.index if self.variant.cache == "latent" else share.rank,
        )
        rows = cutlass.min(work.rows - share.position, packing.positions) * packing.heads
        first, shape = work.slab + rank * work.count * slabs, (work.count, slabs * SLAB, rows)
        return Partials.at(self.at.workspace, self.counters, first, shape, columns, self.tiling.warpgroups)

    def write_merged(self, box: Box, used: Int32, row: Int32, columns: list[Int32], merger: Merger) -> None:
        """Four values from each of these columns on. No split has counted the sink."""
        position, head = divide(row, self.partition.packing.heads)
        box, layout = box._replace(row=box.row + position, head=box.head + head), self.geometry.out
        if self.variant.features.sinks:
            merger.add(
                [Part([Float32(0.0)] * 4 * len(columns), self.scoring.sink(box.head, position < used))]
            )
        values, lse = merger.finish()
        for i, column in enumerate(columns):
            words = pair_up(values[4 * i : 4 * i + 4], self.variant.dtype)
            store_global(self.at.out + layout.offset(box) + Int64(2 * column), words, column < layout.columns)
        self.lse.store(box, lse, columns[0] == 0)
