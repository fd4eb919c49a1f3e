"""V as an 8-bit WGMMA needs it: each block transposed, and its keys in the order in which threads hold P.

Of every 16 keys, that order is 0 1 8 9, 2 3 10 11, 4 5 12 13, 6 7 14 15. A warp takes 32 keys as four 8 x 8
matrices for each 8 columns, and picks each matrix's rows so that transposing leaves 8 adjacent bytes in
every thread.
"""

from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.hopper.dsl import load_global, ptx, select, store_global, warp
from flash3.kernels.hopper.fragment import transpose_matrix, unpack
from flash3.kernels.hopper.tma import Box
from flash3.kernels.quant.block import Block, magnitude
from flash3.kernels.quant.casts import pack, widen
from flash3.kernels.quant.format import LARGEST
from flash3.kernels.quant.layout import Call
from flash3.kernels.quant.scales import locate_record

MATRICES = range(4)
SPAN = 64  # columns that the CTA's two warpgroups take at once


def transpose_values(call: Call, block: Block, dtype: str, dim_v: int) -> None:
    row, quad_lane = cute.arch.lane_idx() >> 2, cute.arch.lane_idx() & 3
    firsts = [first + (warp() >> 2) * (SPAN // 2) for first in range(0, dim_v, SPAN)]
    keys = [16 * (row >> 2) + 8 * (m & 1) + 2 * (row & 2) + (m & 2) + (row & 1) for m in MATRICES]
    loaded = [
        [_read(call, block.source, key, first + 8 * quad_lane, dtype) for key in keys] for first in firsts
    ]

    columns: list[tuple[Int32, list[Float32]]] = []
    for first, matrices in zip(firsts, loaded, strict=True):
        for pair, words in enumerate(
            zip(*(widen(x) if dtype == "e4m3" else x for x in matrices), strict=True)
        ):
            values = unpack([transpose_matrix(word) for word in words], "f16" if dtype == "e4m3" else dtype)
            columns.append((first + 4 * (row & 6) + 2 * pair + (row & 1), values))

    layout, head = call.geometry.v_out, block.source.head
    record, leads = (
        locate_record(call.at.scales.blocks, block.slot, head, layout.heads),
        cute.arch.thread_idx()[0] == 0,
    )
    if dtype == "e4m3":
        factor = 1.0
        q, k, v = (
            _descale(call, block.source, x) for x in (call.at.q_descale, call.at.k_descale, call.at.v_descale)
        )
        ptx("@$3 st.global.v2.f32 [$0], {$1, $2};", record, q * k, v, leads)
    else:
        peak = block.peak(magnitude([value for _, values in columns for value in values]))
        factor = LARGEST["e4m3"] / peak
        ptx("@$2 st.global.f32 [$0+4], $1;", record, peak * (1 / LARGEST["e4m3"]), leads)
    origin = call.at.v_out + Int64(32 * (warp() & 3) + 8 * quad_lane)
    for column, values in columns:
        address = origin + layout.offset(Box(block.slot, column, head, layout.rows))
        store_global(address, pack([value * factor for value in values], "e4m3"), column < layout.rows)


def _read(call: Call, box: Box, key: Int32, column: Int32, dtype: str) -> list[Int32]:
    """8 columns of one of the warp's keys."""
    layout, size = call.geometry.v, 1 if dtype == "e4m3" else 2
    box = box._replace(row=box.row + 32 * (warp() & 3) + key)
    address = call.at.v + layout.offset(box) + Int64(size * column)
    return load_global(address, 2 * size, (box.row < box.end) & (column < layout.columns))


def _descale(call: Call, box: Box, address: Int64) -> Float32:
    index = Int64(box.batch * call.geometry.k.heads + box.head)
    return select(address == 0, 1.0, load_global(address + 4 * index, 1, address != 0)[0].bitcast(Float32))
