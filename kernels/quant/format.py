"""The constants that define 8-bit attention, shared by the kernels and their simulation."""

import random

KEY_BLOCK = 128  # keys, from the start of their sequence, that share a scale of K, of V and of a row of P
DEPTH = 32  # of an 8-bit WGMMA; Q and K are padded with zeros to a multiple of it, before the rotation
LARGEST = {"e4m3": 448.0, "int8": 127.0}  # what a block's largest magnitude becomes
LEAST_PEAK = 2.0**-110  # stands in for the largest magnitude of a block of zeros
CODES_PER_OCTAVE = 8  # of e4m3, whose byte is therefore close to 8 log2 of its value, plus a constant
# The byte of a row's largest P in each block. The values of other bytes stray evenly to both sides of the
# powers of two through this one, so rounding a logarithm to a byte favours no key.
TOP_CODE = 0x7E
CENTRE_SAMPLES = 256  # K's centre is the mean of this many evenly spaced keys, or of all if they are fewer
SIGNS = random.Random(3).getrandbits(256)  # a set bit c negates column c before the transform


def padded(dim: int) -> int:
    return -(-dim // DEPTH) * DEPTH
