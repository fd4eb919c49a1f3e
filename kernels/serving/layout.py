"""The arguments of the kernels that work on a KV cache."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from flash3.kernels.hopper.dsl import load_or
from flash3.kernels.hopper.tma import Layout
from flash3.kernels.sequence import RowLayout
from flash3.kernels.work import Partition


class Paging(NamedTuple):
    """A contiguous cache has one page to a request, and no table."""

    batch: Int32
    pages: Int32
    page_size: Int32
    entries: Int32  # rows of the table, or pages if there is none
    table_stride: Int64
    capacity: Int32  # slots of a request
    rows_new: Int32  # of the tensor of new keys


class Requests(NamedTuple):
    """The arrays that describe the requests. Any may be null."""

    seqlen: Int32  # of every request, if there is no array
    seqlens: Int64
    page_table: Int64
    batch_idx: Int64
    leftpad: Int64
    cu_seqlens_q: Int64
    seqused_q: Int64
    cu_seqlens_new: Int64


class Descale(NamedTuple):
    """Strides, in bytes, of a float32 for each request and KV head."""

    batch_stride: Int64
    head_stride: Int64

    def read(self, address: Int64, request: Int32, head: Int32) -> Float32:
        offset = self.batch_stride * Int64(request) + self.head_stride * Int64(head)
        return load_or(address + offset, Float32(1.0), address != 0)


class Geometry(NamedTuple):
    """All that is the same for calls of one shape. A cache's batch is its pages."""

    q: Layout
    qv: Layout
    k: Layout
    v: Layout
    out: Layout
    lse: RowLayout
    partition: Partition
    paging: Paging
    piece: Int32  # keys that one TMA copy takes
    alignment: Int32  # of the slot at which it may start; 0 if pages are too small for TMA
    in_flight: Int32  # blocks of K, and of V, that a tile loads at once if no other reads them
    k_fetch: Int32  # bytes that L2 takes from DRAM at a time
    v_fetch: Int32
    max_splits: Int32
    wave_keys: Int32  # that a CTA must have for each split that it is to take
    merge_keys: Int32  # that a tile walks in the time that a merge takes
    q_descale: Descale
    k_descale: Descale
    v_descale: Descale
    scale: Float32  # positive
    sign: Float32  # of the scale, for an e4m3 cache


class Addresses(NamedTuple):
    q: Int64
    qv: Int64
    k: Int64
    v: Int64
    out: Int64
    workspace: Int64
    lse: Int64 = 0
    q_descale: Int64 = 0
    k_descale: Int64 = 0
    v_descale: Int64 = 0
