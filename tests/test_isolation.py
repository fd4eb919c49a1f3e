"""NaN stays where it belongs: out of other sequences and later calls, and inside its own results."""

import math

import pytest
import torch

from tests.cases import assert_same_bits, check, dense, full, packed, padded, ragged, run, unused_rows


@pytest.mark.parametrize("garbage", [math.nan, math.inf, 3e38])
def test_unused_keys_do_not_matter(grad, garbage):
    case = ragged(full(4, 1), padded([32, 64, 96, 48], 128), heads=8)
    expected = check(case.map(lambda x: x.nan_to_num(0)), grad, deterministic=True)
    filled = case.map(lambda x: x.nan_to_num(garbage))
    assert_same_bits(run(filled, grad, deterministic=True), expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("sizes", [[70, 130, 61], [3, 2, 5]], ids=str)
def test_a_broken_sequence_spares_its_neighbours(grad, sizes, garbage, causal):
    case = ragged(packed(sizes), heads=4, heads_kv=2, dim=128 if causal else 64)
    expected = check(case, grad, causal=causal, deterministic=True)
    broken = slice(sizes[0], sizes[0] + sizes[1])
    for x in (*case.qkv, case.dout):
        x[broken] = garbage
    results = run(case, grad, causal=causal, deterministic=True)
    for name, x in (*results.items(), *expected.items()):
        (x.mT if name == "lse" else x)[broken] = 0
    assert_same_bits(results, expected)


def test_broken_entries_and_heads_spare_the_others(grad):
    """With more work items than SMs, each SM meets broken and sound ones in turn."""
    case = dense(40, 37, heads=16, heads_kv=8)
    expected = check(case, grad, deterministic=True)
    for x in (*case.qkv, case.dout):
        x[1::2] = math.nan
        x[:, :, x.shape[2] // 2 :] = math.nan
    results = run(case, grad, deterministic=True)
    for name in results.keys() - {"lse"}:
        sound = slice(results[name].shape[2] // 2)
        assert torch.equal(results[name][::2, :, sound], expected[name][::2, :, sound]), name


@pytest.mark.parametrize(("rows_q", "rows_k"), [(9, 9), (1001, 503)])
def test_an_earlier_call_leaves_nothing_behind(grad, rows_q, rows_k):
    batch = 40 if torch.cuda.is_available() else 1  # enough to reach every SM's shared memory
    run(dense(batch, 512, heads=4, dim=128).map(lambda x: x.fill_(math.nan)), grad)
    check(dense(1, rows_q, rows_k, dim=128), grad)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_an_input_reaches_the_output(name):
    case = ragged(packed([70, 30]))
    getattr(case, name)[20, 0, 5] = math.nan
    assert run(case, False, causal=True)["out"][20, 0, 5].isnan()


@pytest.mark.backward
def test_overflow_in_dout_reaches_every_gradient():
    """Loss scaling relies on seeing it."""
    case = ragged(packed([70, 30]))
    case.dout[20, 0, 5] = math.inf
    results = run(case, True, causal=True)
    assert not any(results[name][20, 0].isfinite().all() for name in ("dq", "dk", "dv"))


def test_unused_rows_are_zero_beside_broken_ones(grad):
    case = ragged(padded([37, 70], 100))
    for x in (*case.qkv, case.dout):
        x[:, 20] = math.inf
    results = run(case, grad)
    for name in results.keys() - {"lse"}:
        assert not results[name].masked_select(unused_rows(results[name], case.spans_q)).any(), name


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_a_broken_query_spares_the_other_queries(garbage, dim):
    """A thread holds two rows, eight apart."""
    case = dense(1, 200, 700, dim=dim)
    expected = check(case, False)["out"]
    broken = torch.arange(200, device=case.q.device) % 3 == 0
    case.q[:, broken] = garbage
    assert torch.equal(run(case, False)["out"][:, ~broken], expected[:, ~broken])
