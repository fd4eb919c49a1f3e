"""The arguments of the quantiser's kernels."""

from typing import NamedTuple

from cutlass import Int32, Int64

from flash3.kernels.hopper.tma import Layout
from flash3.kernels.quant.scales import ScaleAddresses
from flash3.kernels.sequence import RowLayout, Sequences, Slots

CENTRE_COLUMNS = 256  # of every centre, whatever the head dim


class Geometry(NamedTuple):
    """All that is the same for calls of one shape."""

    q: Layout
    k: Layout
    v: Layout
    q_out: Layout
    k_out: Layout
    v_out: Layout  # in 8 bits, a batch of slots whose rows are V's columns
    lse: RowLayout
    batch: Int32
    slots_q: Slots  # of KEY_BLOCK rows: a CTA takes one head of one
    slots_k: Slots


class Addresses(NamedTuple):
    q: Int64
    k: Int64
    v: Int64
    q_out: Int64
    k_out: Int64
    v_out: Int64
    scales: ScaleAddresses
    centres: Int64  # (sequence, KV head, column); null without centring
    peaks: Int64  # (sequence, head of q, k or v); null unless scales are by head
    q_descale: Int64  # (sequence, KV head); null if all are 1
    k_descale: Int64
    v_descale: Int64
    cu_seqlens_q: Int64
    cu_seqlens_k: Int64
    seqused_q: Int64
    seqused_k: Int64


class Call(NamedTuple):
    geometry: Geometry
    at: Addresses

    @property
    def queries(self) -> Sequences:
        return Sequences(self.geometry.batch, self.geometry.q.rows, self.at.cu_seqlens_q, self.at.seqused_q)

    @property
    def keys(self) -> Sequences:
        return Sequences(self.geometry.batch, self.geometry.k.rows, self.at.cu_seqlens_k, self.at.seqused_k)

    def centre(self, sequence: Int32, head: Int32) -> Int64:
        return self.at.centres + Int64(sequence * self.geometry.k.heads + head) * (4 * CENTRE_COLUMNS)
