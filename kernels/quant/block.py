"""What the quantiser's CTA does whatever its tensor: find its block of rows, and that block's peak."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flash3.kernels.hopper.dsl import divide, global_array, jit, load_shared, ptx, select, store_shared, warp
from flash3.kernels.hopper.fragment import fold
from flash3.kernels.hopper.tma import Box
from flash3.kernels.quant.format import KEY_BLOCK, LEAST_PEAK
from flash3.kernels.sequence import Sequences, Slots

WARPS = 8


def larger(a: Float32, b: Float32) -> Float32:
    """Keeps NaN, which then reaches the output through the scale."""
    return cute.arch.fmax(a, b, nan=True)


def magnitude(values: list[Float32]) -> Float32:
    return fold([Float32(LEAST_PEAK), *map(cute.math.abs, values)], larger)


@dataclass(frozen=True)
class Block:
    """KEY_BLOCK rows of one head of one sequence."""

    slot: Int32
    source: Box
    target: Box  # takes in the unused rows too, which become zeros
    head_peak: Int64  # where the whole head's peak gathers; null unless scales are by head
    scratch: Int32

    @jit
    def peak(self, own: Float32) -> Float32:
        """The largest of all threads' magnitudes; by head, of all that any CTA has seen so far."""
        bits = ptx("redux.sync.max.s32 $0, $1, -1;", own.bitcast(Int32), returns=[Int32])[0]
        if (self.head_peak != 0) & (cute.arch.lane_idx() == 0):
            bits = cutlass.max(bits, cute.arch.atomic_max(global_array(self.head_peak, Int32).iterator, bits))
        store_shared(self.scratch + 4 * warp(), [bits], cute.arch.lane_idx() == 0)
        cute.arch.sync_threads()
        peaks = [load_shared(self.scratch + 4 * i, [Int32])[0] for i in range(WARPS)]
        return fold(peaks, cutlass.max).bitcast(Float32)


def find_block(
    index: Int32, sequences: Sequences, slots: Slots, heads: Int32, peaks: Int64, scratch: Int32
) -> Block:
    """Heads vary fastest, so that CTAs that run together read adjacent memory."""
    slot, head = divide(index, heads)
    sequence = slots.owner(slot, sequences, KEY_BLOCK)
    span = sequences.span(sequence)
    # A slot before the first sequence's is as empty as one after the last's.
    blocks = slot - slots.first(sequence, span.start, KEY_BLOCK)
    row = span.start + select(blocks < 0, span.rows, blocks * KEY_BLOCK)
    source, target = (Box(sequence, row, head, span.start + rows) for rows in (span.used, span.rows))
    return Block(
        slot, source, target, select(peaks == 0, peaks, peaks + 4 * Int64(sequence * heads + head)), scratch
    )
