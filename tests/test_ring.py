"""The low-level pair, used as ring attention uses it."""

import pytest
import torch

import flash3
from tests.cases import assert_same_bits, check, dense, packed, padded, ragged, verify


def merge(parts):
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    lse = lses.logsumexp(0)
    return (outs * (lses - lse).exp().mT[..., None]).sum(0).to(outs.dtype), lse


@pytest.mark.parametrize(
    "build",
    [lambda: dense(2, 90, 140), lambda: ragged(packed([70, 0, 30], after=4), padded([9, 80, 64], 80))],
    ids=["dense", "ragged"],
)
def test_the_pair_matches_autograd(grad, build):
    case = build().with_dlse()
    options = {"window_size": (40, 3), "softmax_scale": 0.2, "deterministic": True}
    expected = check(case, grad, **options)
    q, k, v = (x.requires_grad_() for x in case.qkv)
    out, lse = flash3.forward(q, k, v, **case.lengths, **options)
    results = {"out": out, "lse": lse}
    if grad:
        grads = flash3.backward(case.dout, q, k, v, out, lse, dlse=case.dlse, **case.lengths, **options)
        results |= zip(("dq", "dk", "dv"), grads, strict=True)
    assert_same_bits(results, expected)
    assert not any(x.requires_grad for x in results.values())


def test_attention_over_keys_that_arrive_in_shards(grad):
    case = dense(2, 150, 450, heads=4, heads_kv=2, dim=128)
    shards = list(zip(case.k.chunk(3, 1), case.v.chunk(3, 1), (False, False, True), strict=True))
    out, lse = merge([flash3.forward(case.q, k, v, causal=causal) for k, v, causal in shards])
    results = {"out": out, "lse": lse}
    if grad:
        grads = [flash3.backward(case.dout, case.q, k, v, out, lse, causal=causal) for k, v, causal in shards]
        dq, dk, dv = zip(*grads, strict=True)
        results |= {"dq": torch.stack(dq).sum(0), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}
    verify(case, results, causal=True)


@pytest.mark.backward
def test_rows_that_see_only_other_shards_get_no_gradient():
    case = dense(1, 200, 300)
    out, lse = flash3.forward(*case.qkv, causal=True)
    dq, dk, dv = flash3.backward(case.dout, case.q, case.k[:, -50:], case.v[:, -50:], out, lse, causal=True)
    assert not dq[:, :150].any()
    assert all(x.isfinite().all() for x in (dq, dk, dv))
