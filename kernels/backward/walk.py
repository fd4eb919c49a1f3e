"""The order of a sweep's steps. Producers and consumers all walk through here, so they cannot disagree."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Constexpr, Int32

from flash3.kernels.backward.fold import walks_up
from flash3.kernels.backward.layout import Call
from flash3.kernels.backward.workspace import GROUP
from flash3.kernels.config import Features, Sweep
from flash3.kernels.hopper.dsl import ceil_div, divide, jit, select
from flash3.kernels.sparse import Sparse, Stop
from flash3.kernels.terms import Terms
from flash3.kernels.work import Work


@dataclass(frozen=True)
class Walk:
    """A tile of keys meets every query head of its group, so dK and dV need no atomics."""

    call: Call
    heads: Int32  # walked heads to an owned one
    sparse: Sparse | None
    alignment: Constexpr[int]
    chunked: Constexpr[bool]
    sweep: Constexpr[Sweep]

    @staticmethod
    def create(call: Call, terms: Terms | None, features: Features, sweep: Sweep) -> "Walk":
        heads = divide(call.geometry.q.heads, call.geometry.k.heads)[0] if sweep.owns_keys else Int32(1)
        walked = heads if sweep.owns_keys else None
        sparse = Sparse.create(terms, call.partition, features, sweep.block, sweep.row_groups, walked)
        alignment = max(GROUP * sweep.shares_dq, features.alignment(sweep.block))
        return Walk(call, heads, sparse, alignment, features.chunk, sweep)

    def trim(self, work: Work) -> Work:
        work = work.aligned(self.alignment)
        work = self._part(work) if self.sweep.owns_keys else work
        return self.sparse.prune(work) if self.sparse else work

    def _part(self, work: Work) -> Work:
        """Where tiles of keys are too few to fill the card, each is split: its parts walk different queries
        and write different heads of a larger dK and dV, which PartSum adds up."""
        parts, block = self.call.partition.packing.group, self.sweep.block
        size = ceil_div(work.blocks(block), parts) * block
        begin = cutlass.min(work.begin + (work.head - work.head_kv * parts) * size, work.end)
        return replace(work, begin=begin, end=cutlass.min(begin + size, work.end))

    def owned_head(self, work: Work) -> Int32:
        return work.head_kv if self.sweep.owns_keys else work.head

    def walked_head(self, work: Work, stop: Stop) -> Int32:
        return stop.head if self.sweep.owns_keys else work.head_kv

    @jit
    def run(self, work: Work, rank: Int32, visit: Constexpr[Callable[[Stop, Boolean], None]]) -> None:
        """Calls visit(stop, last). From the far end and heads innermost: CTAs then follow one another
        closely, whatever their tiles' lengths, and find the blocks in L2."""
        if cutlass.const_expr(self.sparse is None):
            self._run_dense(work, visit)
        else:
            for left in cutlass.range(self.sparse.start(work), 0, -1, unroll=1):
                visit(self.sparse.next(work, rank), left == 1)

    @jit
    def _run_dense(self, work: Work, visit: Constexpr[Callable[[Stop, Boolean], None]]) -> None:
        # One flat loop: out of an inner one, the compiler would hoist the mask into registers that it lacks.
        column, head = work.begin + (work.blocks(self.sweep.block) - 1) * self.sweep.block, Int32(0)
        first_head = work.head_kv * self.heads if cutlass.const_expr(self.sweep.owns_keys) else work.head
        route = self._route(work, column)
        while column >= work.begin:
            wraps = head == self.heads - 1 if cutlass.const_expr(self.sweep.owns_keys) else Boolean(True)
            visit(Stop(route(column), first_head + head, Boolean(True)), wraps & (column == work.begin))
            column, head = select(wraps, column - self.sweep.block, column), select(wraps, 0, head + 1)

    def _route(self, work: Work, top: Int32) -> Callable[[Int32], Int32]:
        """Where a walk really is, when one down from the top would be at a column.

        A fold's short tiles go the other way. Under a sliding window each tile has a top of its own, so all
        start at a multiple of their length and wrap round: neighbours then reach a block together.
        """
        if not self.sweep.shares_dq:
            return lambda column: column
        block, parts, up = self.sweep.block, self.call.partition.packing.group, walks_up(self.call, work)
        slides = (work.begin > 0) & (work.end < work.walked_used) & (parts == 1) & (not self.chunked)
        length = select(slides & ~up, top + block - work.begin, 0)
        turn = divide(divide(top, cutlass.max(length, 1))[1], block)[0] * block
        shift = select(up, work.begin + top, turn)

        def route(column: Int32) -> Int32:
            """One formula, as registers are short. On the way up `length` is 0, and the sign turns."""
            wrapped = column - shift + length
            return select(column - shift >= work.begin, column - shift, cutlass.max(wrapped, -wrapped))

        return route
