"""A backward sweep's launch, and the split of its warps into roles."""

from dataclasses import dataclass
from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from flash3.kernels.backward import handover
from flash3.kernels.backward.consumer import Consumer, Gradient
from flash3.kernels.backward.fold import Folding
from flash3.kernels.backward.handover import Place
from flash3.kernels.backward.layout import Addresses, Buffers, Call, Geometry
from flash3.kernels.backward.pair import KeyPartner, ValuePartner
from flash3.kernels.backward.producer import Producer
from flash3.kernels.backward.statistics import ColumnStatistics, RowStatistics, Statistics
from flash3.kernels.backward.walk import Walk
from flash3.kernels.backward.workspace import SharedDq, Workspace
from flash3.kernels.config import FUSED_ROWS, ROWS, Sweep, Variant, register_split
from flash3.kernels.hopper.dsl import jit, launch_persistent, registers, warp
from flash3.kernels.hopper.fragment import Accumulator, Packed
from flash3.kernels.hopper.ring import Turns
from flash3.kernels.hopper.tma import Layout, Tma, describe
from flash3.kernels.output import Direct, Staged
from flash3.kernels.schedule import Schedule
from flash3.kernels.score import Scoring
from flash3.kernels.sequence import OwnRows, Sequences
from flash3.kernels.terms import Terms
from flash3.kernels.work import Dispatcher, Partition, follow

LEADER, TILE_LOADER, FETCHER = range(3)  # the producer's warps; the last reports on a shared dQ

Operand = tuple[Int64, Layout]


