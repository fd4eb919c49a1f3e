"""The forward kernel's launch, and the split of its warps into roles."""

from dataclasses import dataclass, replace
from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.consumer import Consumer
from flash3.kernels.forward.feeder import Feeder
from flash3.kernels.forward.layout import Buffers, Geometry
from flash3.kernels.forward.pipelined import Pipelined
from flash3.kernels.forward.producer import Producer
from flash3.kernels.forward.promoting import Promoting
from flash3.kernels.forward.sources import Blocks, Marked, Rows, ScaledKeys, TransposedValues
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import end_set_up, jit, launch_persistent, registers, warp
from flash3.kernels.hopper.fragment import Accumulator
from flash3.kernels.hopper.tma import Tma, cache_policy, describe
from flash3.kernels.output import Staged
from flash3.kernels.quant.scales import ScaleAddresses, Scales
from flash3.kernels.quant.softmax import BlockSoftmax
from flash3.kernels.schedule import OneUnit, Schedule
from flash3.kernels.sequence import RowValues, Sequences, Slots
from flash3.kernels.sparse import Sparse, record_of
from flash3.kernels.terms import Terms
from flash3.kernels.trace import Tracer
from flash3.kernels.trace_format import Phase
from flash3.kernels.work import Dispatcher, follow

LEADER, V_LOADER, Q_LOADER = range(3)  # the producer's warps; the last serves a trace


