"""The simulation against the recipe written out plainly, and the quantising kernels against it."""

import math
from itertools import product

import pytest
import torch

from flash3 import Recipe, dispatch
from flash3.kernels.quant.format import SIGNS
from flash3.portable.eight_bit import PortableEightBit
from flash3.portable.mask import Mask
from flash3.portable.rounding import rotation
from flash3.problem import E4M3, Lengths
from tests import reference
from tests.cases import DEVICE, PoisonedMemory, compute, full, packed, padded, ragged, run, unused_rows
from tests.eight_bit import check, problem_of, rms
from tests.test_8bit import LAYOUTS, SWITCHED
from tests.test_portable import Watcher

EVERY_RECIPE = [
    Recipe(*each) for each in product(("e4m3", "int8"), ("block", "head"), (True, False), (True, False))
]


def rounded(x, format, span):
    largest = x.new_tensor(127 if format == "int8" else 448)
    parts = []
    for block in x.split(span):
        peak = block.abs().max()
        scaled = block * (largest / peak)
        parts.append((scaled.round() if format == "int8" else scaled.to(E4M3).float()) * (peak / largest))
    return torch.cat(parts)


def one_head(q, k, v, recipe, **mask):
    scale, count = q.shape[1] ** -0.5, min(len(k), 256)
    centre = k[[i * len(k) // count for i in range(count)]].mean(0) * recipe.centre
    shift, k = q @ centre, k - centre
    if recipe.rotate:
        q, k = (x @ rotation(x.shape[1], x.device) for x in (q, k))
    span_q, span_k = (1, 128) if recipe.scales == "block" else (len(q), len(k))
    q, k, v = rounded(q, recipe.format, span_q), rounded(k, recipe.format, span_k), rounded(v, "e4m3", span_k)
    s = (scale * q @ k.T).masked_fill(~reference.visible(len(q), len(k), q.device, **mask), -math.inf)
    lse, weights = s.logsumexp(1, keepdim=True), []
    for block in s.split(128, 1):
        top = block.amax(1, keepdim=True)
        codes = (126 + 8 * (block - top) / math.log(2)).nan_to_num().clamp(min=0).round()
        weights.append(codes.to(torch.uint8).view(E4M3).float() * (top - lse).exp())
    weights = torch.cat(weights, 1)
    return weights @ v / weights.sum(1, keepdim=True), lse[:, 0] + scale * shift


@pytest.mark.parametrize("recipe", EVERY_RECIPE, ids=str)
@pytest.mark.parametrize(
    "rows",
    [
        (full(1, 90), full(1, 420)),
        (packed([30, 90]), packed([70, 420], before=5)),
        (packed([30, 90]), padded([70, 420], 430)),
    ],
)
def test_the_simulation_follows_the_recipe(recipe, rows):
    case = ragged(*rows, heads=4, heads_kv=2, dim=40, dtype=torch.float32)
    case.k.add_(1)
    results = run(case, False, precision=recipe, window_size=(200, 0))
    queries, keys = (slice(first, first + used) for first, used in (case.spans_q[-1], case.spans_k[-1]))
    q, k, v = (x.flatten(0, -3) for x in case.qkv)
    out, lse = one_head(q[queries, 2], k[keys, 1], v[keys, 1], recipe, window_size=(200, 0))
    assert rms(results["out"].flatten(0, -3)[queries, 2] - out) < 2e-3 * rms(out)  # a rounding may flip
    assert rms(results["lse"].mT.flatten(0, -2)[queries, 2] - lse) < 3e-4


@pytest.mark.parametrize(
    ("dim", "odd", "power"), [(8, 1, 32), (72, 3, 32), (160, 5, 32), (192, 3, 64), (256, 1, 256)]
)
def test_the_rotation(dim, odd, power):
    def entry(row, column):
        angle = 2 * math.pi * (row // power) * (column // power) / odd
        flips = (SIGNS >> row & 1) + (row & column & (power - 1)).bit_count()
        return (-1) ** flips * (math.cos(angle) + math.sin(angle)) / math.sqrt(odd * power)

    matrix = rotation(dim, DEVICE).cpu()
    expected = [[entry(row, column) for column in range(odd * power)] for row in range(dim)]
    torch.testing.assert_close(matrix, torch.tensor(expected))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(dim))


@pytest.mark.parametrize("rows", [lambda size: full(1, size), lambda size: packed([size - 9, 9])])
def test_memory_is_linear(rows):
    def largest(size):
        with Watcher() as watcher:
            compute(
                ragged(rows(size), heads=1, dim=4, dtype=torch.float32),
                False,
                precision="int8",
                window_size=(9, 0),
            )
        return watcher.largest

    assert largest(4096) <= 2 * largest(2048)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_batches_without_reading_the_lengths(layout, monkeypatch):
    monkeypatch.setattr(Mask, "_seen_by", lambda mask, rows: (range(mask.total_keys), range(0)))
    check(ragged(*LAYOUTS[layout], dtype=torch.float32), "int8", causal=True)


@pytest.mark.hopper
@pytest.mark.parametrize("layout", ["packed", "packed with seqused", "padded"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        *((mode, {}) for mode in ("fp8", "int8", *SWITCHED)),
        ("int8", {"dtype": torch.float16}),
        ("fp8", {"dim": 8}),
        ("int8", {"dim": 72}),
        ("fp8", {"dim": 96}),
        ("int8", {"dim": 128}),
        ("int8", {"dim": 192, "dim_v": 128}),
        ("fp8", {"dim": 256}),
    ],
    ids=str,
)
def test_the_round_trip_is_the_simulated_one(layout, mode, sizes):
    case = ragged(*LAYOUTS[layout], heads=6, heads_kv=2, **sizes)
    case.k.add_(1)
    problem, lengths = problem_of(case, precision=mode), Lengths(**case.lengths)
    with PoisonedMemory():
        actual = dispatch._choose_eight_bit_path(problem).round_trip(*case.qkv, lengths)
    wanted = PortableEightBit(problem).round_trip(*case.qkv, lengths)

    def used(x, spans):
        return x.float().masked_select(~unused_rows(x, spans))

    for name, spans in (("q", case.spans_q), ("k", case.spans_k), ("v", case.spans_k)):
        x, y = getattr(actual, name), getattr(wanted, name)
        assert (x.shape, x.dtype) == (y.shape, y.dtype), name
        # A fifth of the rounding.
        allowed = 0.002 if name != "v" and problem.recipe.format == "int8" else 0.005
        assert rms(used(x, spans) - used(y, spans)) < allowed * rms(used(y, spans)), name
    if wanted.centre is None:
        assert actual.centre is actual.shift is None
    else:
        torch.testing.assert_close(actual.centre, wanted.centre, rtol=1e-4, atol=1e-4)
        shifts = (used(x.shift.mT[..., None], case.spans_q) for x in (actual, wanted))
        torch.testing.assert_close(*shifts, rtol=1e-4, atol=1e-3)
