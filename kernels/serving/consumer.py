"""The forward pass's consumer, with the endings that a cache needs: split, faulty, or descaled."""

import math
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.config import SLAB
from flash3.kernels.forward.consumer import Visit
from flash3.kernels.forward.pipelined import Pipelined
from flash3.kernels.hopper.dsl import divide, jit, registers, select, store_global
from flash3.kernels.hopper.fragment import HALVES, Accumulator, pair_up
from flash3.kernels.hopper.ring import Queue, sync_warpgroup
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box
from flash3.kernels.serving.balance import slabs_of
from flash3.kernels.serving.layout import Addresses, Geometry
from flash3.kernels.serving.partials import Partials
from flash3.kernels.serving.queries import as_float16
from flash3.kernels.serving.splits import Split
from flash3.kernels.softmax import FUSED_LIMIT, LOG2E, exp2, rounded_product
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
        share, lses = self.share(work), registers(2, Float32)
        self.drain(partial(self._find_lses, lses, work, share, faulty))
        if visit.has_rows:
            self._normalise_rows()
            if work.count == 1:
                self._write_whole(work.target(share), lses)
            else:
                self._write_split(work, share, lses)

    def _find_lses(self, lses: cute.Tensor, work: Split, share: Share, faulty: Int32) -> None:
        for half in HALVES:
            self.softmax.total[half] = select(faulty == 0, self.softmax.total[half], math.nan)
            lses[half] = self.finish(
                half, work.target(share), self.rows.positions[half] < share.used, work.index == 0
            )

    def _normalise_rows(self) -> None:
        for half in HALVES:
            factor, o = self.softmax.rescale[half] * self.v_descale[0], self.pv.result
            o.set_row(half, [select(self.softmax.rescale[half] == 0.0, 0.0, x * factor) for x in o.row(half)])

    def _write_whole(self, box: Box, lses: cute.Tensor) -> None:
        for half in HALVES:
            self.lse.write(self.rows.at(box, half), lses[half], self.rows.inside(box, half))
        self.output.write(box, self.pv.result.rounded(self.variant.dtype))

    def _write_split(self, work: Split, share: Share, lses: cute.Tensor) -> None:
        partials = self.partials(work, share)
        partials.store(work.index, self.pv.result, lses, [self._excess(half, lses[half]) for half in HALVES])
        partials.merge(work.index, self.index, partial(self.write_merged, work.target(share)))

    def partials(self, work: Split, share: Share) -> Partials:
        packing, columns = self.partition.packing, self.pv.result.columns
        slabs, rank = (
            slabs_of(work.rows, packing),
            self.index if self.variant.cache == "latent" else share.rank,
        )
        rows = cutlass.min(work.rows - share.position, packing.positions) * packing.heads
        first, shape = work.slab + rank * work.count * slabs, (work.count, slabs * SLAB, rows)
        return Partials.at(self.at.workspace, self.counters, first, shape, columns, self.tiling.warpgroups)

    def _excess(self, half: int, lse: Float32) -> Float32:
        """Where the scores are huge, the LSE no longer tells how many keys the split had."""
        normaliser = self.softmax.rescale[half]
        reference = rounded_product(self.softmax.reference[half], self.softmax.natural_scale)
        huge = (cute.math.abs(lse) > FUSED_LIMIT) & (normaliser > 0.0)
        return select(huge, exp2((reference - lse) * LOG2E) / normaliser, 1.0)

    def write_merged(self, box: Box, row: Int32, column: Int32, values: list[Float32], lse: Float32) -> None:
        position, head = divide(row, self.partition.packing.heads)
        box, layout = box._replace(row=box.row + position, head=box.head + head), self.geometry.out
        address = self.at.out + layout.offset(box) + Int64(2 * column)
        store_global(address, pair_up(values, self.variant.dtype), column < layout.columns)
        self.lse.store(box, lse, column == 0)
