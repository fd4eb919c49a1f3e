"""What a consumer warpgroup does around its steps, be they of 16 bits (pipelined.py) or 8 (promoting.py)."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.feeder import Feeder
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.hopper.dsl import ceil_div, jit, select, warp
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.hopper.ring import TileRing, Turns
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.hopper.tma import Box
from flash3.kernels.mask import Band
from flash3.kernels.output import Direct, Output, Staged
from flash3.kernels.score import Scoring, hide_masked
from flash3.kernels.sequence import OwnRows, RowValues
from flash3.kernels.softmax import TINY_SCALE
from flash3.kernels.sparse import Sparse, Stop
from flash3.kernels.terms import Site, Terms
from flash3.kernels.trace import Tracer
from flash3.kernels.trace_format import Phase
from flash3.kernels.work import Partition, Share, Work


@dataclass(frozen=True)
class Visit:
    """This warpgroup's part in a work item."""

    valid: Boolean
    has_rows: Boolean
    in_turns: Boolean
    band: Band
    skipped: Int32  # blocks that only the other warpgroups' rows reach
    blocks: Int32
    first_key: Int32  # of block 0
    last_width: Int32  # keys that the rows reach in their last block
    site: Site


@dataclass(frozen=True)
class Consumer:
    index: Int32
    partition: Partition
    rows: OwnRows
    buffers: Buffers
    q: TileRing
    q_held: Packed | None
    turns: Turns
    lse: RowValues
    output: Output
    scoring: Scoring
    sparse: Sparse | None
    feeder: Feeder | None
    tracer: Tracer
    variant: Constexpr[Variant]
    tiling: Constexpr[Tiling]

    @staticmethod
    def parts(
        index: Int32,
        geometry: Any,  # of the forward kernel or the serving one
        buffers: Buffers,
        out: Int64,
        lse: Int64,
        staged: Staged | None,
        terms: Terms | None,
        variant: Variant,
        tiling: Tiling,
    ) -> dict[str, Any]:
        """The fields above, for a subclass to be built from."""
        rows = OwnRows.of(geometry.partition.packing, tiling.thin)
        scale = cutlass.max(cute.math.abs(geometry.scale), TINY_SCALE) if variant.format else geometry.scale
        return {
            "index": index,
            "partition": geometry.partition,
            "rows": rows,
            "buffers": buffers,
            "q": buffers.q.copy(index if tiling.row_groups(variant) > 1 else 0),
            "q_held": Packed.allocate(variant.qk_columns) if tiling.q_in_registers else None,
            "turns": Turns(index, tiling.warpgroups if tiling.pingpong else 1),
            "lse": RowValues(lse, geometry.lse),
            "output": staged or Direct(out, geometry.out, rows),
            "scoring": Scoring.create(terms, scale, variant.features, variant.dtype),
            "sparse": Sparse.create(
                terms, geometry.partition, variant.features, tiling.block_keys, tiling.warpgroups
            ),
            "feeder": None,
            "tracer": Tracer(),
            "variant": variant,
            "tiling": tiling,
        }

    @jit
    def run(self) -> None:
        """One tile after another."""
        self.turns.start()
        visit = self.next_visit()
        while visit.valid:
            self.begin()
            if cutlass.const_expr(not self.tiling.ascending):
                self.skip(visit)
            if visit.blocks > 0:
                self.open(visit)
                self.walk(visit)
            self.end(visit)
            visit = self.next_visit()
        self.output.close()
        self.tracer.mark(Phase.DONE)

    def begin(self) -> None:
        raise NotImplementedError

    def step(self, visit: Visit, block: Int32, width: int, opens: bool) -> None:
        """Takes the first `width` keys of a block."""
        raise NotImplementedError

    def end(self, visit: Visit) -> None:
        """Writes the tile's rows, if it has any."""
        raise NotImplementedError

    @jit
    def open(self, visit: Visit) -> None:
        """A tile's first step. As a rule it takes the last block, and no wider than the rows reach."""
        if cutlass.const_expr(self.sparse is not None):
            self.sparse.start(self.buffers.queue.recall())
        self.tracer.mark(Phase.WAIT_Q)
        self.take_queries(self.q.wait())
        self._open_narrowest(visit, self.tiling.widths)

    @jit
    def walk(self, visit: Visit) -> None:
        """The steps after the first."""
        for done in cutlass.range(1, visit.blocks, unroll=1):
            self.step(visit, visit.blocks - 1 - done, self.tiling.block_keys, False)

    @jit
    def skip(self, visit: Visit) -> None:
        """Passes the turns and releases the stages, after waiting for them lest it run a lap ahead."""
        for done in cutlass.range(visit.skipped, unroll=1):
            self.feed(visit.blocks + visit.skipped - 1 - done)
            self.tracer.mark(Phase.SKIP)
            self.turns.take(visit.in_turns)
            self.turns.give(visit.in_turns)
            self.buffers.k.wait()
            self.buffers.k.release()
            self.buffers.v.wait()
            self.buffers.v.release()

    @jit
    def feed(self, block: Int32) -> None:
        if cutlass.const_expr(self.feeder is not None):
            if warp() == 4:
                self.tracer.mark(Phase.LOAD)
                self.feeder.feed(self.buffers.queue.recall(), block)

    def take_queries(self, tile: Tile) -> None:
        if self.q_held:
            self.q_held.assign(tile.read())

    def wait_for_k(self) -> None:
        self.tracer.mark(Phase.WAIT_K)
        self.buffers.k.wait()

    def wait_for_v(self) -> Tile:
        self.tracer.mark(Phase.WAIT_V)
        return self.buffers.v.wait()

    def take_turn(self, visit: Visit) -> None:
        self.tracer.mark(Phase.WAIT_TURN)
        self.turns.take(visit.in_turns)

    def issue_qk(self, width: int) -> Gemm:
        self.tracer.mark(Phase.QK)
        qk = Gemm(Accumulator.allocate(width), self.variant.qk_dtype, self.variant.qk_columns)
        qk.issue(self.q_held or self.q.current, self.buffers.k.current.T)
        return qk

    @jit
    def release_qk(self, block: Int32, opens: Constexpr[bool]) -> None:
        """Even Q in registers is released only after a product: an arrival can overtake an ldmatrix."""
        self.buffers.k.release()
        if self._done_with_q(block, opens):
            self.q.release()

    def stop(self, visit: Visit, block: Int32) -> Stop:
        """Where the step's keys start. Each step asks once."""
        if not self.sparse:
            block = self.tiling.nth_block(block, visit.blocks)
            return Stop(visit.first_key + block * self.tiling.block_keys, Int32(0), Boolean(True))
        work = self.buffers.queue.recall()
        return self.sparse.next(work, self.share(work).rank)

    @jit
    def score(self, s: Accumulator, visit: Visit, stop: Stop) -> None:
        """Turns products into scores, with -inf where they are hidden."""
        self.scoring.apply(s, visit.site, stop.column)
        hide_masked(s, self.scoring, self.sparse, visit.site, stop, -math.inf)
        if visit.band.cuts(self.partition.packing.positions, stop.column, s.columns):
            visit.band.apply(s, self.rows.positions, stop.column)

    def write(self, box: Box, o: Accumulator, normalisers: cute.Tensor) -> None:
        o.scale_rows(normalisers)
        live = [~(normalisers[half] == 0.0) for half in HALVES]
        self.output.write(box, o.finished(self.variant.dtype, live))

    def share(self, work: Work) -> Share:
        return work.share_of(self.index, self.tiling.row_groups(self.variant), self.partition)

    def next_visit(self) -> Visit:
        self.tracer.mark(Phase.WAIT_WORK)
        work, size = self.buffers.queue.take(), self.tiling.block_keys
        share = self.share(work)
        keys = select((work.sequence >= 0) & (share.end > share.begin), share.end - work.begin, 0)
        blocks, total = ceil_div(keys, size), work.blocks(size)
        if self.sparse:
            blocks, total = select(keys > 0, work.steps, 0), work.steps
        return Visit(
            valid=work.sequence >= 0,
            has_rows=share.has_rows,
            in_turns=work.fills(self.tiling.row_groups(self.variant), self.partition.packing),
            band=share.band,
            skipped=total - blocks,
            blocks=blocks,
            first_key=work.begin,
            last_width=keys - (blocks - 1) * size,
            site=self.scoring.site(work, share, self.rows, work.head),
        )

    def _done_with_q(self, block: Int32, opens: bool) -> Boolean | bool:
        return opens if self.tiling.q_in_registers else block == 0

    @jit
    def _open_narrowest(self, visit: Visit, widths: Constexpr[tuple[int, ...]]) -> None:
        if cutlass.const_expr(len(widths) == 1):
            self.step(visit, visit.blocks - 1, widths[0], True)
        elif visit.last_width <= widths[0]:
            self.step(visit, visit.blocks - 1, widths[0], True)
        else:
            self._open_narrowest(visit, widths[1:])
