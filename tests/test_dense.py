"""Batches of equally long sequences."""

import pytest
import torch

import flash3
from tests.cases import DEVICE, check, dense

LENGTHS = [
    (1, 1),
    (1, 777),
    (7, 2),
    (63, 65),
    (64, 64),
    (128, 128),
    (129, 127),
    (200, 513),
    (513, 200),
    (640, 640),
]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("rows_q", "rows_k"), LENGTHS)
def test_any_lengths(grad, rows_q, rows_k, dim, causal):
    check(dense(2, rows_q, rows_k, heads=3, dim=dim), grad, causal=causal)


@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True)])
def test_many_blocks_of_keys(grad, dim, causal):
    check(dense(1, 2100, heads=1, dim=dim), grad, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_other_dtypes(grad, dtype, causal):
    check(dense(2, 300, 333, heads=4, heads_kv=2, dim=128, dtype=dtype), grad, causal=causal)


@pytest.mark.parametrize(("batch", "rows_q", "rows_k"), [(1, 4, 0), (1, 0, 4), (0, 4, 4), (2, 0, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_empty_tensors(grad, batch, rows_q, rows_k, causal):
    results = check(dense(batch, rows_q, rows_k), grad, causal=causal)
    assert results.pop("lse").isneginf().all()
    assert not any(x.any() for x in results.values())


def test_output_is_the_same_without_the_lse():
    q, k, v = dense(2, 150).qkv
    out, _ = flash3.flash_attn_func(q, k, v, return_lse=True)
    assert torch.equal(flash3.flash_attn_func(q, k, v), out)


def test_inputs_are_left_unchanged(grad):
    case = dense(2, 150)
    before = case.map(torch.clone)
    check(case, grad, softmax_scale=-0.2)
    assert all(map(torch.equal, (*case.qkv, case.dout), (*before.qkv, before.dout)))


def test_a_float32_default_is_not_assumed():
    case = dense(1, 70)
    expected = flash3.forward(*case.qkv)
    torch.set_default_dtype(torch.float64)
    try:
        with DEVICE:
            results = flash3.forward(*case.qkv)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
