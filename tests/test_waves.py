"""Tiles are narrowed where that fills the card, and every width gives the same attention."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flash3 import Tiling
from flash3.hopper import plan, stand_ins, waves
from tests import terms
from tests.cases import assert_same_bits, check, dense, forget_plans, run
from tests.test_tiling import MASKS, awkward

pytestmark = pytest.mark.keeps_widths

THREE = Tiling(3, 64, 0)


def tile_rows(batch, rows_q, rows_k, heads, **changes):
    sizes = {"batch": batch, "rows_q": rows_q, "rows_k": rows_k, "heads": heads, "heads_kv": heads}
    problem = replace(stand_ins.attention(torch.bfloat16, 128, 128), **sizes | changes)
    return plan.cut_forward(problem, THREE, 132).order.tile_rows


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((1, 256, 6404, 32), 64),  # 128 shares, each with an SM of its own
        ((1, 2528, 2528, 12), 128),  # two waves, where the widest would take one and a quarter
        ((11, 3072, 3072, 3), 192),  # four whole waves
        ((4, 4096, 4096, 16), 192),
        ((32, 512, 512, 16), 192),
    ],
    ids=str,
)
def test_the_width_of_a_tile(sizes, expected):
    assert tile_rows(*sizes) == expected
    assert tile_rows(*sizes, tiling=THREE) == 192


@settings(max_examples=200)
@given(shares=st.integers(1, 500), warpgroups=st.integers(1, 3))
def test_even_tiles_are_no_more_than_the_widest(shares, warpgroups):
    width = waves.even_width(shares, warpgroups)
    assert 1 <= width <= warpgroups
    assert plan.ceil_div(shares, width) == plan.ceil_div(shares, warpgroups)
    assert width == 1 or plan.ceil_div(shares, width - 1) > plan.ceil_div(shares, width)


@pytest.fixture
def set_width(monkeypatch):
    def to(width):
        monkeypatch.setattr(waves, "best_width", lambda load, warpgroups, sms: min(width, warpgroups))
        monkeypatch.setattr(waves, "even_width", lambda shares, warpgroups: min(width, warpgroups))
        forget_plans(monkeypatch)

    return to


@pytest.mark.hopper
@pytest.mark.backward
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_every_width(set_width, width, dim):
    set_width(width)
    for mask in MASKS:
        check(awkward(dim=dim), True, **mask)
        check(dense(20, 300, heads=6, heads_kv=2, dim=dim), True, **mask)  # several tiles a CTA
    case = dense(3, 197, 333, heads=4, dim=dim)
    check(case, True, attn_mask=terms.patchy(case))


@pytest.mark.hopper
@pytest.mark.backward
@pytest.mark.parametrize("causal", [False, True])
def test_the_width_changes_no_bit(set_width, causal):
    case, results = dense(2, 450, heads=4, dim=128), []
    for width in (1, 3):
        set_width(width)
        results.append(run(case, False, causal=causal))
    assert_same_bits(*results)
