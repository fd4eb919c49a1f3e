"""Where a cache's keys lie: pages, storage layouts, batch indices, left padding and windows."""

import pytest
import torch

import flash3
from tests.cases import DEVICE, GPU, HOPPER, int32, randn
from tests.serving import MIXED, Call, Request, assert_same_bits, bits, build, check, decodes, run, verify

PAGES = pytest.mark.parametrize("page", [None, 1, 5, 16, 48, 256])
LEFT_PADDED = [
    Request(queries, cached, 0, leftpad)
    for queries, cached, leftpad in [
        (1, 300, 7),
        (80, 300, 133),
        (1, 90, 64),
        (3, 50, 49),
        (1, 20, 20),
        (2, 9, 30),
        (1, 33, -4),
        (1, 600, 259),
    ]
]


@PAGES
@pytest.mark.parametrize("causal", [False, True])
def test_a_mixed_batch(page, causal):
    check(build(MIXED, page=page, causal=causal))


@PAGES
def test_decoding_at_the_edges_of_pages_and_blocks(page):
    check(
        build(
            decodes(0, 1, 13, 15, 16, 17, 20, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 513),
            page=page,
            dim=64,
        )
    )


@pytest.mark.parametrize("page", [None, 1, 16, 48])
@pytest.mark.parametrize("queries", [1, 4, 130])
def test_a_cache_that_is_exactly_full(page, queries):
    call = build([Request(queries, 240)] * 3, page=page, capacity=240, causal=True)
    for lengths in (call["cache_seqlens"], 240, None):
        check(call.with_(cache_seqlens=lengths))


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("length", [-3, 0, 77])
def test_lengths_as_one_int(page, length):
    call = build(decodes(length, length), page=page)
    check(call)
    check(call.with_(cache_seqlens=length))


@pytest.mark.parametrize("page", [None, 4, 16, 128, 256])
def test_nan_in_unused_slots_changes_no_bit(page):
    call = build(decodes(32, 64, 96, 48, 13), page=page, capacity=128, heads=8, heads_kv=8, dim=64)
    expected = check(call)
    unused = call.memory.isnan()
    for filler in (0, torch.inf, 3e38):
        call.memory[unused] = filler
        assert_same_bits(run(call), expected)


def test_entries_past_the_last_page_are_never_followed():
    call = build(decodes(20), capacity=64)
    k_cache, v_cache = randn(2, 5, 16, 2, 128)
    check(call.with_(k_cache=k_cache, v_cache=v_cache, page_table=int32([[3, 1, -1, 2**30]])))


@pytest.mark.parametrize("page", [None, 1, 16])
def test_batch_indices(page):
    check(build(MIXED, page=page, indexed=True, causal=True))


@pytest.mark.parametrize("page", [None, 16])
def test_requests_that_share_their_keys(page):
    call = build([Request(1, 300), Request(5, 200), Request(1, 300)], page=page, indexed=True, causal=True)
    call["cache_batch_idx"][1:] = call["cache_batch_idx"][0]
    check(call)


@PAGES
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (100, 0)}], ids=str)
def test_left_padding(page, mask):
    check(build(LEFT_PADDED, page=page, indexed=page == 16, **mask))


@pytest.mark.parametrize("page", [None, 1, 16, 48])
@pytest.mark.parametrize("window", [(0, 0), (15, 0), (127, 0), (200, 3), (40, -1), (None, 2)], ids=str)
def test_windows_read_nothing_outside_them(page, window):
    check(build(MIXED, page=page, window_size=window, dim=64))


@pytest.mark.parametrize("page", [None, 16])
def test_nan_in_one_request_stays_there(page):
    call = build([Request(3, 70), Request(70, 200), Request(1, 130)], page=page, causal=True)
    out, lse = check(call)
    call["q"][3:73] = torch.nan
    for cache in (call["k_cache"], call["v_cache"]):
        cache[call.places(1, range(200))[1]] = torch.nan
    others = [0, 1, 2, 73]
    poisoned_out, poisoned_lse = run(call)
    assert_same_bits((poisoned_out[others], poisoned_lse[:, others]), (out[others], lse[:, others]))
    check(build([Request(9, 9), Request(1, 3)], page=page))  # nor is it left behind on the chip


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.long, torch.Tensor.cpu, lambda x: torch.stack((x, x), -1)[..., 0]],
    ids=["int64", "cpu", "strided"],
)
def test_integer_tensors_are_converted(change):
    call = build([r._replace(new=r.queries) for r in LEFT_PADDED], indexed=True, causal=True)
    expected = check(call)
    integers = {name: x for name, x in call.arguments.items() if getattr(x, "dtype", None) == torch.int32}
    assert len(integers) == 6
    assert_same_bits(run(call.with_(**{name: change(x) for name, x in integers.items()})), expected)


