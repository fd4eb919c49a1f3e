"""Summarises a boolean attn_mask: a CTA says of one cell whether some of its entries are True, and all."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int8, Int32, Int64, cute

from flash3.kernels.config import CELL
from flash3.kernels.hopper.dsl import (
    ceil_div,
    divide,
    global_array,
    jit,
    load_global,
    ptx,
    select,
    start_after_previous_kernel,
)
from flash3.kernels.hopper.fragment import fold
from flash3.kernels.sparse import ALL, SOME
from flash3.kernels.terms import Strides

STRETCH = 16  # keys of one row that a thread reads
TRUES = 0x01010101


class Geometry(NamedTuple):
    strides: Strides
    heads: Int32
    queries: Int32
    keys: Int32
    cells: Int32


@dataclass(frozen=True)
class Summary:
    @jit
    def launch(self, geometry: Geometry, mask: Int64, summary: Int64, stream: CUstream) -> None:
        kernel = self.flash3_summarise(geometry, mask, summary)
        kernel.launch(grid=[geometry.cells], block=[CELL * CELL // STRETCH], stream=stream, use_pdl=True)

    @cute.kernel
    def flash3_summarise(self, geometry: Geometry, mask: Int64, summary: Int64) -> None:
        start_after_previous_kernel()
        index, (row, run) = cute.arch.block_idx()[0], divide(cute.arch.thread_idx()[0], CELL // STRETCH)
        rest, key = divide(index, ceil_div(geometry.keys, CELL))
        rest, query = divide(rest, ceil_div(geometry.queries, CELL))
        query, key = query * CELL + row, key * CELL + run * STRETCH
        address = mask + geometry.strides.offset(*divide(rest, geometry.heads), query, key)
        count = select(query < geometry.queries, geometry.keys - key, 0)

        some, every = Boolean(False), Boolean(True)
        if (count >= STRETCH) & (geometry.strides.key == 1) & (address & (STRETCH - 1) == 0):
            words = load_global(address, 4)
            some, every = fold(words, operator.or_) != 0, fold(words, operator.and_) == TRUES
        elif count > 0:
            some, every = _read_bytes(address, geometry.strides.key, count)
        state = SOME * Int32(_over_cta("or", some)) + ALL * Int32(_over_cta("and", every))
        if cute.arch.thread_idx()[0] == 0:
            global_array(summary, Int8)[index] = Int8(state)


def _read_bytes(address: Int64, stride: Int64, count: Int32) -> tuple[Boolean, Boolean]:
    places = (address + stride * Int64(select(i < count, i, 0)) for i in range(STRETCH))
    flags = [ptx("ld.global.u8 $0, [$1];", place, returns=[Int32])[0] != 0 for place in places]
    return fold(flags, operator.or_), fold(flags, operator.and_)


def _over_cta(operation: str, flag: Boolean) -> Boolean:
    return ptx(f"bar.red.{operation}.pred $0, 0, $1;", flag, returns=[Boolean])[0]
