"""The constants that define 8-bit attention, shared by the kernels and their simulation."""

import random

KEY_BLOCK = 128  # keys, from the start of their sequence, that share a scale of K, of V and of a row of P
DEPTH = 32  # of an 8-bit WGMMA; Q and K are padded with zeros to a multiple of it, before the rotation
LARGEST = {"e4m3": 448.0, "int8": 127.0}  # what a block's largest magnitude becomes
LEAST_PEAK = 2.0**-110  # stands in for the largest magnitude of a block of zeros
TOP_WEIGHT = 256.0  # what a row's largest P in each block becomes
CENTRE_SAMPLES = 256  # K's centre is the mean of this many evenly spaced keys, or of all if they are fewer
SIGNS = random.Random(3).getrandbits(256)  # a set bit c negates column c before the transform


def padded(dim: int) -> int:
    return -(-dim // DEPTH) * DEPTH
