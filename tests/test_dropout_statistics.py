"""Dropout's function behaves as independent draws would. test_dropout.py ties each path to that function.

Each statistic is standardised, so that it would be standard normal for independent draws.
"""

import math
from functools import cache
from itertools import combinations, product

import numpy as np
import pytest

from flash3.kernels import dropout_format
from tests import reference

LIMIT = 5  # standard deviations; one in two million
SEEDS = [(0, 0), (1, 1), (-1, 2**31 - 1), (0x1234567, -0x7654321)]
BATCH, HEADS, SIDE = 2, 4, 1024

RATES = pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
EVERY_SEED = pytest.mark.parametrize("seed", SEEDS, ids=str)


@cache
def draws(seed):
    return reference.dropout_draws(seed, range(BATCH), HEADS, SIDE, SIDE)


def standardised(seed, p, draws=draws):
    kept = draws(seed) >= dropout_format.threshold(p)
    return (kept.astype(np.float32) - np.float32(1 - p)) / np.float32(math.sqrt(p * (1 - p)))


def assert_centred(name, *factors):
    """The product of distinct, independent, standardised draws has mean 0 and variance 1."""
    terms = math.prod(factors)
    score = terms.sum(dtype=np.float64) / math.sqrt(terms.size)
    assert abs(score) < LIMIT, f"{name} is {score:.1f} deviations from independence"


def assert_normal(name, scores):
    """Sums of many draws have the variance that independence gives."""
    excess = (np.square(scores, dtype=np.float64).mean() - 1) / math.sqrt(2 / scores.size)
    assert abs(excess) < LIMIT + 1, f"the variance of {name} is {excess:.1f} deviations from 1"


def test_the_reference_has_the_same_constants():
    assert [list(row) for row in dropout_format.PAIR_FACTORS] == reference.PAIR_FACTORS
    assert all(factor % 2 for row in dropout_format.PAIR_FACTORS for factor in row)


def test_a_cells_draws_lie_on_a_fine_lattice():
    """The spectral test: no short integer combination of the four cancels, mod 2 ** 31 as draws are odd."""
    first, *others = (factor for row in dropout_format.PAIR_FACTORS for factor in row)
    assert first == 1
    reach = 200  # the best lattice in four dimensions has no such combination shorter than 256
    b, c = np.ix_(*[np.arange(-reach, reach + 1)] * 2)
    for a in range(reach + 1):
        rest = (a * others[0] + b * others[1] + c * others[2] + 2**30) % 2**31 - 2**30
        squares = rest**2 + a**2 + b**2 + c**2
        assert squares[squares > 0].min() > 150**2


@EVERY_SEED
@RATES
def test_the_rate_and_the_sums_of_rows_columns_and_tiles(seed, p):
    x = standardised(seed, p)
    assert_centred("the rate", x)
    assert_normal("row sums", x.sum(3) / math.sqrt(SIDE))
    assert_normal("column sums", x.sum(2) / math.sqrt(SIDE))
    assert_normal("sums over heads and rows", x.sum((1, 2)) / math.sqrt(HEADS * SIDE))
    assert_normal("tile sums", x.reshape(-1, 32, SIDE // 32, 32).sum((1, 3)) / 32)


@EVERY_SEED
@RATES
def test_neighbours_and_rectangles(seed, p):
    x = standardised(seed, p)
    for down, right in [(0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (2, 2), (1, 2), (3, 5), (8, 8), (64, 128)]:
        rows, keys = SIDE - down, SIDE - right
        corners = [x[..., i : i + rows, j : j + keys] for i, j in product((0, down), (0, right))]
        assert_centred(f"the pair {down} down and {right} right", corners[0], corners[3])
        if down and right:
            assert_centred(f"the antidiagonal of {down} by {right}", corners[1], corners[2])
            assert_centred(f"three corners of {down} by {right}", *corners[1:])
            assert_centred(f"the rectangle of {down} by {right}", *corners)


@EVERY_SEED
@RATES
def test_every_subset_of_a_cell(seed, p):
    x = standardised(seed, p)
    cell = {(i, j): x[..., i::2, j::2] for i, j in product((0, 1), repeat=2)}
    for size in range(1, 5):
        for subset in combinations(cell, size):
            assert_centred(f"the entries {subset} of a cell", *(cell[place] for place in subset))


@EVERY_SEED
@RATES
def test_heads_and_sequences(seed, p):
    x = standardised(seed, p).reshape(-1, SIDE, SIDE)
    for a, b in combinations(range(len(x)), 2):
        assert_centred(f"the masks {divmod(a, HEADS)} and {divmod(b, HEADS)}", x[a], x[b])


@pytest.mark.parametrize("seed", SEEDS[1:], ids=str)
@RATES
def test_the_transpose(seed, p):
    """Not for a seed of zeros, a fixed point of the hash: one head's rows and columns then share keys."""
    x, (rows, keys) = standardised(seed, p).reshape(-1, SIDE, SIDE), np.triu_indices(SIDE, 1)
    assert_centred("the transpose", x[:, rows, keys], x[:, keys, rows])


@EVERY_SEED
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_all_pairs_of_rows_and_of_columns(seed, p):
    x = standardised(seed, p)[0, 0]
    for name, lines in (("rows", x), ("columns", x.T)):
        scores = (lines @ lines.T)[np.triu_indices(SIDE, 1)] / math.sqrt(SIDE)
        assert_normal(f"correlations of {name}", scores)
        assert np.abs(scores).max() < 7.5, f"two {name} are {np.abs(scores).max():.1f} deviations alike"


@RATES
def test_seeds_that_differ_in_one_bit(p):
    def mask(first, second):
        return standardised((first, second), p, lambda seed: reference.dropout_draws(seed, [0], 2, 256, 256))

    base = mask(77, 99)
    for bit in range(32):
        assert_centred(f"bit {bit} of the first word", base, mask(77 ^ (1 << bit), 99))
        assert_centred(f"bit {bit} of the second word", base, mask(77, 99 ^ (1 << bit)))


@RATES
def test_one_place_over_many_seeds(p):
    seeds = np.random.default_rng(0).integers(-(2**31), 2**31, (4000, 2))
    x = standardised(
        seeds, p, lambda seeds: np.stack([reference.dropout_draws(x, [0], 1, 4, 4) for x in seeds])
    )
    for place, values in enumerate(x.reshape(len(seeds), -1).T):
        assert_centred(f"the rate at {divmod(place, 4)}", values)
