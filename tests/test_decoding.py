"""Attention over a cache at every shape: groups, head dims, split keys, scales and determinism."""

import math

import pytest
import torch

import flash3
from tests.cases import GPU, int32, randn
from tests.serving import LONG, MIXED, Request, appending, assert_same_bits, build, check, decodes, run

SPLIT = {
    "alone": decodes(LONG),
    "one key": decodes(1),
    "among short ones": decodes(3, 130, LONG, 0, 64, LONG // 7, 1),
    "many rows": [Request(1, 40), Request(150, LONG // 2), Request(5, LONG), Request(200, 200)],
    "more requests than SMs": decodes(*range(1, 1100, 7 if GPU else 100), LONG // 3),
    "a wave and a few": decodes(*[700] * (69 if GPU else 3)),
    "most of a wave": decodes(*[300] * (43 if GPU else 2)),
    "two waves and nearly half": decodes(*range(900, 1060, 1 if GPU else 60)),
    "a wave and a few, of many rows": [Request(40, 700)] * (70 if GPU else 2),
}


@pytest.mark.parametrize(("heads", "heads_kv"), [(3, 3), (8, 2), (14, 2), (32, 1), (71, 1), (96, 2)])
@pytest.mark.parametrize(
    "requests",
    [MIXED, decodes(300, 5, LONG // 3), [Request(3, 200)] * 2],
    ids=["mixed", "decode", "speculative"],
)
def test_groups(requests, heads, heads_kv):
    check(build(requests, heads=heads, heads_kv=heads_kv, dim=64, causal=True))


@pytest.mark.parametrize(
    ("dtype", "dim", "dim_v"),
    [
        (torch.float16, 128, 128),
        (torch.bfloat16, 72, 72),
        (torch.bfloat16, 256, 256),
        (torch.bfloat16, 192, 128),
        (torch.float32, 40, 24),
        (torch.float64, 17, 5),
    ],
    ids=str,
)
def test_dtypes_and_head_dims(dtype, dim, dim_v):
    sizes = {"dtype": dtype, "dim": dim, "dim_v": dim_v, "causal": True}
    check(build(appending(MIXED), rotary=dim // 16 * 16, **sizes))
    check(build(SPLIT["among short ones"], page=1, **sizes))
    check(build(MIXED, page=None, window_size=(90, 0), **sizes))


@pytest.mark.parametrize("splits", [0, 1, 3])
@pytest.mark.parametrize("batch", SPLIT)
def test_long_requests(batch, splits):
    check(build(SPLIT[batch], causal=True, num_splits=splits))


@pytest.mark.parametrize("page", [None, 1, 48])
@pytest.mark.parametrize("mask", [{}, {"window_size": (LONG // 3, 1)}], ids=["full", "window"])
def test_long_requests_with_left_padding(page, mask):
    check(build([Request(1, LONG, 0, 1001), Request(70, LONG // 2, 0, 3), Request(1, 9)], page=page, **mask))


@pytest.mark.parametrize(("heads", "queries"), [(1, 1), (7, 1), (16, 1), (16, 4), (8, 20)])
@pytest.mark.parametrize("keys", [LONG // 3, LONG, 3 * LONG + 5])
def test_one_kv_head_has_the_whole_card(heads, queries, keys):
    """Most of these are merged in two levels. With equal scores, the LSE counts the keys."""
    call = build([Request(queries, keys)], heads=heads, heads_kv=1)
    check(call)
    call["q"].mul_(0)
    assert (check(call)[1].exp().round() == keys).all()


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("keys", [17, 100, LONG // 40, LONG + 17])
def test_huge_equal_scores_weigh_every_key_alike(rows, keys):
    """Warps and splits see different numbers of keys, which so large an LSE cannot tell."""
    q, k, v = randn(1, rows, 8, 128).fill_(2048), randn(1, keys, 2, 128).fill_(2048), randn(1, keys, 2, 128)
    v[:, -17:] += 50
    expected = v.double().mean(1, keepdim=True).repeat_interleave(4, 2).expand(q.shape)
    torch.testing.assert_close(
        flash3.flash_attn_with_kvcache(q, k, v).double(), expected, atol=0.002, rtol=0.01
    )


def test_more_splits_than_keys():
    call = build(decodes(1, 0), capacity=4096, num_splits=8)
    out, _ = check(call)
    value = call["v_cache"][call.places(0, range(1))[1]]
    assert torch.equal(out[0], value.repeat_interleave(4, 1))


@pytest.mark.parametrize("splits", [0, 3])
def test_every_key_counts_once(splits):
    """With equal scores, the LSE counts the keys, and one too many or too few shows even among thousands."""
    call = build(SPLIT["many rows"], causal=True, num_splits=splits)
    call["q"].mul_(0)
    _, lse = check(call)
    seen = torch.cat([torch.arange(r.end - r.queries, r.end) + 1 for r in call.requests])
    assert torch.equal(lse[:, : len(seen)].exp().round().long().cpu(), seen.expand(8, -1))


@pytest.mark.parametrize("slot", [0, 127, LONG // 2, LONG - 1])
def test_one_key_that_outweighs_all_others(slot):
    """Parts whose maxima lie hundreds apart must merge with no overflow."""
    call = build(decodes(LONG, 9), heads=2)
    place = call.places(0, range(slot, slot + 1))[1]
    call["k_cache"][place] = 30 * call["q"][0]
    out, _ = check(call)
    assert torch.equal(out[0], call["v_cache"][place])


@pytest.mark.parametrize("scale", [0.0, -0.125, 1.0])
def test_any_scale(scale):
    check(build([*MIXED, Request(1, LONG // 3)], causal=True, softmax_scale=scale, dim=64))


@pytest.mark.parametrize(
    ("q", "k", "keys"), [(32, -32, 64), (32, -32, LONG // 3), (133120, 133120, 1), (133120, 133120, 64)]
)
def test_scores_far_from_zero(q, k, keys):
    call = build(decodes(keys), dim=64)
    place = call.places(0, range(keys))[1]
    call["q"].fill_(q)
    call["k_cache"][place] = k
    out, lse = run(call)
    mean = call["v_cache"][place].double().mean(0).repeat_interleave(4, 0)
    torch.testing.assert_close(out[0, 0].double(), mean, rtol=0.01, atol=1e-3)
    torch.testing.assert_close(lse, torch.full_like(lse, 8 * q * k + math.log(keys)), rtol=1e-5, atol=0)


@pytest.mark.parametrize("batch", ["among short ones", "many rows"])
def test_repeated_calls_give_the_same_bits(batch):
    call, other = build(SPLIT[batch], causal=True), build(decodes(LONG // 2, 5), heads=32)
    expected = check(call)
    for _ in range(20 if GPU else 1):
        run(other)
        assert_same_bits(run(call), expected)


def only(call, indices, queries=None):
    """The same cache, with some of the requests. `queries` keeps only the last rows of each."""
    counts = queries or [call.requests[index].queries for index in indices]
    ends = [sum(call.spans_q[index]) for index in indices]
    rows = [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)]
    bounds = torch.tensor([0, *counts]).cumsum(0)
    kept = {name: call[name][indices] for name in ("cache_seqlens", "page_table")}
    return rows, call.with_(q=call["q"][rows], cu_seqlens_q=bounds, **kept)


@pytest.mark.parametrize("mask", [{"causal": True}, {"window_size": (300, 0)}], ids=str)
def test_a_deterministic_request_does_not_depend_on_its_neighbours(mask):
    requests = [Request(1, 19802 if GPU else 802), Request(10, 500), Request(140, 600), *decodes(7, 130)]
    call = build(requests, heads=14, dim=64, deterministic=True, **mask)
    out, lse = check(call)
    for indices in ([0], [1], [2], [4, 2, 0], [3, 0, 4] * (50 if GPU else 2)):
        rows, part = only(call, indices)
        assert_same_bits(run(part), (out[rows], lse[:, rows]))
    for neighbour in (9, 10):
        results = run(only(call, [0, 1], [1, neighbour])[1])
        assert_same_bits((results[0][:1], results[1][:, :1]), (out[:1], lse[:, :1]))


def test_a_deterministic_request_does_not_depend_on_the_layout_of_its_batch():
    call = build([Request(4, LONG // 3), Request(4, 90)], causal=True, deterministic=True)
    out, lse = check(call)
    alone = call.with_(
        q=call["q"][1],
        cu_seqlens_q=torch.tensor([0, 4]),
        cache_seqlens=90,
        page_table=call["page_table"][1:, :6],
    )
    assert_same_bits(run(alone), (out[1], lse[1]))


def test_the_global_switch_is_deterministic_too():
    call = build(SPLIT["among short ones"])
    run(call)
    expected = check(call.with_(deterministic=True))
    torch.use_deterministic_algorithms(True)
    try:
        results = run(call)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(results, expected)


@pytest.mark.hopper
@pytest.mark.parametrize(("batch", "changed"), [(4, 0), (32, 28), (33, 29), (100, 40), (256, 252), (257, 0)])
def test_lengths_that_the_previous_kernel_is_still_writing(batch, changed):
    """The kernel starts while that one runs, and its guess from the old lengths must not stand."""
    q, k, v = randn(batch, 1, 8, 128), randn(batch, 2100, 2, 128), randn(batch, 2100, 2, 128)
    # A slow call on one SM, whose output is these integers: four of the lengths, and then 60 of 256.
    slow = torch.zeros(1, 65536, 1, 128, dtype=torch.bfloat16, device=q.device)
    slow.view(torch.int32)[...] = int32([2048, 512, 0, 1024] + [256] * 60)
    memory = int32([256] * 600)
    written = memory[256:320].view(torch.bfloat16).view(1, 1, 1, 128)
    lengths = memory[256 - changed :][:batch]

    def both():
        lengths.fill_(256)
        flash3.flash_attn_func(slow[:, :1], slow, slow, out=written)
        return flash3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)

    results = [both() for _ in range(3)]
    assert lengths[changed:][:4].tolist() == [2048, 512, 0, 1024]
    expected = flash3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths.clone())
    assert all(torch.equal(out, expected) for out in results)
