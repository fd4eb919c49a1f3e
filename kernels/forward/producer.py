"""The producer warpgroup: one warp claims work and loads K, one loads V, one loads Q.

With a warp for each ring, a full ring never holds up the loads of another.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, cute

from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.forward.sources import Blocks, Queries
from flash3.kernels.hopper.dsl import jit
from flash3.kernels.hopper.ring import TileRing
from flash3.kernels.sparse import Sparse
from flash3.kernels.trace import Tracer, watch
from flash3.kernels.trace_format import Phase
from flash3.kernels.work import Dispatcher, Partition, Share, Work


@dataclass(frozen=True)
class Producer:
    partition: Partition
    buffers: Buffers
    sparse: Sparse | None
    variant: Constexpr[Variant]
    tiling: Constexpr[Tiling]

    @jit
    def lead(self, dispatcher: Constexpr[Dispatcher], k: Constexpr[Blocks]) -> None:
        work = self._announce(dispatcher)
        cute.arch.griddepcontrol_wait()
        while work.sequence >= 0:
            self.load_blocks(k, work)
            work = self._announce(dispatcher)

    def query_loader(self, q: Queries) -> Callable[[Work], None]:
        rings = [self.buffers.q.copy(group) for group in range(self.tiling.row_groups(self.variant))]

        def load_tile(work: Work) -> None:
            for group, ring in enumerate(rings):
                self._load_share(q, ring, work, work.share_of(group, len(rings), self.partition))

        return load_tile

    def watch_blocks(self, tracer: Tracer, work: Work) -> None:
        blocks = self.sparse.start(work) if self.sparse else work.blocks(self.tiling.block_keys)
        watch(tracer, {Phase.K_LANDED: self.buffers.k.ring, Phase.V_LANDED: self.buffers.v.ring}, blocks)

    def _announce(self, dispatcher: Dispatcher) -> Work:
        work = dispatcher.claim()
        size = self.tiling.block_keys
        work = work.aligned(size if self.variant.format else self.variant.features.alignment(size))
        work = self.sparse.prune(work) if self.sparse else work
        self.buffers.queue.put(work)
        return work

    @jit
    def load_blocks(self, source: Constexpr[Blocks], work: Work) -> None:
        """As a rule last block first: the mask cuts that one, and near keys tend to hold the maximum."""
        size = self.tiling.block_keys
        if cutlass.const_expr(not self.tiling.specialised):
            return
        if cutlass.const_expr(self.sparse is None):
            for left in cutlass.range(work.blocks(size) - 1, -1, -1, unroll=1):
                source.load(work, work.begin + self.tiling.nth_block(left, work.blocks(size)) * size)
        else:
            for _ in cutlass.range(self.sparse.start(work), unroll=1):
                source.load(work, self.sparse.next(work, Int32(0)).column)

    @jit
    def _load_share(self, q: Constexpr[Queries], ring: Constexpr[TileRing], work: Work, share: Share) -> None:
        if share.end > share.begin:
            q.load(ring, work.source(share, work.head))
