"""The order of a fused sweep: folded into pairs of tiles, in convoys, or wrapping round."""

from dataclasses import replace

import pytest

from flash3.hopper import chain
from tests.cases import check, dense, fusing, packed, padded, ragged
from tests.test_chain import planned

# Batch, rows, KV heads, group and head dim.
FOLDED = {
    "one tile": (4, 100, 32, 1, 64),
    "two tiles": (4, 256, 32, 1, 128),
    "an odd number of tiles": (5, 515, 8, 1, 64),
    "two waves": (4, 1000, 16, 2, 96),
    "parts": (1, 2040, 4, 4, 64),
    "many waves beside the bookends": (41, 2300, 1, 2, 80),
}


def sweep_of(batch, rows, heads, group, dim, /, **changes):
    with fusing():
        problem, *others = planned(batch, rows, rows, heads, group, dim, causal=True)
    return chain.chain(replace(problem, **changes), *others).launches[1][0]


@pytest.mark.parametrize("scenario", FOLDED)
def test_the_scenarios_are_folded(scenario):
    cut = sweep_of(*FOLDED[scenario])
    assert cut.order.folded
    assert 119 <= cut.ctas <= 132
    assert (cut.packing[2] > 1) == (scenario == "parts")


@pytest.mark.parametrize(
    "changes",
    [{"rows_q": 4000}, {"window": (500, 0)}, {"window": (None, None)}, {"chunk": 1024}, {"batch": 3}],
    ids=str,
)
def test_only_whole_waves_of_equal_pairs_are_folded(changes):
    assert sweep_of(2, 4096, 8, 4, 128).order.folded
    assert not sweep_of(2, 4096, 8, 4, 128, **changes).order.folded


def test_a_large_group_gets_a_short_tail_of_long_convoys():
    single, grouped = (sweep_of(9, 2048, 8, group, 128).order for group in (1, 4))
    assert (single.convoy, single.tail_tiles) == (2, 264)
    assert (grouped.convoy, grouped.tail_tiles) == (8, 132)


@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.parametrize("scenario", FOLDED)
def test_a_folded_sweep(scenario):
    batch, rows, heads, group, dim = FOLDED[scenario]
    with fusing():
        check(dense(batch, rows, heads=heads * group, heads_kv=heads, dim=dim), True, causal=True)


@pytest.mark.hopper
@pytest.mark.large
def test_a_folded_sweep_over_rows_that_are_not_all_used():
    assert sweep_of(4, 1000, 16, 1, 64).order.folded
    case = ragged(padded([1000, 0, 613, 70], 1000), padded([700, 300, 1000, 70], 1000), heads=16)
    with fusing():
        check(case, True, causal=True)


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("window", [(300, 0), (1023, 0), (450, 203), (40, 0)], ids=str)
def test_a_walk_that_wraps_round_a_window(window, dim):
    sizes = {"heads": 16, "heads_kv": 8, "dim": dim}
    assert sweep_of(6, 1500, 8, 2, dim, window=window).packing[2] == 1  # parts do not wrap
    with fusing():
        check(dense(6, 1500, **sizes), True, window_size=window)
        check(ragged(packed([1300, 7, 1650]), packed([1701, 0, 1400]), **sizes), True, window_size=window)