@dataclass(frozen=True)
class Backward:
    variant: Variant
    sweep: Sweep

    @jit
    def launch(
        self,
        geometry: Geometry,
        partition: Partition,
        place: Place,
        at: Addresses,
        terms: Terms | None,
        stream: CUstream,
    ) -> None:
        call = Call(geometry, partition, at, place)
        packing = partition.packing
        tiles = [describe(*operand, packing.positions, packing.heads) for operand in self._tiled(call)]
        blocks = [describe(*operand, self.sweep.block) for operand in self._walked(call)]
        kernel = self.flash3_backward(*tiles, *blocks, call, terms)
        launch_persistent(
            kernel, partition.ctas, self.sweep.warpgroups, self.sweep.shared_bytes(self.variant), stream
        )

    @cute.kernel
    def flash3_backward(
        self,
        score_map: GridConstant[TensorMap],
        value_map: GridConstant[TensorMap],
        d_score_map: GridConstant[TensorMap],
        d_value_map: GridConstant[TensorMap],
        walked_score_map: GridConstant[TensorMap],
        walked_value_map: GridConstant[TensorMap],
        call: Call,
        terms: Terms | None,
    ) -> None:
        sweep, packing = self.sweep, call.partition.packing
        call = call._replace(partition=call.partition.chunked(terms, self.variant.features, sweep.owns_keys))
        owned, walked = self._sides(call)
        box_rows = packing.positions * packing.heads
        maps = (score_map, value_map, d_score_map, d_value_map)
        tiles = [
            Tma.bind(x, layout, box_rows) for x, (_, layout) in zip(maps, self._tiled(call), strict=True)
        ]
        walked_maps = (walked_score_map, walked_value_map)
        blocks = [
            Tma.bind(x, layout, sweep.block)
            for x, (_, layout) in zip(walked_maps, self._walked(call), strict=True)
        ]
        buffers = Buffers.allocate(self.variant, sweep)
        handover.start(call.place)

        walk = Walk.create(call, terms, self.variant.features, sweep)
        producer = Producer(walk, buffers, (tiles[0], tiles[1]), (blocks[0], blocks[1]), tiles[3], sweep)
        consumer_registers, producer_registers = register_split(sweep.warpgroups, sweep.greedy)
        role = warp()
        if role < 4:
            cute.arch.setmaxregister_decrease(producer_registers)
            if role == LEADER:
                kind = Folding if cutlass.const_expr(sweep.shares_dq) else Schedule
                schedule = kind.create(call.partition.order, owned, call.counter, sweep.owns_keys)
                producer.lead(Dispatcher.create(call.partition, schedule, walked, sweep.row_groups))
                handover.finish()
            elif role == TILE_LOADER:
                follow(buffers.queue, [producer.tile_loader()])
            elif role == FETCHER:
                if cutlass.const_expr(sweep.owns_keys):
                    follow(buffers.queue, [partial(producer.fetch_statistics, self._columns(call, buffers))])
            elif cutlass.const_expr(sweep.shares_dq):
                follow(buffers.queue, [producer.report])
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            consumer = partial(self._consumer, walk, terms, buffers, tiles[2:])
            if cutlass.const_expr(not sweep.paired):
                consumer(Consumer, (role >> 2) - 1, sums=(True, sweep.owns_keys)).run()
            elif role < 8:
                consumer(ValuePartner, Int32(0), sums=(False, True)).run()
            else:
                consumer(KeyPartner, Int32(0), sums=(True, False)).run()

    def _sides(self, call: Call) -> tuple[Sequences, Sequences]:
        return (call.keys, call.queries) if self.sweep.owns_keys else (call.queries, call.keys)

    def _tiled(self, call: Call) -> list[Operand]:
        """The owned operands, then their gradients. dO has none; its place goes to O, which is prefetched."""
        return _operands(call, ("k", "v", "dk", "dv") if self.sweep.owns_keys else ("q", "dout", "dq", "out"))

    def _walked(self, call: Call) -> list[Operand]:
        return _operands(call, ("q", "dout") if self.sweep.owns_keys else ("k", "v"))

    def _columns(self, call: Call, buffers: Buffers) -> ColumnStatistics:
        return ColumnStatistics(
            call, buffers.walked.ring, buffers.statistics, self.sweep, self.variant.features.bias
        )

    def _statistics(self, call: Call, buffers: Buffers, rows: OwnRows) -> Statistics:
        if self.sweep.owns_keys:
            return self._columns(call, buffers)
        return RowStatistics.create(call, rows, self.variant.dtype, self.variant.dim_v)

    def _consumer(
        self,
        walk: Walk,
        terms: Terms | None,
        buffers: Buffers,
        stores: list[Tma],
        kind: type[Consumer],
        index: Int32,
        sums: tuple[bool, bool],
    ) -> Consumer:
        """`sums` says which of the owned operands' gradients are this warpgroup's."""
        variant, sweep, call = self.variant, self.sweep, walk.call
        rows = OwnRows.unpacked() if sweep.owns_keys else OwnRows.of(call.partition.packing)
        dims = variant.dim, variant.dim_v
        assert not (sweep.tensor_deltas and variant.features.dropout), "dropout comes between dP and delta"

        def gradient(which: int) -> Gradient | None:
            staging = buffers.outputs[which]
            if not sums[which]:
                return None
            if staging:
                return Gradient(
                    Accumulator.allocate(dims[which]),
                    Staged(stores[which], staging.nth(index), index, sum(sums)),
                )
            return Gradient(Accumulator.allocate(dims[which]), Direct(*self._tiled(call)[2 + which], rows))

        def held(which: int) -> Packed | None:
            """A partner multiplies only by the operand whose gradient the other one sums."""
            columns = 0 if sweep.paired and sums[which] else min(sweep.held[which], dims[which])
            return Packed.allocate(columns) if columns else None

        return kind(
            index=index,
            walk=walk,
            rows=rows,
            queue=buffers.queue,
            verdicts=buffers.verdicts,
            owned=buffers.owned.copy(index if sweep.owned_rings > 1 else 0),
            walked=buffers.walked,
            turns=Turns(index, sweep.warpgroups if sweep.pingpong else 1),
            statistics=self._statistics(call, buffers, rows),
            scoring=Scoring.create(
                terms, call.geometry.scale, variant.features, variant.dtype, sweep.owns_keys
            ),
            held=(held(0), held(1)),
            d_score=gradient(0),
            d_value=gradient(1),
            dq=self._shared_dq(index, call, buffers) if sweep.shares_dq else None,
            relay=buffers.relay,
            variant=variant,
            sweep=sweep,
        )

    def _shared_dq(self, index: Int32, call: Call, buffers: Buffers) -> SharedDq:
        buffer, target, pieces = (registers(1, dtype, 0) for dtype in (Int32, Int64, Int32))
        workspace, rows = Workspace(call, self.variant.dim), self.sweep.dq_rows(self.variant)
        assert self.sweep.warpgroups * ROWS == FUSED_ROWS, "the closing bookend counts such tiles"
        assert buffers.ds is not None
        assert buffers.added is not None
        return SharedDq(
            workspace, index, buffers.ds, buffers.added, buffer, target, pieces, rows, self.variant.dtype
        )


def _operands(call: Call, names: tuple[str, ...]) -> list[Operand]:
    return [(getattr(call.at, name), getattr(call.geometry, name)) for name in names]
