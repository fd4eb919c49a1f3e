"""The producer warpgroup: one warp claims work and loads K, one loads V, one loads Q.

With a warp for each ring, a full ring never holds up the loads of another.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32

from flash3.kernels.config import Tiling
from flash3.kernels.forward.work import Buffers, Geometry, Work
from flash3.kernels.hopper.dsl import ceil_div, divide, jit, select
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tma import Box, Tma
from flash3.kernels.mask import Band
from flash3.kernels.schedule import Schedule
from flash3.kernels.sequence import Sequences


@dataclass(frozen=True)
class Producer:
    geometry: Geometry
    buffers: Buffers
    tiling: Constexpr[Tiling]

    @jit
    def lead(self, schedule: Schedule, keys: Sequences, k: Tma) -> None:
        """Claims an item only when the last one's keys are on their way: any sooner would unbalance the SMs."""
        work = self._claim(schedule, keys, Int32(0))
        while work.sequence >= 0:
            self._load_blocks(k, self.buffers.k, work)
            work = self._claim(schedule, keys, self._next_lead(work))

    @jit
    def load_values(self, v: Tma) -> None:
        work = self.buffers.queue.take()
        while work.sequence >= 0:
            self._load_blocks(v, self.buffers.v, work)
            work = self.buffers.queue.take()

    @jit
    def load_queries(self, q: Tma) -> None:
        count = self.tiling.warpgroups
        rings = [self.buffers.q.copy(warpgroup) for warpgroup in range(count)]
        work = self.buffers.queue.take()
        while work.sequence >= 0:
            if cutlass.const_expr(self.tiling.q_stages == 1 and not self.tiling.q_in_registers):
                for warpgroup in cutlass.range_constexpr(count):
                    q.prefetch(self.buffers.q.first, self._query_box(work, warpgroup))
            for warpgroup in cutlass.range_constexpr(count):
                if self._sees_keys(work, warpgroup):
                    q.load(rings[warpgroup], self._query_box(work, warpgroup))
            work = self.buffers.queue.take()

    def _claim(self, schedule: Schedule, keys: Sequences, lead: Int32) -> Work:
        packing, tile_rows = self.geometry.packing, self.geometry.order.tile_rows
        valid, sequence, unit, tile = schedule.claim()
        sequence = select(valid, sequence, 0)
        q, k = schedule.sequences.span(sequence), keys.span(sequence)
        head, position = unit * packing.heads, tile * tile_rows
        band = Band.of_queries(self.geometry.window, position, q.used, k.used)
        begin, end = band.reach(cutlass.min(q.used - position, tile_rows))
        head_kv = divide(head, packing.group)[0]
        work = Work(select(valid, sequence, -1), head, position, lead, *q, head_kv, k.start, k.used, begin, end)
        self.buffers.queue.put(work)
        return work

    def _next_lead(self, work: Work) -> Int32:
        """An item that leaves warpgroups idle has them lead the next, so that short sequences run side by side."""
        count = self.tiling.warpgroups
        lead = work.lead
        for rank in range(count):
            lead += Int32(work.position + rank * self.geometry.packing.positions < work.q_rows)
        return select(lead >= count, lead - count, lead)

    @jit
    def _load_blocks(self, source: Tma, tiles: Constexpr[TileRing], work: Work) -> None:
        """Last block first: it is the one that the mask cuts, and near keys tend to hold the maximum."""
        size = self.tiling.block_keys
        blocks = ceil_div(work.key_end - work.key_begin, size)
        for done in cutlass.range(blocks, unroll=1):
            row = work.k_start + work.key_begin + (blocks - 1 - done) * size
            source.load(tiles, Box(work.sequence, row, work.head_kv, work.k_start + work.key_end))

    def _query_box(self, work: Work, warpgroup: int) -> Box:
        position = work.position_of(warpgroup, self.tiling.warpgroups, self.geometry.packing)
        return Box(work.sequence, work.q_start + position, work.head, work.q_start + work.q_used)

    def _sees_keys(self, work: Work, warpgroup: int) -> cutlass.Boolean:
        packing = self.geometry.packing
        position = work.position_of(warpgroup, self.tiling.warpgroups, packing)
        band = Band.of_queries(self.geometry.window, position, work.q_used, work.k_used)
        begin, end = band.reach(work.queries_from(position, packing.positions))
        return end > begin