@dataclass(frozen=True)
class Forward:
    variant: Variant
    tiling: Tiling

    @jit
    def launch(
        self,
        geometry: Geometry,
        q: Int64,
        k: Int64,
        v: Int64,
        out: Int64,
        lse: Int64,
        cu_seqlens_q: Int64,
        cu_seqlens_k: Int64,
        seqused_q: Int64,
        seqused_k: Int64,
        row_scales: Int64,
        row_shifts: Int64,
        block_scales: Int64,
        terms: Terms | None,
        counter: Int64,
        stream: CUstream,
    ) -> None:
        """Tensors come as addresses, which cost the host far less than tensor objects do."""
        partition = geometry.partition
        positions, heads = partition.packing.positions, partition.packing.heads
        kernel = self.flash3_forward(
            describe(q, geometry.q, positions, heads),
            describe(k, geometry.k, self.tiling.block_keys),
            describe(v, geometry.v, self._v_rows),
            describe(out, geometry.out, positions, heads),
            geometry,
            Sequences(partition.batch, geometry.q.rows, cu_seqlens_q, seqused_q),
            Sequences(partition.batch, geometry.k.rows, cu_seqlens_k, seqused_k),
            ScaleAddresses(row_scales, row_shifts, block_scales),
            terms,
            out,
            lse,
            counter,
        )
        launch_persistent(
            kernel, partition.ctas, self.tiling.warpgroups, self.tiling.shared_bytes(self.variant), stream
        )

    @cute.kernel
    def flash3_forward(
        self,
        q_map: GridConstant[TensorMap],
        k_map: GridConstant[TensorMap],
        v_map: GridConstant[TensorMap],
        out_map: GridConstant[TensorMap],
        geometry: Geometry,
        queries: Sequences,
        keys: Sequences,
        scale_addresses: ScaleAddresses,
        terms: Terms | None,
        out: Int64,
        lse: Int64,
        counter: Int64,
    ) -> None:
        variant, tiling = self.variant, self.tiling
        partition = geometry.partition.chunked(terms, variant.features)
        geometry = geometry._replace(partition=partition)
        once = cache_policy(Boolean(True)) if cutlass.const_expr(tiling.streaming) else None
        q = Tma.bind(q_map, geometry.q, partition.packing.rows, once)
        o = Tma.bind(out_map, geometry.out, partition.packing.rows, once)
        k, v = Tma.bind(k_map, geometry.k, tiling.block_keys), Tma.bind(v_map, geometry.v, self._v_rows)
        buffers = Buffers.allocate(
            Arena(tiling.shared_bytes(variant)), variant, tiling, record_of(variant.features)
        )
        buffers.clear_idle_rows(self.variant, tiling, partition.packing)
        buffers.fill_ones(variant)
        end_set_up()
        # The leader finds its first tile while the previous kernel ends, if that takes nothing from memory.
        if (warp() != LEADER) | ~(queries.uniform & keys.uniform) | variant.features.sparse:
            cute.arch.griddepcontrol_wait()

        scales = self._scales(geometry, buffers, scale_addresses)
        sparse = Sparse.create(terms, partition, variant.features, tiling.block_keys, tiling.warpgroups)
        producer = Producer(partition, buffers, sparse, variant, tiling)
        tracer = Tracer.create(counter, tiling.traced)
        k_blocks, v_blocks = _sources(k, v, buffers, geometry.slots, scales, tracer)
        consumer_registers, producer_registers = tiling.registers(self.variant)
        role = warp()
        if role < 4:
            cute.arch.setmaxregister_decrease(producer_registers)
            if role == LEADER:
                schedule = self._schedule.create(partition.order, queries, counter, resets=True)
                producer.lead(Dispatcher.create(partition, schedule, keys, tiling.warpgroups), k_blocks)
            elif role == V_LOADER:
                follow(buffers.queue, [partial(producer.load_blocks, v_blocks)])
            elif role == Q_LOADER:
                follow(buffers.queue, [producer.query_loader(q)])
            elif cutlass.const_expr(tiling.traced):
                follow(buffers.queue, [partial(producer.watch_blocks, tracer)])
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            feeder = self._feeder(k, v, buffers, geometry.slots, tracer)
            consumer = self._consumer((role >> 2) - 1, geometry, buffers, scales, terms, o, out, lse)
            replace(consumer, tracer=tracer, feeder=feeder).run()

    @property
    def _v_rows(self) -> int:
        return self.variant.dim_v if self.variant.format else self.tiling.block_keys

    @property
    def _schedule(self) -> type[Schedule]:
        return Schedule if self.tiling.across_sequence else OneUnit

    def _feeder(self, k: Tma, v: Tma, buffers: Buffers, slots: Slots, tracer: Tracer) -> Feeder | None:
        if self.tiling.specialised:
            return None
        ahead = replace(buffers, k=buffers.k.copy(0), v=buffers.v.copy(0))  # with cursors of their own
        return Feeder(*_sources(k, v, ahead, slots, None, tracer), self.tiling.block_keys)

    def _scales(self, geometry: Geometry, buffers: Buffers, at: ScaleAddresses) -> Scales | None:
        if buffers.scales is None:
            return None
        rows, shifts = RowValues(at.rows, geometry.lse), RowValues(at.shifts, geometry.lse)
        return Scales(rows, shifts, at.blocks, geometry.k.heads, buffers.k.ring, buffers.scales)

    def _consumer(
        self,
        index: Int32,
        geometry: Geometry,
        buffers: Buffers,
        scales: Scales | None,
        terms: Terms | None,
        o: Tma,
        out: Int64,
        lse: Int64,
    ) -> Pipelined | Promoting:
        variant, tiling = self.variant, self.tiling
        staged = Staged(o, buffers.out.nth(index), index) if buffers.out else None
        common = Consumer.parts(index, geometry, buffers, out, lse, staged, terms, variant, tiling)
        needs_lse = (lse != 0) | variant.features.sinks
        if scales:
            softmax = BlockSoftmax.create(needs_lse, tiling)
            accumulator = Accumulator.allocate(variant.dim_v, 0.0)
            return Promoting(
                **common,
                softmax=softmax,
                scales=scales,
                scale=geometry.scale,
                o=accumulator,
                row_scales=registers(2, Float32, 0),
                shifts=registers(2, Float32, 0),
            )
        return Pipelined(
            **common, **Pipelined.state(common["scoring"].unit, needs_lse, buffers.ones, variant, tiling)
        )


def _sources(
    k: Tma, v: Tma, buffers: Buffers, slots: Slots, scales: Scales | None, tracer: Tracer
) -> tuple[Blocks, Blocks]:
    keys = ScaledKeys(k, buffers.k, slots, scales) if scales else Rows(k, buffers.k)
    values = TransposedValues(v, buffers.v, slots) if scales else Rows(v, buffers.v)
    return Marked(keys, tracer, Phase.K_ISSUED), Marked(values, tracer, Phase.V_ISSUED)
