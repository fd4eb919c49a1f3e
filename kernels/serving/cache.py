"""Where a request's keys lie in the cache, and whether they all exist."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute

from flash3.kernels.hopper.dsl import ceil_div, clamp, divide, jit, load_or, select
from flash3.kernels.schedule import WARP
from flash3.kernels.sequence import Sequences, Span, load_entry
from flash3.kernels.serving.layout import Paging, Requests

IN_FLIGHT = 8  # entries of the page table that a lane checks at once


@dataclass(frozen=True)
class Cache:
    paging: Paging
    at: Requests
    fresh: Constexpr[bool] = False  # the arrays may be changing

    @property
    def new(self) -> Sequences:
        return Sequences(
            self.paging.batch, self.paging.rows_new, self.at.cu_seqlens_new, Int64(0), self.fresh
        )

    def held(self, request: Int32) -> Int32:
        """Slots taken before the append. One more than the capacity stands for any excess."""
        return clamp(self._read(self.at.seqlens, request, self.at.seqlen), 0, self.paging.capacity + 1)

    def span(self, request: Int32) -> Span:
        """The request's slots after the append. It uses fewer than it claims only if it overflows."""
        held, leftpad = self.held(request), self._read(self.at.leftpad, request, Int32(0))
        claimed = select(request < self.paging.batch, held + self.new.span(request).used, 0)
        end = cutlass.min(claimed, self.paging.capacity)
        start = clamp(leftpad, 0, end)
        return Span(start, claimed - start, end - start)

    def entry(self, request: Int32) -> Int32:
        """The request's row of the page table, or its one page."""
        return self._read(self.at.batch_idx, request, request)

    def locate(self, entry: Int32, slot: Int32, wanted: Boolean) -> tuple[Int32, Int32]:
        """A slot's page, or -1 if it has none or is not wanted, and its row in that page."""
        index, row = divide(slot, self.paging.page_size)
        return self._page(entry, index, wanted), row

    @jit
    def lacks(self, entry: Int32, begin: Int32, end: Int32) -> Boolean:
        """Whether any of these slots has no page. A whole warp asks."""
        first, last = divide(begin, self.paging.page_size)[0], ceil_div(end, self.paging.page_size)
        last, missing = select(end > begin, last, first), Boolean(False)
        for index in cutlass.range(first + cute.arch.lane_idx(), last, WARP * IN_FLIGHT, unroll=1):
            missing |= self._any_missing(entry, [index + WARP * i for i in range(IN_FLIGHT)], last)
        return cute.arch.vote_any_sync(missing)

    def _any_missing(self, entry: Int32, indices: list[Int32], last: Int32) -> Boolean:
        pages = [self._page(entry, cutlass.min(index, last - 1), Boolean(True)) for index in indices]
        return cutlass.min(*pages) < 0

    def _page(self, entry: Int32, index: Int32, wanted: Boolean) -> Int32:
        wanted &= Uint32(entry) < Uint32(self.paging.entries)
        address = self.at.page_table + 4 * (Int64(entry) * self.paging.table_stride + Int64(index))
        page = load_or(address, entry, wanted & (self.at.page_table != 0), self.fresh)
        return select(wanted & (Uint32(page) < Uint32(self.paging.pages)), page, -1)

    def _read(self, array: Int64, request: Int32, default: Int32) -> Int32:
        return load_entry(array, request, default, request < self.paging.batch, self.fresh)
