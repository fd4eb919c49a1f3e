"""Incoherent processing: a random-sign Hadamard transform, which spreads an outlier over its whole row.

A quad holds a row: thread t has the 8 columns from 8t of every 32. The transform is a Kronecker product,
so it takes a butterfly for each power of two in the width, two of them across the quad. An odd factor of 3,
5 or 7 has no Hadamard matrix and takes a Hartley transform. Like them, that is its own inverse up to scale.
"""

import math
from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from flash3.kernels.hopper.dsl import select, thread
from flash3.kernels.quant.format import DEPTH, SIGNS


def flip_signs(values: Sequence[Float32]) -> list[Float32]:
    lane, flipped = thread() & 3, []
    for first in range(0, len(values), 8):
        word = (SIGNS >> (first // 8 * DEPTH)) & 0xFFFFFFFF
        bits = Int32(word - (word >> 31 << 32)) >> (8 * lane)
        for i, value in enumerate(values[first : first + 8]):
            flipped.append((value.bitcast(Int32) ^ ((bits << (31 - i)) & -(1 << 31))).bitcast(Float32))
    return flipped


def transform(values: Sequence[Float32]) -> list[Float32]:
    """Lengthens the row by the root of its width, which the caller folds into a scale."""
    values = _within_thread(list(values))
    for distance in (1, 2):
        sign = select((thread() & distance) == 0, Float32(1.0), Float32(-1.0))
        values = [cute.arch.shuffle_sync_bfly(value, distance) + sign * value for value in values]
    return values


def _within_thread(values: list[Float32]) -> list[Float32]:
    size = len(values)
    if size % 2 == 0:
        pairs = zip(_within_thread(values[::2]), _within_thread(values[1::2]), strict=True)
        return [value for even, odd in pairs for value in (even + odd, even - odd)]
    angle = 2 * math.pi / size
    return [
        sum(
            (values[k] * (math.cos(angle * j * k) + math.sin(angle * j * k)) for k in range(1, size)),
            values[0],
        )
        for j in range(size)
    ]
