"""Attention over a KV cache: the forward kernel's roles, with keys from pages and tiles that may be split.

The producer's warps claim work, load K, load V and load Q. The last also inspects the request, off the path
of the loads: it tells the consumers of an overflow or a missing page, and they write NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from flash3.kernels.config import LATENT_WORDS, WIDENER_REGISTERS, Tiling, Variant
from flash3.kernels.forward.consumer import Consumer
from flash3.kernels.forward.layout import Buffers
from flash3.kernels.forward.pipelined import Pipelined
from flash3.kernels.forward.producer import Producer
from flash3.kernels.forward.sources import Queries
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import (
    end_set_up,
    jit,
    launch_persistent,
    registers,
    warp,
)
from flash3.kernels.hopper.relay import Relay
from flash3.kernels.hopper.ring import Queue, TileRing, Verdict
from flash3.kernels.hopper.tma import Tma, describe
from flash3.kernels.mask import Window
from flash3.kernels.output import Staged
from flash3.kernels.sequence import Sequences
from flash3.kernels.serving.balance import Balance, portion
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.consumer import Cached
from flash3.kernels.serving.latent import Latent
from flash3.kernels.serving.layout import Addresses, Geometry, Requests
from flash3.kernels.serving.pages import Pages
from flash3.kernels.serving.queries import LatentQueries, WidenedQueries
from flash3.kernels.serving.splits import Split, Splitter
from flash3.kernels.serving.thin import Thin
from flash3.kernels.serving.widener import Widener, narrow_ring, narrow_tiles
from flash3.kernels.terms import Terms
from flash3.kernels.work import follow

LEADER, K_LOADER, V_LOADER = range(3)  # the producer's warps; the last loads Q


@dataclass(frozen=True)
class Serving:
    variant: Variant
    tiling: Tiling

    @jit
    def launch(
        self,
        geometry: Geometry,
        at: Addresses,
        requests: Requests,
        terms: Terms | None,
        counters: Int64,
        stream: CUstream,
    ) -> None:
        packing = geometry.partition.packing
        kernel = self.flash3_serving(
            describe(at.q, geometry.q, packing.positions, packing.heads),
            describe(at.qv, geometry.qv, packing.positions, packing.heads),
            describe(at.k, geometry.k, geometry.piece, fetch=geometry.k_fetch),
            describe(at.v, geometry.v, geometry.piece, fetch=geometry.v_fetch),
            describe(at.out, geometry.out, packing.positions, packing.heads),
            geometry,
            at,
            Cache(geometry.paging, requests),
            terms,
            counters,
        )
        others, size = self.tiling.others(self.variant), self.tiling.shared_bytes(self.variant)
        launch_persistent(kernel, geometry.partition.ctas, others, size, stream)

    @cute.kernel
    def flash3_serving(
        self,
        q_map: GridConstant[TensorMap],
        qv_map: GridConstant[TensorMap],
        k_map: GridConstant[TensorMap],
        v_map: GridConstant[TensorMap],
        out_map: GridConstant[TensorMap],
        geometry: Geometry,
        at: Addresses,
        cache: Cache,
        terms: Terms | None,
        counters: Int64,
    ) -> None:
        variant, tiling = self.variant, self.tiling
        partition = geometry.partition.chunked(terms, variant.features)
        geometry = geometry._replace(partition=partition)
        warps, arena = 4 * (1 + tiling.others(variant)), Arena(tiling.shared_bytes(variant))
        buffers, k_tiles, v_tiles = self._allocate(arena)
        verdicts = Queue.create(arena, Verdict, readers=4 * tiling.warpgroups)
        kind = self._kind_of_consumer(arena)
        buffers.clear_idle_rows(variant, tiling, partition.packing)
        q = self._queries(q_map, qv_map, geometry, at.q)
        k = Pages(cache, Tma.bind(k_map, geometry.k, geometry.piece), geometry, at.k, k_tiles, asks=True)
        v = Pages(cache, Tma.bind(v_map, geometry.v, geometry.piece), geometry, at.v, v_tiles)
        queries = Sequences(partition.batch, geometry.q.rows, cache.at.cu_seqlens_q, cache.at.seqused_q)
        splitter = Splitter.create(
            Balance.create(arena, geometry, variant, tiling), queries, cache, counters, buffers.queue
        )
        end_set_up()
        splitter.start(k_tiles, warps, partial(_prefetch, [k, v] if tiling.prefetch else []))

        producer = Producer(partition, buffers, None, variant, tiling)
        consumer_registers, producer_registers = tiling.registers(variant)
        role = warp()
        if role < 4:
            cute.arch.setmaxregister_decrease(producer_registers)
            if role == LEADER:
                splitter.run()
            elif role == K_LOADER:
                follow(buffers.queue, [k.serve])
            elif role == V_LOADER:
                follow(buffers.queue, [v.serve])
            else:
                inspect = partial(_inspect, cache, partition.window, verdicts)
                follow(buffers.queue, [producer.query_loader(q), inspect])
        elif role < 4 + 4 * tiling.warpgroups:
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consumer(
                (role >> 2) - 1, geometry, at, terms, buffers, verdicts, kind, out_map, counters
            ).run()
        elif cutlass.const_expr(tiling.widens(variant)):
            cute.arch.setmaxregister_decrease(WIDENER_REGISTERS)
            follow(buffers.queue, [Widener(k_tiles, v_tiles, buffers, tiling).serve])

    def _allocate(self, arena: Arena) -> tuple[Buffers, TileRing, TileRing]:
        """The consumers' buffers, and the rings into which K and V are loaded."""
        widens = self.tiling.widens(self.variant)
        narrow = narrow_tiles(arena, self.variant, self.tiling) if widens else []
        buffers = Buffers.allocate(arena, self.variant, self.tiling, Split, followers=3 + 4 * widens)
        k, v = [narrow_ring(arena, tile, self.tiling) for tile in narrow] or (buffers.k, buffers.v)
        return buffers, k, v

    def _queries(self, q_map: TensorMap, qv_map: TensorMap, geometry: Geometry, address: Int64) -> Queries:
        if self.variant.e4m3_queries:
            return WidenedQueries(address, geometry.q, geometry.partition.packing)
        rows = geometry.partition.packing.rows
        q = Tma.bind(q_map, geometry.q, rows)
        return LatentQueries(q, Tma.bind(qv_map, geometry.qv, rows)) if self.variant.cache == "latent" else q

    def _kind_of_consumer(self, arena: Arena) -> Callable[..., Cached]:
        if self.variant.cache == "latent":
            return partial(Latent, relay=Relay.create(arena, LATENT_WORDS))
        if self.tiling.thin:
            return partial(Thin, results=arena.take(self.tiling.results_bytes(self.variant)))
        return Cached

    def _consumer(
        self,
        index: Int32,
        geometry: Geometry,
        at: Addresses,
        terms: Terms | None,
        buffers: Buffers,
        verdicts: Queue,
        kind: Callable[..., Cached],
        out_map: TensorMap,
        counters: Int64,
    ) -> Cached:
        variant, tiling, staged = self.variant, self.tiling, None
        if variant.cache == "latent":
            first = index * tiling.out_columns(variant)
            geometry = geometry._replace(out=geometry.out._replace(columns=geometry.out.columns - first))
            at = at._replace(out=at.out + Int64(2 * first))
        if buffers.out:
            staged = Staged(
                Tma.bind(out_map, geometry.out, geometry.partition.packing.rows),
                buffers.out.nth(index),
                index,
            )
        common = Consumer.parts(index, geometry, buffers, at.out, at.lse, staged, terms, variant, tiling)
        return kind(
            **common,
            **Pipelined.state(common["scoring"].unit, Boolean(True), None, variant, tiling),
            geometry=geometry,
            at=at,
            counters=counters + 4,  # after the tickets'
            verdicts=verdicts,
            score_descales=registers(2, Float32, 1.0),
            v_descale=registers(1, Float32, 1.0),
        )


def _prefetch(rings: list[Pages], work: Split, lap: int) -> None:
    for pages in rings:
        pages.prefetch(work, lap)


def _inspect(cache: Cache, window: Window, verdicts: Queue, work: Split) -> None:
    """Every tile checks all the keys that its request sees. Splits share that, as NaN survives a merge."""
    span = cache.span(work.sequence)
    first, last = window.band(Int32(0), work.used, span.used).reach(work.used)
    begin, end = (span.start + first + key for key in portion(last - first, work.index, work.count))
    verdicts.put(Verdict(Int32((span.rows > span.used) | cache.lacks(work.entry, begin, end))))
