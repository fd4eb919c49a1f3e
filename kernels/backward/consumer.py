"""A consumer warpgroup: the gradients of 64 owned rows at a time.

A step multiplies out S and dP, recomputes P and forms dS, and then takes its turn on the tensor cores for
the gradients. The turn keeps the warpgroups out of step, so that one's arithmetic meets another's products.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from flash3.kernels.backward.layout import Side
from flash3.kernels.backward.statistics import DELTA, LSE, OFFSET, Statistics
from flash3.kernels.backward.walk import Walk
from flash3.kernels.backward.workspace import SharedDq
from flash3.kernels.config import ROWS, Sweep, Variant
from flash3.kernels.hopper.dsl import jit, registers, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm, Held
from flash3.kernels.hopper.relay import Relay
from flash3.kernels.hopper.ring import Queue, Turns
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.output import Output
from flash3.kernels.score import Scoring, hide_masked
from flash3.kernels.sequence import OwnRows
from flash3.kernels.softmax import recompute, score_gradient, subtract_lse
from flash3.kernels.sparse import Stop
from flash3.kernels.terms import Site
from flash3.kernels.work import Share, Work

Statistic = Callable[[], list[Float32]]
IntoP = Callable[[], list[Float32] | None]  # returns what `Scoring.apply` does


@dataclass(frozen=True)
class Gradient:
    """Of one of the two owned operands."""

    total: Accumulator
    output: Output

    def add(self, weights: Packed, operand: Tile, dtype: str) -> Gemm:
        gemm = Gemm(self.total, dtype, weights.columns, accumulate=True)
        gemm.issue(weights, operand)
        return gemm


@dataclass(frozen=True)
class Step:
    work: Work
    share: Share
    in_turns: Boolean
    stop: Stop
    first: Int32  # the first row of the block that the step takes
    last: Boolean

    @property
    def column(self) -> Int32:
        return self.stop.column + self.first


@dataclass(frozen=True)
class Consumer:
    index: Int32
    walk: Walk
    rows: OwnRows
    queue: Queue
    verdicts: Queue | None
    owned: Side
    walked: Side
    turns: Turns
    statistics: Statistics
    scoring: Scoring
    held: tuple[Packed | None, Packed | None]  # the first columns of each owned operand
    d_score: Gradient | None
    d_value: Gradient | None
    dq: SharedDq | None
    relay: Relay | None  # to or from a partner
    variant: Constexpr[Variant]
    sweep: Constexpr[Sweep]

    @jit
    def run(self) -> None:
        self.turns.start()
        self._look_ahead()
        work = self.queue.take()
        while work.sequence >= 0:
            share = self._share(work)
            self._clear()
            if work.end > work.begin:
                self._walk(work, share)
            elif cutlass.const_expr(not self.sweep.owns_keys):
                self.statistics.skip(work.source(share, work.head))
            if cutlass.const_expr(self.dq is not None):
                self.dq.end_tile()
            self._look_ahead()
            if share.has_rows:
                self._write(work, share)
            work = self.queue.take()
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive the copies that read it

    def _step(self, step: Step, width: int) -> None:
        dtype, site, column = self.variant.dtype, self._site(step), step.column
        score, value = self._wait_for_block(step)
        s, into_p = self._issue_s(step, site, column, score, width)
        dp = self._issue_dp(step, value, width)

        s.wait(pending=1)
        capped = into_p()
        kept = s.result.copy()  # the weights that dropout leaves
        deltas = self._statistic(DELTA, step, width)
        dp.wait()
        self.scoring.drop(site, column, dp.result, kept)
        score_gradient(dp.result, s.result.values(), deltas(), self.scoring.keep_scale)
        self.scoring.chain(dp.result, site, column, capped)
        ds = Packed.of(dp.result, dtype)
        products = [(self.d_value, Packed.of(kept, dtype), value), (self.d_score, ds, score)]
        self._leave_owned(step.last)
        if self.dq:
            self.dq.post(ds.words(width))

        self.turns.take(step.in_turns)
        if self.dq:
            dq = self.dq.issue(self.owned.score, spent=s.result)
        gemms = [gradient.add(weights, operand, dtype) for gradient, weights, operand in products if gradient]
        if self.dq:
            dq.wait(pending=len(gemms))
        self.turns.give(step.in_turns)

        if self.dq:
            self.dq.add(dq.result)
            self.dq.advance(step.work, step.stop.column, step.stop.head)
        for gemm in gemms:
            gemm.wait()
        self.walked.ring.release()

    def _issue_s(self, step: Step, site: Site, column: Int32, score: Tile, width: int) -> tuple[Gemm, IntoP]:
        """The product, and what turns its result into P once it has been waited for."""
        # Read after the issue, these would land between its WGMMAs and hold them up.
        huge, offsets = self.statistics.any_huge(), self._statistic(OFFSET, step, width)
        s = Gemm(Accumulator.allocate(width), self.variant.dtype, self.variant.dim)
        s.issue(self._operand(0, step.share), score.T)

        def into_p() -> list[Float32] | None:
            capped = self.scoring.apply(s.result, site, column)
            self._probabilities(s.result, step, site, huge, offsets)
            return capped

        return s, into_p

    def _issue_dp(self, step: Step, value: Tile, width: int) -> Gemm:
        table = self.statistics.table(step.first)
        dp = Gemm(Accumulator.allocate(width), self.variant.dtype, self.variant.dim_v, minus=table)
        dp.issue(self._operand(1, step.share), value.T)
        return dp

    def _look_ahead(self) -> None:
        """The next tile's statistics travel while this one is written."""
        if not self.sweep.owns_keys:
            work = self.queue.peek()
            box = work.source(self._share(work), work.head)
            self.statistics.request(box._replace(end=select(work.sequence >= 0, box.end, 0)))

    def _share(self, work: Work) -> Share:
        return work.share_of(self.index, self.sweep.row_groups, self.walk.call.partition)

    def _site(self, step: Step) -> Site:
        return self.scoring.site(step.work, step.share, self.rows, step.stop.head)

    def _wait_for_block(self, step: Step) -> tuple[Tile, Tile]:
        self.walked.ring.wait()
        return self.walked.score.from_row(step.first), self.walked.value.from_row(step.first)

    def _statistic(self, field: int, step: Step, width: int) -> Statistic:
        """Shared memory is slow behind WGMMAs and reductions, so the read starts here if registers allow."""
        read = partial(self.statistics.spread, field, step.first, width)
        return read().copy if self.sweep.preload else read

    @jit
    def _probabilities(
        self, s: Accumulator, step: Step, site: Site, huge: Boolean, offsets: Constexpr[Statistic]
    ) -> None:
        share, column, scale = step.share, step.column, self.scoring.unit
        if huge:
            subtract_lse(s, scale, self.statistics.spread(LSE, step.first, s.columns))
        recompute(s, select(huge, 1.0, scale), offsets())
        hide_masked(s, self.scoring, self.walk.sparse, site, step.stop, 0.0)
        if share.band.cuts(share.used, column, s.columns) | (share.used < self.rows.limit):
            share.band.apply(s, self.rows.positions, column, hidden=0.0, used=share.used)

    def _clear(self) -> None:
        for gradient in filter(None, (self.d_score, self.d_value)):
            gradient.total.clear()

    def _walk(self, work: Work, share: Share) -> None:
        if self.sweep.owns_keys:
            self.owned.ring.wait()
        else:
            self.statistics.compute(work.source(share, work.head), self._read_dout(share))
        for held, tile in zip(self.held, self._owned_tiles(share), strict=True):
            if held:
                held.assign(replace(tile, columns=held.columns).read())
        if self.sweep.holds_all(self.variant):
            cute.arch.fence_view_async_shared()  # or the arrival could overtake the reads
            if not self.dq:
                self.owned.ring.release()
        if self.verdicts:
            self._find_residues(work, share)
        packing = self.walk.call.partition.packing
        in_turns = Boolean(True) if self.dq else work.fills(self.sweep.row_groups, packing)
        self.walk.run(work, share.rank, partial(self._visit, work, share, in_turns))
        if self.dq:
            self.turns.take(in_turns)
            dq = self.dq.issue(self.owned.score)
            dq.wait()
            self.turns.give(in_turns)
            self.owned.ring.release()
            self.dq.add(dq.result)

    @jit
    def _find_residues(self, work: Work, share: Share) -> None:
        if self.verdicts.take().holds != 0:
            weights = registers(2, Float32, 0)
            self.walk.run(work, share.rank, partial(self._weigh, work, share, weights))
            self.statistics.correct(work.source(share, work.head), weights)

    @jit
    def _weigh(self, work: Work, share: Share, weights: cute.Tensor, stop: Stop, last: Boolean) -> None:
        """Adds a block's P to this thread's share of its rows' weights."""
        self.walked.ring.wait()
        if share.end > share.begin:
            step = Step(work, share, Boolean(False), stop, Int32(0), last)
            s, into_p = self._issue_s(
                step, self._site(step), stop.column, self.walked.score, self.sweep.block
            )
            s.wait()
            into_p()
            for half in cutlass.range_constexpr(2):
                weights[half] = sum(s.result.row(half), weights[half])
        self.walked.ring.release()

    @jit
    def _visit(self, work: Work, share: Share, in_turns: Boolean, stop: Stop, last: Boolean) -> None:
        """Takes just the part of a block that the rows reach. For a shared dQ, that any of the tile's do."""
        block, column = self.sweep.block, stop.column
        if cutlass.const_expr(self.dq is not None):
            step = Step(work, share, in_turns, stop, Int32(0), last)
            self._step_narrowest(step, work.end - column, self.sweep.widths)
        else:
            first = cutlass.max(share.begin - column, 0) & -8
            needed = select(share.end > share.begin, cutlass.min(share.end - column, block) - first, 0)
            if needed > 0:
                self._step_narrowest(
                    Step(work, share, in_turns, stop, first, last), needed, self.sweep.widths
                )
            else:
                self._skip(in_turns, last)

    @jit
    def _step_narrowest(self, step: Step, needed: Int32, widths: Constexpr[tuple[int, ...]]) -> None:
        if cutlass.const_expr(len(widths) == 1):
            self._step(replace(step, first=Int32(0)), widths[0])
        elif needed <= widths[0]:
            self._step(replace(step, first=cutlass.min(step.first, self.sweep.block - widths[0])), widths[0])
        else:
            self._step_narrowest(step, needed, widths[1:])

    def _skip(self, in_turns: Boolean, last: Boolean) -> None:
        """Passes the turn and releases the stage, after waiting for it lest it run a lap ahead."""
        self._leave_owned(last)
        self.walked.ring.wait()
        self.walked.ring.release()
        self.turns.take(in_turns)
        self.turns.give(in_turns)

    @jit
    def _leave_owned(self, last: Boolean) -> None:
        if cutlass.const_expr(not self.sweep.holds_all(self.variant) and self.dq is None):
            if last:
                self.owned.ring.release()

    def _write(self, work: Work, share: Share) -> None:
        live = [position < share.used for position in self.rows.positions]
        if self.d_score:
            self.d_score.total.scale(self.walk.call.geometry.scale)
        if self.d_value:
            self.d_value.total.scale(self.scoring.keep_scale)
        for gradient in filter(None, (self.d_score, self.d_value)):
            gradient.output.write(work.target(share), gradient.total.finished(self.variant.dtype, live))

    def _read_dout(self, share: Share) -> list[list[Int32]]:
        self.owned.ring.wait()
        return [self._owned_tiles(share)[1].read_row(half) for half in HALVES]

    def _operand(self, which: int, share: Share) -> Held:
        return Held(self.held[which], self._owned_tiles(share)[which])

    def _owned_tiles(self, share: Share) -> list[Tile]:
        return [tile.from_row(self.index * ROWS) for tile in (self.owned.score, self.owned.value)]
