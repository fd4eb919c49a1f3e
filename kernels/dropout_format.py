"""Which weights dropout keeps. The kernels and the portable path both follow this, bit for bit.

In wrapping uint32 arithmetic, for sequence b, query head h, and positions i and j within the sequence:

    mix(x):  x ^= x >> 16;  x *= MIX_FACTORS[0];  x ^= x >> 15;  x *= MIX_FACTORS[1];  x ^= x >> 16
    row    = mix(mix(mix(seed[0] + b) + h) ^ (i >> 1)) | 1
    column = mix(mix(seed[1] + b) ^ (j >> 1)) | 1
    kept   = row * column * PAIR_FACTORS[i & 1][j & 1] >= threshold(p)

A thread holds scores in pairs along one side or the other, so it hashes once a pair, and multiplies once
a score. `mix` is Chris Wellons's lowbias32, which is in the public domain.
"""

MIX_SHIFTS = (16, 15, 16)
MIX_FACTORS = (0x7FEB352D, 0x846CA68B)

# The four draws of a 2 x 2 cell are one number times these, so they lie on a lattice. Powers of a multiplier
# that does well in the spectral test make it a fine and even one.
_MULTIPLIER = 0x93D765DD
PAIR_FACTORS = tuple(tuple(pow(_MULTIPLIER, 2 * i + j, 2**32) for j in (0, 1)) for i in (0, 1))


def threshold(p: float) -> int:
    return min(round(p * 2**32), 2**32 - 1)
