"""Where the scales of 8-bit operands lie, and how those of a block of keys reach the consumers."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from flash3.kernels.config import SCALE_BYTES
from flash3.kernels.hopper.dsl import ELECT, load_shared, ptx
from flash3.kernels.hopper.ring import Ring
from flash3.kernels.sequence import RowValues


class ScaleAddresses(NamedTuple):
    rows: Int64  # Q's scales, laid out as the LSE; null if all are 1
    shifts: Int64  # what centring K took from each row's scores, laid out alike; may be null
    blocks: Int64  # K's and V's scale, in a record for each (slot, KV head)


def locate_record(blocks: Int64, slot: Int32, head: Int32, heads: Int32) -> Int64:
    return blocks + (Int64(slot) * Int64(heads) + Int64(head)) * SCALE_BYTES


@dataclass(frozen=True)
class Scales:
    rows: RowValues
    shifts: RowValues
    blocks: Int64
    heads_kv: Int32
    ring: Ring  # K's: a block's record lands with its keys
    stages: Int32  # the records' place in shared memory

    def fill(self, slot: Int32, head: Int32) -> None:
        source = locate_record(self.blocks, slot, head, self.heads_kv)
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        self.ring.expect(SCALE_BYTES)
        ptx(f"{{ {ELECT} {copy} [$0], [$1], {SCALE_BYTES}, [$2]; }}", self._record, source, self.ring.full)

    def of_stage(self) -> list[Float32]:
        return load_shared(self._record, [Float32] * 2)

    @property
    def _record(self) -> Int32:
        return self.stages + self.ring.stage * SCALE_BYTES
