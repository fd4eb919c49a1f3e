"""Many sequences, many heads, far offsets and long sequences, and the memory that they take."""

import random
from dataclasses import replace

import pytest
import torch

import flash3
from tests import reference
from tests.cases import DEVICE, GPU, check, compute, dense, full, packed, padded, ragged, run, verify

MB = 2**20


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (70, 3)}], ids=str)
@pytest.mark.parametrize(("heads", "heads_kv", "dim"), [(8, 8, 64), (12, 4, 128)])
def test_many_work_items_of_mixed_lengths(grad, heads, heads_kv, dim, options):
    """Each SM of a persistent kernel runs a long series of empty, short and long items."""
    pairs = [(0, 0), (0, 70), (9, 0), (1, 300), (17, 17), (130, 20), (128, 128), (390, 450)]
    pairs *= 25 if GPU else 1
    random.Random(0).shuffle(pairs)
    sizes_q, sizes_k = zip(*pairs, strict=True)
    case = ragged(packed(sizes_q), packed(sizes_k), heads=heads, heads_kv=heads_kv, dim=dim)
    check(case, grad, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "rows", "dim"), [(100, 40, 128), (40, 200, 64), (6, 1000, 128)])
def test_many_work_items_of_one_length(grad, batch, rows, dim, causal):
    check(dense(batch, rows, heads=12, dim=dim), grad, causal=causal)


@pytest.mark.large
@pytest.mark.parametrize(("batch", "heads"), [(65540, 1), (1, 65540)])
def test_more_sequences_or_heads_than_a_grid_axis(grad, batch, heads):
    check(dense(batch, 2, heads=heads, dim=64 if GPU else 8), grad, causal=True)


@pytest.mark.large
def test_eighty_thousand_packed_sequences(grad):
    check(ragged(packed([3, 1, 0, 4] * 20000), heads=1, dim=64 if GPU else 8), grad, causal=True)


@pytest.mark.large
@pytest.mark.hopper
def test_tiny_sequences_whose_tiles_would_pass_two_billion_elements(grad):
    """Padded to 128 rows each, a float32 dQ workspace would have more than 2**31 elements."""
    check(ragged(packed([2] * 8300), heads=16, dim=128), grad)


@pytest.mark.large
@pytest.mark.gpu
def test_offsets_past_32_bits(grad):
    """The last entry starts 2**31 elements, which is 2**32 bytes, into each tensor."""
    case = ragged(full(3, 16), padded([16, 5, 11], 16), heads=1, dim=128)
    storage = torch.empty(2**31 + MB, dtype=torch.bfloat16, device=DEVICE)
    views = (storage.as_strided(case.q.shape, (2**30, 128, 128, 1), 4096 * i) for i in range(5))
    verify(case, run(case.map(lambda x: next(views).copy_(x)), grad))
    out, _ = flash3.forward(*case.qkv, **case.lengths, out=next(views).fill_(torch.nan))
    verify(case, {"out": out})


@pytest.mark.large
@pytest.mark.hopper
def test_a_causal_sequence_of_a_million_tokens(grad):
    tokens = 2**20
    case = dense(1, tokens, heads=1)
    case.q.mul_(3)  # or late rows would average so many values that any answer near 0 passed
    results = run(case, grad, causal=True)
    for end in (8, 4100, 65541, 700001, tokens):
        rows = slice(end - 8, end)
        q, k, v, dout = case.q[:, rows], case.k[:, :end], case.v[:, :end], case.dout[:, rows]
        sample = replace(case, q=q, k=k, v=v, dout=dout, spans_q=[(0, 8)], spans_k=[(0, end)])
        exact, plain = (reference.solve(sample, t, grad, causal=True) for t in (torch.float64, q.dtype))
        reference.assert_lse_accurate(results["lse"][..., rows], exact["lse"], q.dtype)
        for name in results.keys() & {"out", "dq"}:
            reference.assert_accurate(name, results[name][:, rows], exact[name], plain[name])
    assert all(x.isfinite().all() for x in results.values())
    if grad:  # each row's weights add up to 1, so dv and dout have the same sum over rows
        sums = (x.sum(1, dtype=torch.float64) for x in (results["dv"], case.dout))
        torch.testing.assert_close(*sums, rtol=0, atol=0.05 * tokens**0.5)


def memory_beyond_results(case, grad, **options):
    compute(case, grad, **options)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = compute(case, grad, **options)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return peak - before - sum(x.nbytes for x in results.values())


@pytest.mark.large
@pytest.mark.hopper
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "rows", [full(4, 4096), packed([8000] + [2] * 4000)], ids=["dense", "one long among many short"]
)
def test_workspace_follows_the_real_tokens(grad, rows, deterministic):
    case = ragged(rows, heads=16, dim=128)
    float32_dq, statistics = 4 * case.q.numel(), 16 * case.q.shape[:-1].numel()
    allowed = 4 * MB + (float32_dq + statistics if grad else 0)
    assert memory_beyond_results(case, grad, causal=True, deterministic=deterministic) <= allowed


@pytest.mark.large
@pytest.mark.hopper
@pytest.mark.parametrize("dim", [56, 128])
def test_aligned_views_are_not_copied(dim):
    case = dense(4, 4096, heads=16, dim=dim).map(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))
    assert memory_beyond_results(case, False) <= 4 * MB
