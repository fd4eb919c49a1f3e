"""The quantiser: one launch reads Q, K and V once, and writes them in 8 bits with their scales.

A CTA holds one block in registers from load to store. With `restores` it writes what the 8-bit values
stand for instead, in the inputs' type and basis, for the backward pass.
"""

import operator
from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from flash3.kernels.config import ROWS
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import (
    divide,
    jit,
    load_global,
    ptx,
    select,
    start_after_previous_kernel,
    store_global,
    thread,
    warp,
)
from flash3.kernels.hopper.fragment import HALVES, Accumulator, across_quad, pair_up, unpack
from flash3.kernels.hopper.tma import Box, Layout
from flash3.kernels.quant.block import WARPS, Block, find_block, larger, magnitude
from flash3.kernels.quant.casts import pack, rounded
from flash3.kernels.quant.format import DEPTH, LARGEST
from flash3.kernels.quant.layout import Addresses, Call, Geometry
from flash3.kernels.quant.rotation import flip_signs, transform
from flash3.kernels.quant.scales import locate_record
from flash3.kernels.quant.values import transpose_values
from flash3.kernels.sequence import OwnRows, RowValues

SCRATCH_BYTES = 4 * WARPS


@dataclass(frozen=True)
class Quantiser:
    dtype: str  # of the inputs. If that is "e4m3", V is only transposed, and the descales become scales
    dim: int  # both padded
    dim_v: int
    format: str = "e4m3"
    rotates: bool = False
    centres: bool = False
    restores: bool = False

    @jit
    def launch(self, geometry: Geometry, at: Addresses, stream: CUstream) -> None:
        ctas = geometry.slots_k.count * geometry.k.heads
        if cutlass.const_expr(self.dtype != "e4m3"):
            ctas = 2 * ctas + geometry.slots_q.count * geometry.q.heads
        # Two CTAs to an SM let one compute while the other loads, where their blocks fit in its registers.
        resident = 2 if max(self.dim, self.dim_v) <= 128 and not self.restores else 1
        self.flash3_quantise(Call(geometry, at)).launch(
            grid=[ctas],
            block=[32 * WARPS],
            smem=SCRATCH_BYTES,
            stream=stream,
            min_blocks_per_mp=resident,
            preferred_smem_carveout=10,  # per cent; the DSL would otherwise ask a device
            use_pdl=True,
        )

    @cute.kernel
    def flash3_quantise(self, call: Call) -> None:
        scratch = Arena(SCRATCH_BYTES).take(SCRATCH_BYTES)
        start_after_previous_kernel()
        index, count = cute.arch.block_idx()[0], call.geometry.slots_k.count * call.geometry.k.heads
        if index < count:
            self._run("v", call, index, scratch)
        elif cutlass.const_expr(self.dtype != "e4m3"):
            if index < 2 * count:
                self._run("k", call, index - count, scratch)
            else:
                self._run("q", call, index - 2 * count, scratch)

    @jit
    def _run(self, name: Constexpr[str], call: Call, index: Int32, scratch: Int32) -> None:
        block = _find(name, call, index, scratch)
        if block.target.row < block.target.end:
            if cutlass.const_expr(name == "v" and not self.restores):
                transpose_values(call, block, self.dtype, self.dim_v)
            else:
                self._rows(name, call, block)

    def _rows(self, name: str, call: Call, block: Block) -> None:
        """A quad takes two rows, and each warpgroup 64."""
        rows, (geometry, at) = OwnRows.unpacked(), call
        source, target = (x._replace(row=x.row + (warp() >> 2) * ROWS) for x in (block.source, block.target))
        dim, kind = (self.dim_v, "e4m3") if name == "v" else (self.dim, self.format)
        rotates = self.rotates and name != "v"
        stretch = dim**0.5 if rotates else 1.0

        x = Accumulator.allocate(dim)  # for its two rows; the columns are in the order of OwnRows.read
        words = [rows.read(getattr(at, name), getattr(geometry, name), source, half, dim) for half in HALVES]
        centre = self._read_centre(name, call, source) if self.centres and name != "v" else None
        for half in HALVES:
            x.set_row(half, unpack(words[half], self.dtype))
        if centre and name == "q":
            _note_shifts(call, x, centre, source)
        elif centre:
            _subtract_centre(x, centre, source)
        for half in HALVES if rotates else ():
            x.set_row(half, transform(flip_signs(x.row(half))))

        peaks = [magnitude(x.row(half)) for half in HALVES]
        peaks = self._row_peaks(block, *peaks) if name == "q" else [block.peak(larger(*peaks))] * 2
        for half in HALVES:
            factor, scale = LARGEST[kind] / peaks[half], peaks[half] * (1 / (LARGEST[kind] * stretch))
            values = [value * factor for value in x.row(half)]
            if self.restores:
                values = flip_signs(transform(rounded(values, kind))) if rotates else rounded(values, kind)
                result = pair_up([value * (scale * (1 / stretch)) for value in values], self.dtype)
            else:
                result = pack(values, kind)
            _write(getattr(at, f"{name}_out"), getattr(geometry, f"{name}_out"), target, half, result, dim)
            if name == "q":
                RowValues(at.scales.rows, geometry.lse).write(
                    rows.at(target, half), scale, rows.inside(target, half)
                )
        if name == "k" and not self.restores:
            record = locate_record(at.scales.blocks, block.slot, source.head, geometry.k.heads)
            ptx("@$2 st.global.f32 [$0], $1;", record, scale, cute.arch.thread_idx()[0] == 0)

    @jit
    def _row_peaks(self, block: Block, upper: Float32, lower: Float32) -> list[Float32]:
        upper, lower = across_quad(upper, larger), across_quad(lower, larger)
        if block.head_peak != 0:
            upper = block.peak(larger(upper, lower))
            lower = upper
        return [upper, lower]

    def _read_centre(self, name: str, call: Call, box: Box) -> list[Float32]:
        group = divide(getattr(call.geometry, name).heads, call.geometry.k.heads)[0]
        address = call.centre(box.batch, divide(box.head, group)[0]) + Int64(32 * (thread() & 3))
        offsets = [4 * (first + i) for first in range(0, self.dim, DEPTH) for i in (0, 4)]
        return [word.bitcast(Float32) for offset in offsets for word in load_global(address + offset, 4)]


