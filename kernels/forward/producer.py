"""The producer warpgroup: one warp claims work and loads K, one loads V, one loads Q.

With a warp for each ring, a full ring never holds up the loads of another.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr

from flash3.kernels.config import Tiling
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.hopper.dsl import jit
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.hopper.tma import Tma
from flash3.kernels.work import Dispatcher, Partition, Share, Work


@dataclass(frozen=True)
class Producer:
    partition: Partition
    buffers: Buffers
    tiling: Constexpr[Tiling]

    @jit
    def lead(self, dispatcher: Constexpr[Dispatcher], k: Tma) -> None:
        work = self._announce(dispatcher)
        while work.sequence >= 0:
            self._load_blocks(k, self.buffers.k, work)
            work = self._announce(dispatcher)

    @jit
    def load_values(self, v: Tma) -> None:
        work = self.buffers.queue.take()
        while work.sequence >= 0:
            self._load_blocks(v, self.buffers.v, work)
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
        self.buffers.queue.put(work)
        return work

    @jit
    def _load_blocks(self, source: Tma, tiles: Constexpr[TileRing], work: Work) -> None:
        """Last block first: it is the one that the mask cuts, and near keys tend to hold the maximum."""
        size = self.tiling.block_keys
        for block in cutlass.range(work.blocks(size) - 1, -1, -1, unroll=1):
            source.load(tiles, work.block(work.begin + block * size, work.head_kv))

    def _load_tile(self, q: Tma, rings: list[TileRing], work: Work) -> None:
        count = self.tiling.warpgroups
        for warpgroup, ring in enumerate(rings):
            self._load_share(q, ring, work, work.share(work.rank_of(warpgroup, count), self.partition))

    @jit
    def _load_share(self, q: Tma, ring: Constexpr[TileRing], work: Work, share: Share) -> None:
        if share.end > share.begin:
            q.load(ring, work.source(share, work.head))
