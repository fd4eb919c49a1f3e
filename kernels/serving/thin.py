"""The consumer of a decoding step with 16 rows or fewer, of which a WGMMA's 64 would be mostly padding.

All four warps hold the same rows. Each takes a quarter of every block's keys, with a softmax of its own, so
none waits for another until the tile ends. Then they merge their results through shared memory.
"""

from dataclasses import dataclass, replace
from functools import partial

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from flash3.kernels.config import THIN_PADDING, WARP_ROWS, WARPS
from flash3.kernels.forward.consumer import Visit
from flash3.kernels.hopper.dsl import divide, jit, load_shared, store_shared, thread, warp
from flash3.kernels.hopper.fragment import HALVES, Packed, warp_row
from flash3.kernels.hopper.ring import TileRing, sync_warpgroup
from flash3.kernels.serving.consumer import Cached
from flash3.kernels.serving.partials import Writer
from flash3.kernels.serving.strips import E4m3Strips, Strips
from flash3.kernels.softmax import Merger, Part
from flash3.kernels.work import Share


@dataclass(frozen=True)
class Thin(Cached):
    q_held: Packed
    results: Int32  # in shared memory, for each warp and row: O, and then the reference and the sum

    def open(self, visit: Visit) -> None:
        """It takes no step: a short call runs from a cold instruction cache, so all share one loop."""
        self.q_held.assign(self.matched(self._strips.queries(self.q.wait())))
        _release(self.q)

    @jit
    def walk(self, visit: Visit) -> None:
        keys, o = self.tiling.block_keys // WARPS, self.pv.result
        first = (warp() & 3) * keys
        for block in cutlass.range(visit.blocks - 1, -1, -1, unroll=1):
            s = self._strips.scores(self.q_held, self.buffers.k.wait(), first, keys)
            stop = self.stop(visit, block)
            self.score(s, visit, replace(stop, column=stop.column + first))
            if self.softmax.update(s):
                o.scale_rows(self.softmax.rescale)
            self._strips.accumulate(o, s.rounded(self.pv.dtype), self.buffers.v.wait(), first)
            _release(self.buffers.k, self.buffers.v)

    @jit
    def end(self, visit: Visit) -> None:
        faulty, work = self.verdicts.take().holds, self.buffers.queue.recall()
        share = self.share(work)
        self.spoil(faulty)
        if visit.has_rows:
            self._publish(share)
            sync_warpgroup(self.index)
            partials = self.partials(work, share)
            write = partial(self.write_merged, work.target(share), share.used)
            if work.count == 1:
                self._merge_warps(partials.rows, write)
                sync_warpgroup(self.index)  # before the next tile's results replace these
            else:
                self._merge_warps(partials.rows, partial(partials.keep, work.index * partials.height, 0))
                partials.merge(work.index, self.index, write)

    @property
    def _strips(self) -> Strips:
        return (E4m3Strips if self.variant.cache == "e4m3" else Strips)(self.pv.dtype)

    def _publish(self, share: Share) -> None:
        for half in HALVES:
            row, used = self._row(warp() & 3, warp_row(half)), self.rows.positions[half] < share.used
            for column, values in self._strips.runs(self.pv.result.row(half)):
                store_shared(row + 4 * column, values, used)
            store_shared(row + 4 * self.variant.dim_v, self.softmax.summary(half, used))

    @jit
    def _merge_warps(self, rows: Int32, write: Constexpr[Writer]) -> None:
        fours = self.variant.dim_v // 4
        for index in cutlass.range(thread(), rows * fours, 128, unroll=1):
            (row, four), merger = divide(index, fours), Merger.create(4)
            merger.add([self._read(self._row(Int32(own), row), 4 * four) for own in range(WARPS)])
            write(row, [4 * four], merger)

    def _read(self, row: Int32, column: Int32) -> Part:
        summary = load_shared(row + 4 * self.variant.dim_v, [Float32] * 2)
        return self.part(load_shared(row + 4 * column, [Float32] * 4), *summary)

    def _row(self, own: Int32, row: Int32) -> Int32:
        return self.results + (own * WARP_ROWS + row) * (4 * (self.variant.dim_v + THIN_PADDING))


def _release(*rings: TileRing) -> None:
    """Without the fence, the arrival could overtake an ldmatrix."""
    cute.arch.fence_view_async_shared()
    for ring in rings:
        ring.release()