def _subtract_centre(k: Accumulator, centre: list[Float32], box: Box) -> None:
    for half in HALVES:
        present = select(OwnRows.unpacked().inside(box, half), Float32(1.0), Float32(0.0))
        k.set_row(half, [value - present * mean for value, mean in zip(k.row(half), centre, strict=True)])


def _note_shifts(call: Call, q: Accumulator, centre: list[Float32], box: Box) -> None:
    rows, shifts = OwnRows.unpacked(), RowValues(call.at.scales.shifts, call.geometry.lse)
    for half in HALVES:
        shift = across_quad(sum(map(operator.mul, q.row(half), centre), Float32(0.0)), operator.add)
        shifts.write(rows.at(box, half), shift, rows.inside(box, half))


def _find(name: str, call: Call, index: Int32, scratch: Int32) -> Block:
    geometry, peaks = call.geometry, call.at.peaks
    peaks = select(
        peaks == 0, peaks, peaks + Int64(geometry.batch * geometry.k.heads) * (4 * "vkq".index(name))
    )
    if name == "q":
        return find_block(index, call.queries, geometry.slots_q, geometry.q.heads, peaks, scratch)
    return find_block(index, call.keys, geometry.slots_k, geometry.k.heads, peaks, scratch)


def _write(address: Int64, layout: Layout, box: Box, half: int, words: list[Int32], dim: int) -> None:
    """The inverse of OwnRows.read, for values of one byte or two."""
    rows, column, size = OwnRows.unpacked(), (thread() & 3) * 8, 16 * len(words) // dim
    address += layout.offset(rows.at(box, half)) + Int64(size * column)
    for first in range(0, dim, DEPTH):
        inside = rows.inside(box, half) & (first + column < layout.columns)
        store_global(address + size * first, words[first * size // 16 :][: 2 * size], inside)
