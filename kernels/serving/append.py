"""Before attention: writes new keys and values into the cache, and rotates the queries.

A CTA takes one token of one tensor, and a thread 8 columns of a head at a time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from flash3.kernels.hopper.dsl import (
    divide,
    jit,
    select,
    start_after_previous_kernel,
)
from flash3.kernels.hopper.tma import Box, Layout
from flash3.kernels.quant.casts import BYTES, read_floats, write_floats
from flash3.kernels.sequence import Sequences, Slots
from flash3.kernels.serving.cache import Cache
from flash3.kernels.serving.layout import Descale, Paging, Requests

THREADS = 128


class Move(NamedTuple):
    source: Layout
    target: Layout
    descale: Descale
    tokens: Int32  # of the source; 0 leaves it alone


class Rotary(NamedTuple):
    dim: Int32  # 0 if nothing turns
    rows: Int32  # of the tables, which are contiguous
    advances: Int32  # 0 if all of a request's queries turn by the same angle


class Geometry(NamedTuple):
    k: Move
    v: Move
    q: Move
    paging: Paging
    rotary: Rotary


class Ends(NamedTuple):
    source: Int64
    target: Int64
    descale: Int64


class Addresses(NamedTuple):
    k: Ends
    v: Ends
    q: Ends
    cos: Int64
    sin: Int64


class Call(NamedTuple):
    geometry: Geometry
    at: Addresses
    requests: Requests


@dataclass(frozen=True)
class Append:
    dtype: str  # of q, and of the new keys and values
    cache_dtype: str
    table_dtype: str = ""  # of the rotary tables, if there are any
    interleaved: bool = False

    @jit
    def launch(self, geometry: Geometry, at: Addresses, requests: Requests, stream: CUstream) -> None:
        ctas = geometry.k.tokens + geometry.v.tokens + geometry.q.tokens
        kernel = self.flash3_append(Call(geometry, at, requests))
        kernel.launch(
            grid=[ctas],
            block=[THREADS],
            stream=stream,
            min_blocks_per_mp=8,
            preferred_smem_carveout=10,
            use_pdl=True,
        )

    @cute.kernel
    def flash3_append(self, call: Call) -> None:
        start_after_previous_kernel()
        token, count = cute.arch.block_idx()[0], call.geometry.k.tokens
        if token < count:
            self._store("k", call, token)
        elif token < 2 * count:
            self._store("v", call, token - count)
        else:
            self._prepare_query(call, token - 2 * count)

    @jit
    def _store(self, name: Constexpr[str], call: Call, token: Int32) -> None:
        cache = Cache(call.geometry.paging, call.requests)
        source, step, real = _find(cache.new, token)
        slot = cache.held(source.batch) + step
        page, row = cache.locate(cache.entry(source.batch), slot, real & (slot < cache.paging.capacity))
        if page >= 0:
            self._move(name, call, source, source._replace(batch=page, row=row), slot)

    @jit
    def _prepare_query(self, call: Call, token: Int32) -> None:
        geometry, requests = call.geometry, call.requests
        queries = Sequences(
            geometry.paging.batch, geometry.q.source.rows, requests.cu_seqlens_q, requests.seqused_q
        )
        box, step, real = _find(queries, token)
        position = Cache(geometry.paging, requests).held(box.batch) + step * geometry.rotary.advances
        if real:
            self._move("q", call, box, box, cutlass.min(position, geometry.rotary.rows - 1))

    @jit
    def _move(self, name: Constexpr[str], call: Call, source: Box, target: Box, position: Int32) -> None:
        move = getattr(call.geometry, name)
        chunks = (move.source.columns + 7) >> 3
        for index in cutlass.range(cute.arch.thread_idx()[0], move.source.heads * chunks, THREADS, unroll=1):
            head, chunk = divide(index, chunks)
            self._move_chunk(
                name, call, source._replace(head=head), target._replace(head=head), 8 * chunk, position
            )

    def _move_chunk(
        self, name: str, call: Call, source: Box, target: Box, column: Int32, position: Int32
    ) -> None:
        move, at = getattr(call.geometry, name), getattr(call.at, name)
        row = at.source + move.source.offset(source)
        values = read_floats(row, column, self.dtype, 8)
        if self.table_dtype and name != "v":
            values = self._rotate(call, values, row, column, position)
        dtype = self.cache_dtype if name != "q" else "bf16" if self.dtype == "e4m3" else self.dtype
        if dtype == "e4m3" != self.dtype:
            descale = move.descale.read(at.descale, source.batch, source.head)
            values = [value / descale for value in values]
        write_floats(at.target + move.target.offset(target), column, dtype, values)

    def _rotate(
        self, call: Call, values: list[Float32], row: Int64, column: Int32, position: Int32
    ) -> list[Float32]:
        """Each value becomes x cos + y sin, where y is its partner, negated if x is the pair's first."""
        half = call.geometry.rotary.dim >> 1
        turns, repeats = column < 2 * half, 2 if self.interleaved else 1
        if self.interleaved:
            angle, partners = column >> 1, [values[i - 1] if i & 1 else -values[i + 1] for i in range(8)]
        else:
            first = column < half
            angle, others = select(first, column, column - half), column + select(first, half, -half)
            partners = [select(first, -y, y) for y in read_floats(row, others, self.dtype, 8, turns)]
        start = Int64(position) * Int64(half * BYTES[self.table_dtype])
        cos, sin = (
            read_floats(table + start, angle, self.table_dtype, 8 // repeats, turns) for table in call.at[-2:]
        )
        return [
            select(turns, x * cos[i // repeats] + y * sin[i // repeats], x)
            for i, (x, y) in enumerate(zip(values, partners, strict=True))
        ]


def _find(sequences: Sequences, token: Int32) -> tuple[Box, Int32, Boolean]:
    """A token's place in its tensor and in its request, and whether a request uses it."""
    slots = Slots(Int32(0), select(sequences.packed, 0, sequences.extent))
    request = slots.owner(token, sequences, 1)
    span, row = sequences.span(request), token - request * slots.sequence_stride
    step = row - span.start
    return Box(request, row, Int32(0), row), step, (step >= 0) & (step < span.used)
