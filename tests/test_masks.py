"""Causal masks and sliding windows, which align with the bottom right corner."""

import pytest
import torch

from tests.cases import assert_same_bits, check, dense, packed, ragged, run

WINDOWS = [
    (0, 0),
    (1, 0),
    (63, 0),
    (64, 64),
    (127, 1),
    (200, 0),
    (0, 200),
    (17, None),
    (None, 40),
    (300, 300),
]


def counting(rows_q, rows_k):
    """Uniform weights and v[j] = j, so that a row's output is the mean index of the keys it sees."""
    case = dense(1, rows_q, rows_k)
    case.q.zero_()
    case.v.copy_(torch.arange(rows_k).view(1, -1, 1, 1))
    return case


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize(("rows_q", "rows_k", "dim"), [(600, 600, 128), (190, 701, 64), (701, 190, 128)])
def test_windows(grad, window, rows_q, rows_k, dim):
    check(dense(1, rows_q, rows_k, heads=4, heads_kv=2, dim=dim), grad, window_size=window)


@pytest.mark.parametrize("window", [(0, 0), (100, 0), (30, 70), (None, 5)], ids=str)
def test_windows_follow_each_sequence(grad, window):
    check(ragged(packed([300, 1, 90, 0, 257]), packed([300, 400, 20, 9, 129])), grad, window_size=window)


def test_rows_that_see_no_key(grad):
    results = check(dense(1, 200, 3), grad, causal=True)
    assert not results["out"][:, :197].any()
    assert results["lse"][..., :197].isneginf().all()
    assert not grad or not results["dq"][:, :197].any()


def test_keys_that_no_row_sees(grad):
    results = check(dense(1, 10, 700), grad, window_size=(20, 0))
    assert not any(results[name][:, :670].any() for name in results.keys() & {"dk", "dv"})


def test_causal_aligns_bottom_right(grad):
    out = check(counting(2, 5), grad, causal=True)["out"]
    assert out[0, :, 0, 0].tolist() == [1.5, 2.0]


def test_a_window_side_is_a_distance(grad):
    out = check(counting(8, 8), grad, causal=True, window_size=(3, 0))["out"]
    assert out[0, 7, 0, 0] == 5.5


def test_a_window_of_zero_returns_v(grad):
    case = dense(1, 128, dim=128)
    assert torch.equal(check(case, grad, window_size=(0, 0))["out"], case.v)


@pytest.mark.parametrize("window", [(-1, 0), (None, 0), [-7, 0], (127, 0), (2**31, 0), (10**30, 0)], ids=str)
def test_spellings_of_causal(grad, window):
    case = dense(1, 128, dim=128)
    expected = run(case, grad, causal=True, deterministic=True)
    assert_same_bits(run(case, grad, window_size=window, deterministic=True), expected)


@pytest.mark.parametrize("window", [(48, 28), (49, 29), (2**31 - 1, 2**31 - 1), (5, 2**40)], ids=str)
def test_windows_at_and_past_the_edge(grad, window):
    check(dense(2, 30, 50), grad, window_size=window)


def test_causal_closes_the_right_side(grad):
    check(dense(1, 150), grad, causal=True, window_size=(20, 20))
