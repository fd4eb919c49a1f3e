"""The forward kernel's launch, and the split of its warps into roles."""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from flash3.kernels.config import ONES, ROWS, Tiling, Variant, register_split
from flash3.kernels.forward.layout import Buffers, Geometry
from flash3.kernels.forward.pipelined import Pipelined
from flash3.kernels.forward.producer import Producer
from flash3.kernels.forward.promoting import Promoting
from flash3.kernels.hopper.dsl import jit, launch_persistent, registers, start_after_previous_kernel, warp
from flash3.kernels.hopper.fragment import Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.hopper.ring import Turns
from flash3.kernels.hopper.tma import Tma, describe
from flash3.kernels.output import Direct, Staged
from flash3.kernels.quant.scales import ScaleAddresses, Scales
from flash3.kernels.quant.softmax import BlockSoftmax
from flash3.kernels.sequence import OwnRows, RowValues, Sequences
from flash3.kernels.softmax import Softmax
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
        out: Int64,
        lse: Int64,
        counter: Int64,
    ) -> None:
        tiling, partition = self.tiling, geometry.partition
        box_rows = partition.packing.positions * partition.packing.heads
        q, o = Tma.bind(q_map, geometry.q, box_rows), Tma.bind(out_map, geometry.out, box_rows)
        k, v = Tma.bind(k_map, geometry.k, tiling.block_keys), Tma.bind(v_map, geometry.v, self._v_rows)
        buffers = Buffers.allocate(self.variant, tiling)
        # Heads that do not divide 64 leave rows that no load fills. Junk there would keep softmax alarmed.
        buffers.q.first.clear(tiling.warpgroups * tiling.q_stages, when=box_rows < ROWS)
        for stage in cutlass.range_constexpr(tiling.stages if self.variant.format else 0):
            buffers.v.first.nth(stage).from_row(self._v_rows).fill(ONES, E4M3_ONES, when=Boolean(True))
        start_after_previous_kernel()

        scales = self._scales(geometry, buffers, scale_addresses)
        producer = Producer(partition, buffers, geometry.slots, scales, tiling)
        consumer_registers, producer_registers = register_split(tiling.warpgroups)
        role = warp()
        if role < 4:
            cute.arch.setmaxregister_decrease(producer_registers)
            if role == 0:
                dispatcher = Dispatcher.create(partition, queries, keys, counter, tiling.warpgroups, False)
                producer.lead(dispatcher, k)
            elif role == 1:
                producer.load_values(v)
            elif role == 2:
                producer.load_queries(q)
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consumer((role >> 2) - 1, geometry, buffers, scales, o, out, lse).run()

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
        o: Tma,
        out: Int64,
        lse: Int64,
    ) -> Pipelined | Promoting:
        variant, tiling = self.variant, self.tiling
        rows, accumulator = OwnRows.of(geometry.partition.packing), Accumulator.allocate(variant.dim_v, 0.0)
        common = {
            "index": index,
            "partition": geometry.partition,
            "rows": rows,
            "buffers": buffers,
            "q": buffers.q.copy(index),
            "q_held": Packed.allocate(variant.qk_columns) if tiling.q_in_registers else None,
            "turns": Turns(index, tiling.warpgroups if tiling.pingpong else 1),
            "lse": RowValues(lse, geometry.lse),
            "output": Staged(o, buffers.out.nth(index), index)
            if buffers.out
            else Direct(out, geometry.out, rows),
            "variant": variant,
            "tiling": tiling,
        }
        if scales:
            softmax = BlockSoftmax.create(lse != 0, tiling.lazy_rescale)
            return Promoting(**common, softmax=softmax, scales=scales, scale=geometry.scale, o=accumulator)
        return Pipelined(
            **common,
            softmax=Softmax.create(geometry.scale, tiling.lazy_rescale, tiling.paced),
            p=Packed.allocate(tiling.block_keys),
            pending=registers(1, Int32, 0),
            pv=Gemm(accumulator, variant.dtype, tiling.block_keys, accumulate=True),
        )
