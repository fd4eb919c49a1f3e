"""A copy of the requests' lengths, a thread to each, which the previous kernel may still be changing."""

import operator
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from flash3.kernels.hopper.dsl import jit, load_shared, ptx, store_shared
from flash3.kernels.hopper.fragment import fold
from flash3.kernels.schedule import WARP
from flash3.kernels.sequence import Span
from flash3.kernels.serving.balance import Reader, Request

RECORD_BYTES = 32


@dataclass(frozen=True)
class Snapshot:
    """The first warp alone calls each method if it has a lane for every request, and else the whole CTA."""

    address: Int32
    count: Int32
    source: Constexpr[Reader]

    @jit
    def take(self) -> None:
        thread = cute.arch.thread_idx()[0]
        store_shared(self.address + RECORD_BYTES * thread, self._own_words(), thread < self.count)
        cute.arch.fence_view_async_shared()  # TMA fills this memory next
        cute.arch.sync_warp()
        if self.count > WARP:
            cute.arch.sync_threads()

    def read(self, index: Int32) -> Request:
        words = self._words(index)
        return Request(Span(*words[:3]), Span(*words[3:6]), words[6])

    @jit
    def holds(self) -> Boolean:
        """Whether the lengths are still the same."""
        changes = [x ^ y for x, y in zip(self._words(self._own_index), self._own_words(), strict=True)]
        same = cute.arch.vote_all_sync(fold(changes, operator.or_) == 0)
        if self.count > WARP:
            same = ptx("bar.red.and.pred $0, 0, $1;", same, returns=[Boolean])[0]
        return same

    @property
    def _own_index(self) -> Int32:
        return cutlass.min(cute.arch.thread_idx()[0], self.count - 1)

    def _own_words(self) -> list[Int32]:
        queries, keys, entry = self.source(self._own_index)
        return [*queries, *keys, entry, Int32(0)]

    def _words(self, index: Int32) -> list[Int32]:
        return load_shared(self.address + RECORD_BYTES * index, [Int32] * (RECORD_BYTES // 4))
