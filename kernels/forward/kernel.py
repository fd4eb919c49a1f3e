"""The forward kernel's launch, and the split of its warps into roles."""

from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from flash3.kernels.config import ROWS, Tiling, Variant, register_split, tile_bytes
from flash3.kernels.forward.consumer import Consumer
from flash3.kernels.forward.output import Output
from flash3.kernels.forward.producer import Producer
from flash3.kernels.forward.work import Buffers, Geometry
from flash3.kernels.hopper.dsl import jit, ptx, registers, warp
from flash3.kernels.hopper.fragment import Accumulator, Packed
from flash3.kernels.hopper.gemm import Gemm
from flash3.kernels.hopper.ring import Turns
from flash3.kernels.hopper.tma import Tma, describe
from flash3.kernels.schedule import Schedule
from flash3.kernels.sequence import Sequences
from flash3.kernels.softmax import Softmax


@dataclass(frozen=True)
class Forward:
    variant: Variant
    tiling: Tiling

    @property
    def threads(self) -> int:
        return 128 * (1 + self.tiling.warpgroups)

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
        counter: Int64,
        stream: CUstream,
    ) -> None:
        """Tensors come as addresses, which cost the host far less than tensor objects do."""
        packing, keys = geometry.packing, self.tiling.block_keys
        self.flash3_forward(
            describe(q, geometry.q, packing.positions, packing.heads),
            describe(k, geometry.k, keys),
            describe(v, geometry.v, keys),
            describe(out, geometry.out, packing.positions, packing.heads),
            geometry,
            Sequences(geometry.batch, geometry.q.rows, cu_seqlens_q, seqused_q),
            Sequences(geometry.batch, geometry.k.rows, cu_seqlens_k, seqused_k),
            out,
            lse,
            counter,
        ).launch(grid=[geometry.grid], block=[self.threads], min_blocks_per_mp=1, stream=stream, use_pdl=True)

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
        out: Int64,
        lse: Int64,
        counter: Int64,
    ) -> None:
        box_rows = geometry.packing.positions * geometry.packing.heads
        q, o = Tma.bind(q_map, queries.extent, box_rows), Tma.bind(out_map, queries.extent, box_rows)
        k = Tma.bind(k_map, keys.extent, self.tiling.block_keys)
        v = Tma.bind(v_map, keys.extent, self.tiling.block_keys)
        buffers = Buffers.allocate(self.variant, self.tiling)
        producer = Producer(geometry, buffers, self.tiling)
        if warp() == 1:
            Tma.warm(q), Tma.warm(k), Tma.warm(v)
        if box_rows < ROWS:
            self._clear_queries(buffers)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        # All of the above overlaps the end of the kernel before, and touches none of its memory.
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()

        consumer_registers, producer_registers = register_split(self.tiling.warpgroups)
        role = warp()
        if role < 4:
            cute.arch.setmaxregister_decrease(producer_registers)
            if role == 0:
                producer.lead(Schedule.create(geometry.order, queries, counter), keys, k)
            elif role == 1:
                producer.load_values(v)
            elif role == 2:
                producer.load_queries(q)
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consumer((role >> 2) - 1, geometry, buffers, o, out, lse).run()

    @jit
    def _clear_queries(self, buffers: Buffers) -> None:
        """Heads that do not divide 64 leave rows that no load fills. Junk there would keep softmax alarmed."""
        size = self.tiling.warpgroups * self.tiling.q_stages * tile_bytes(ROWS, self.variant.dim)
        for offset in cutlass.range(16 * cute.arch.thread_idx()[0], size, 16 * self.threads, unroll=1):
            ptx("st.shared.v4.b32 [$0], {0, 0, 0, 0};", buffers.q.first.address + offset)
        cute.arch.fence_view_async_shared()

    def _consumer(self, index: Int32, geometry: Geometry, buffers: Buffers, o: Tma, out: Int64, lse: Int64) -> Consumer:
        variant, tiling = self.variant, self.tiling
        positions, heads = zip(geometry.packing.own(0), geometry.packing.own(1), strict=True)
        staging = buffers.out and replace(
            buffers.out, address=buffers.out.address + index * tile_bytes(ROWS, variant.dim_v)
        )
        return Consumer(
            index,
            geometry,
            buffers.queue,
            buffers.q.copy(index),
            buffers.k,
            buffers.v,
            Turns(index, tiling.warpgroups if tiling.pingpong else 1),
            Softmax.create(geometry.scale, tiling.lazy_rescale, tiling.poly),
            Output(index, geometry, out, lse, o, staging, positions, heads, tiling.warpgroups, variant.dtype),
            positions,
            Packed.allocate(variant.dim) if tiling.q_in_registers else None,
            Packed.allocate(tiling.block_keys),
            registers(1, Int32, 0),
            Gemm(Accumulator.allocate(variant.dim_v, 0.0), variant.dtype, tiling.block_keys, accumulate=True),
            variant,
            tiling,
        )