def test_a_page_table_that_is_part_of_a_wider_one():
    call = build(MIXED, causal=True)
    wider = torch.nn.functional.pad(call["page_table"], (1, 6), value=2**30)
    assert_same_bits(run(call.with_(page_table=wider[:, 1:-6])), check(call))


@pytest.mark.parametrize("requests", [MIXED, [Request(5, 90)] * 3], ids=["packed", "padded"])
@pytest.mark.parametrize("view", ["heads first", "offset", "every other"])
def test_queries_and_out_with_any_strides(requests, view):
    def strided(x):
        if view == "heads first":
            return x.transpose(-2, -3).contiguous().transpose(-2, -3)
        return (
            torch.cat((x[..., :1], x), -1)[..., 1:] if view == "offset" else torch.stack((x, x), -1)[..., 0]
        )

    call = build(requests, causal=True)
    expected = check(call)
    out = strided(torch.full_like(expected[0], torch.nan))
    results = run(call.with_(q=strided(call["q"]), out=out))
    assert results[0] is out
    assert_same_bits(results, expected)


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_misaligned_cache_is_not_taken_for_an_aligned_one_of_its_shape(name):
    arguments = {"q": randn(1, 1, 2, 64), "k_cache": randn(1, 64, 2, 64), "v_cache": randn(1, 64, 2, 64)}
    expected, cache = flash3.flash_attn_with_kvcache(**arguments), arguments[f"{name}_cache"]
    arguments[f"{name}_cache"] = cache.new_empty(cache.numel() + 1)[1:].view_as(cache).copy_(cache)
    if HOPPER:
        with pytest.raises(ValueError, match=f"{name}'s address.* storage offset 1"):
            flash3.flash_attn_with_kvcache(**arguments)
    else:
        torch.testing.assert_close(flash3.flash_attn_with_kvcache(**arguments), expected)


def test_more_heads_than_a_grid_has_rows():
    heads = 65540 if GPU else 70
    q, k, v = randn(3, 1, 1, heads, 64)
    assert torch.equal(flash3.flash_attn_with_kvcache(q, k, v), v)


def test_empty_batches_queries_and_caches():
    q, cache = randn(2, 3, 8, 128), randn(2, 32, 2, 128)
    no_pages = {"page_table": int32([[], []]), "cache_seqlens": 0}
    for queries, keys, options in [
        (q[:0], cache[:0], {}),
        (q[:, :0], cache, {}),
        (q, cache[:, :0], {}),
        (q, cache, no_pages),
        (q, cache[:0], no_pages | {"page_table": int32([[0], [1]])}),
        (q[0], cache[:0], {"cu_seqlens_q": int32([0])}),
        (q[0, :0], cache, {"cu_seqlens_q": int32([0, 0, 0])}),
    ]:
        out, lse = flash3.flash_attn_with_kvcache(queries, keys, keys, return_lse=True, **options)
        assert (out.shape, lse.shape) == (queries.shape, queries[..., 0].mT.shape)
        assert not out.any()
        assert lse.isneginf().all()


@pytest.mark.large
@pytest.mark.parametrize("paged", [False, True])
def test_offsets_past_32_bits(paged):
    """On a CPU, memory that is never touched is never committed."""
    stride, shape = 2**30, (5, 16, 1, 128)
    memory = torch.empty(4 * stride + 4096, dtype=torch.bfloat16, device=DEVICE)
    k_cache, v_cache = (memory.as_strided(shape, (stride, 128, 128, 1), offset) for offset in (0, 2048))
    expected = randn(2, *shape)
    k_cache[:], v_cache[:] = expected
    k, v = new = randn(2, 1, 1, 1, 128)
    arguments = {
        "q": randn(1, 1, 4, 128),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "cache_seqlens": 9,
    }
    arguments |= {"page_table": int32([[4]])} if paged else {"cache_batch_idx": int32([4])}
    call = Call(arguments, [Request(1, 9, 1)], [(0, 1)], [(0, 1)], memory)
    verify(call, run(call))
    expected[:, 4, 9] = new[:, 0, 0]
    assert torch.equal(bits(torch.stack((k_cache, v_cache))), bits(expected))


@pytest.mark.large
def test_more_requests_than_a_grid_has_rows():
    batch = 70_000 if GPU else 700
    q, k, v = randn(batch, 1, 2, 64), *randn(2, batch, 1, 1, 64)
    k_cache, v_cache = torch.full((2, batch, 1, 1, 64), torch.nan, dtype=q.dtype, device=DEVICE)
    table = torch.randperm(batch, dtype=torch.int32, device=DEVICE)[:, None]
    out = flash3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0, page_table=table)
    assert torch.equal(out, v.expand_as(out))
    assert torch.equal(k_cache[table[:, 0]], k)
