"""The producer warpgroup: one warp claims work and loads K, one loads V, one loads Q.

With a warp for each ring, a full ring never holds up the loads of another.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32

from flash3.kernels.config import Tiling
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.hopper.dsl import jit
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tma import Box, Tma
from flash3.kernels.quant.scales import Scales
from flash3.kernels.sequence import Slots
from flash3.kernels.work import Dispatcher, Partition, Share, Work


@dataclass(frozen=True)
class Producer:
    partition: Partition
    buffers: Buffers
    slots: Slots
    scales: Scales | None  # if in 8 bits
    tiling: Constexpr[Tiling]

    @jit
    def lead(self, dispatcher: Constexpr[Dispatcher], k: Tma) -> None:
        work = self._announce(dispatcher)
        while work.sequence >= 0:
            self._walk(work, k, self._load_k)
            work = self._announce(dispatcher)

    @jit
    def load_values(self, v: Tma) -> None:
        work = self.buffers.queue.take()
        while work.sequence >= 0:
            self._walk(work, v, self._load_v)
            work = self.buffers.queue.take()

    @jit
    def load_queries(self, q: Tma) -> None:
        rings = [self.buffers.q.copy(warpgroup) for warpgroup in range(self.tiling.warpgroups)]
        work = self.buffers.queue.take()
        while work.sequence >= 0:
            self._load_tile(q, rings, work)
            work = self.buffers.queue.take()

    def _announce(self, dispatcher: Dispatcher) -> Work:
        work = dispatcher.claim()
        work = work.aligned(self.tiling.block_keys) if self.scales else work
        self.buffers.queue.put(work)
        return work

    @jit
    def _walk(self, work: Work, source: Tma, load: Constexpr[Callable[[Tma, Work, Int32], None]]) -> None:
        """Last block first: it is the one that the mask cuts, and near keys tend to hold the maximum."""
        size = self.tiling.block_keys
        for block in cutlass.range(work.blocks(size) - 1, -1, -1, unroll=1):
            load(source, work, work.begin + block * size)

    def _load_k(self, k: Tma, work: Work, key: Int32) -> None:
        ring = self.buffers.k.ring
        k.fill(self.buffers.k.acquire(), work.block(key, work.head_kv), ring)
        if self.scales:
            self.scales.fill(self._slot(work, key), work.head_kv)
        ring.publish()

    def _load_v(self, v: Tma, work: Work, key: Int32) -> None:
        if self.scales:
            v.load(self.buffers.v, Box(self._slot(work, key), Int32(0), work.head_kv, v.layout.rows))
        else:
            v.load(self.buffers.v, work.block(key, work.head_kv))

    def _slot(self, work: Work, key: Int32) -> Int32:
        return self.slots.first(work.sequence, work.walked_start + key, self.tiling.block_keys)

    def _load_tile(self, q: Tma, rings: list[TileRing], work: Work) -> None:
        count = self.tiling.warpgroups
        for warpgroup, ring in enumerate(rings):
            self._load_share(q, ring, work, work.share(work.rank_of(warpgroup, count), self.partition))

    @jit
    def _load_share(self, q: Tma, ring: Constexpr[TileRing], work: Work, share: Share) -> None:
        if share.end > share.begin:
            q.load(ring, work.source(share, work.head))
