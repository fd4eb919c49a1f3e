"""The forward kernel's launch, and the split of its warps into roles."""

from dataclasses import dataclass
from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from flash3.kernels.config import ONES, Tiling, Variant
from flash3.kernels.forward.consumer import Consumer
from flash3.kernels.forward.layout import Buffers, Geometry
from flash3.kernels.forward.pipelined import Pipelined
from flash3.kernels.forward.producer import Producer, follow
from flash3.kernels.forward.promoting import Promoting
from flash3.kernels.forward.sources import Blocks, Rows, ScaledKeys, TransposedValues
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import jit, launch_persistent, registers, start_after_previous_kernel, warp
from flash3.kernels.hopper.fragment import Accumulator
from flash3.kernels.hopper.tma import Tma, describe
from flash3.kernels.output import Staged
from flash3.kernels.quant.scales import ScaleAddresses, Scales
from flash3.kernels.quant.softmax import BlockSoftmax
from flash3.kernels.sequence import RowValues, Sequences, Slots
from flash3.kernels.sparse import Sparse, record_of
from flash3.kernels.terms import Terms
from flash3.kernels.work import Dispatcher

E4M3_ONES = 0x38383838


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
        q = Tma.bind(q_map, geometry.q, partition.packing.rows)
        o = Tma.bind(out_map, geometry.out, partition.packing.rows)
        k, v = Tma.bind(k_map, geometry.k, tiling.block_keys), Tma.bind(v_map, geometry.v, self._v_rows)
        buffers = Buffers.allocate(
            Arena(tiling.shared_bytes(variant)), variant, tiling, record_of(variant.features)
        )
        buffers.clear_idle_rows(self.variant, tiling, partition.packing)
        for stage in cutlass.range_constexpr(tiling.stages if self.variant.format else 0):
            buffers.v.first.nth(stage).from_row(self._v_rows).fill(ONES, E4M3_ONES, when=Boolean(True))
        start_after_previous_kernel()

        scales = self._scales(geometry, buffers, scale_addresses)
        sparse = Sparse.create(terms, partition, variant.features, tiling.block_keys, tiling.warpgroups)
        producer = Producer(partition, buffers, sparse, variant, tiling)
        k_blocks, v_blocks = _sources(k, v, buffers, geometry.slots, scales)
        consumer_registers, producer_registers = tiling.registers(self.variant)
        role = warp()
        if role < 4:
            cute.arch.setmaxregister_decrease(producer_registers)
            if role == 0:
                dispatcher = Dispatcher.create(partition, queries, keys, counter, tiling.warpgroups, False)
                producer.lead(dispatcher, k_blocks)
            elif role == 1:
                follow(buffers.queue, [partial(producer.load_blocks, v_blocks)])
            elif role == 2:
                follow(buffers.queue, [producer.query_loader(q)])
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consumer((role >> 2) - 1, geometry, buffers, scales, terms, o, out, lse).run()

    @property
    def _v_rows(self) -> int:
        return self.variant.dim_v if self.variant.format else self.tiling.block_keys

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
        if scales:
            softmax = BlockSoftmax.create((lse != 0) | variant.features.sinks, tiling.lazy_rescale)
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
        return Pipelined(**common, **Pipelined.state(common["scoring"].unit, variant, tiling))


def _sources(k: Tma, v: Tma, buffers: Buffers, slots: Slots, scales: Scales | None) -> tuple[Blocks, Blocks]:
    if scales:
        return ScaledKeys(k, buffers.k, slots, scales), TransposedValues(v, buffers.v, slots)
    return Rows(k, buffers.k), Rows(v, buffers.v)
