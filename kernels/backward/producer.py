"""The producer warpgroup: one warp claims work and loads the walked blocks, one loads the owned tile,
one fetches the statistics of walked queries, and one reports a shared dQ's progress."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Boolean, Constexpr, Int32

from flash3.kernels.backward.handover import count_one
from flash3.kernels.backward.layout import Buffers, Side
from flash3.kernels.backward.residue import inspect
from flash3.kernels.backward.statistics import ColumnStatistics
from flash3.kernels.backward.walk import Walk
from flash3.kernels.config import ROWS, Sweep
from flash3.kernels.hopper.dsl import jit
from flash3.kernels.hopper.tma import Tma
from flash3.kernels.sparse import Stop
from flash3.kernels.work import Dispatcher, Share, Work


@dataclass(frozen=True)
class Producer:
    walk: Walk
    buffers: Buffers
    owned: tuple[Tma, Tma]
    walked: tuple[Tma, Tma]
    out: Tma
    sweep: Constexpr[Sweep]

    @jit
    def lead(self, dispatcher: Constexpr[Dispatcher]) -> None:
        work = self._announce(dispatcher)
        while work.sequence >= 0:
            if cutlass.const_expr(self.buffers.verdicts is not None):
                if work.end > work.begin:
                    if inspect(self.walk.call, work, self.buffers, self.sweep.warpgroups):
                        self.walk.run(work, Int32(0), partial(self._load_block, work))
            self.walk.run(work, Int32(0), partial(self._load_block, work))
            work = self._announce(dispatcher)

    def tile_loader(self) -> Callable[[Work], None]:
        return partial(self._load_tile, [self.buffers.owned.copy(i) for i in range(self.sweep.owned_rings)])

    def fetch_statistics(self, statistics: ColumnStatistics, work: Work) -> None:
        self.walk.run(work, Int32(0), partial(self._fetch_block, statistics, work))

    def report(self, work: Work) -> None:
        """Counts a tile as finished. The count waits for the reductions to land, as no consumer should."""
        self.buffers.added.wait()
        self.buffers.added.release()
        count_one(self.walk.call.finished(work.sequence, work.head_kv))

    def _announce(self, dispatcher: Dispatcher) -> Work:
        work = self.walk.trim(dispatcher.claim())
        self.buffers.queue.put(work)
        return work

    def _load_block(self, work: Work, stop: Stop, last: Boolean) -> None:
        side = self.buffers.walked
        side.ring.acquire()
        for source, tile in zip(self.walked, (side.score, side.value), strict=True):
            source.fill(tile, work.block(stop.column, self.walk.walked_head(work, stop)), side.ring)
        side.ring.publish()

    def _fetch_block(self, statistics: ColumnStatistics, work: Work, stop: Stop, last: Boolean) -> None:
        statistics.fetch(work.block(stop.column, stop.head))

    @jit
    def _load_tile(self, sides: Constexpr[list[Side]], work: Work) -> None:
        if work.end > work.begin:
            self._fill(sides, work)

    def _fill(self, sides: list[Side], work: Work) -> None:
        count = self.sweep.row_groups
        shares = [work.share_of(group, count, self.walk.call.partition) for group in range(count)]
        if not self.sweep.owns_keys:  # the consumers will read O, for delta
            for share in shares:
                self.out.prefetch(sides[0].first_value.columns, work.source(share, work.head))
        for first, side in enumerate(sides):
            side.ring.acquire()
            for group in range(first, count, len(sides)):
                self._load_share(side, group, work, shares[group])
            side.ring.publish()

    @jit
    def _load_share(self, side: Constexpr[Side], group: Constexpr[int], work: Work, share: Share) -> None:
        """A shared dQ multiplies by all of K, so there even absent rows are loaded, as zeros."""
        box = work.source(share, self.walk.owned_head(work))
        if (share.used > 0) | self.sweep.shares_dq:
            self.owned[0].fill(side.score.from_row(group * ROWS), box, side.ring)
            self.owned[1].fill(side.value.from_row(group * ROWS), box, side.ring)
