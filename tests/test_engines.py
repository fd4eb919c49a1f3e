"""Calls laid out and spelled as vLLM and SGLang make them, and DeepSeek's absorbed MLA."""

from functools import partial

import pytest
import torch

import flash3
from tests.cases import DEVICE, GPU, int32
from tests.serving import E4M3, LONG, MIXED, Request, assert_same_bits, build, check, decodes, descales, run
from tests.terms import sinks

mla = partial(build, heads_kv=1, dim=64, dim_v=512, latent=True, storage="latent", causal=True)


def vllm(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, page_table, **options):
    out = torch.empty_like(q, dtype=torch.bfloat16)
    results = flash3.flash_attn_varlen_func(
        q=q, k=k_cache, v=v_cache, out=out, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=1,
        seqused_k=cache_seqlens, max_seqlen_k=16, page_table=page_table, **options,
    )  # fmt: skip
    assert results[0] is out
    return results


def layer_descales(names, batch):
    return {
        f"{name}_descale": torch.tensor(0.3 + 0.4 * i, device=DEVICE).expand(batch, 2)
        for i, name in enumerate(names)
    }


@pytest.mark.parametrize("storage", ["stacked", "head major", "side by side"])
@pytest.mark.parametrize(
    ("page", "window", "splits"), [(16, [-1, -1], 0), (48, [127, 0], 32), (256, [-1, -1], 1)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_vllm(storage, page, window, splits, dtype):
    options = {"softmax_scale": 0.09, "causal": True, "window_size": window, "num_splits": splits}
    if dtype == E4M3:
        options |= layer_descales("qkv", len(MIXED))
    call = build(MIXED, page=page, storage=storage, dtype=dtype, **options)
    projection = torch.cat([call["q"].view(torch.uint8)] * 2, 1).view(dtype)
    check(call.with_(q=projection[:, :8]), vllm)


def test_vllm_with_odd_strides_on_axes_of_size_one():
    call = build(decodes(5, 300), heads_kv=1, page=1, pack=True, causal=True)
    odd = {name: call[name].as_strided(call[name].shape, (128, 3, 7, 1)) for name in ("k_cache", "v_cache")}
    check(call.with_(**odd), vllm)


@pytest.mark.parametrize("requests", [MIXED, [Request(6, 40), Request(6, 300)]], ids=["packed", "padded"])
def test_seqused_q_over_a_paged_cache(requests):
    check_half_used(build(requests, causal=True))


@pytest.mark.hopper
@pytest.mark.parametrize("rows", [4, 10, 70])
def test_a_merge_of_splits_gives_no_sink_to_an_unused_row(rows):
    check_half_used(build([Request(rows, LONG)] * 2, causal=True, sinks=sinks(8) + 6))


def check_half_used(call):
    call.spans_q = [(first, rows // 2) for first, rows in call.spans_q]
    call.requests = [request._replace(queries=request.queries // 2) for request in call.requests]

    def varlen(q, k_cache, v_cache, cache_seqlens, cu_seqlens_q=None, **options):
        used = {"seqused_q": int32([r.queries for r in call.requests]), "seqused_k": cache_seqlens}
        return flash3.flash_attn_varlen_func(q, k_cache, v_cache, cu_seqlens_q, **used, **options)

    check(call, varlen)


@pytest.mark.parametrize("requests", [MIXED, decodes(1, 700, 33, LONG)], ids=["extend", "decode"])
@pytest.mark.parametrize("page", [1, 64])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
def test_sglang(requests, page, cache_dtype):
    """It passes the lengths of whole requests as cu_seqlens_k_new, with no new keys."""
    options = {
        "max_seqlen_q": 1,
        "softmax_scale": 0.09,
        "causal": True,
        "window_size": (-1, -1),
        "num_splits": 0,
    }
    if cache_dtype == E4M3:
        options |= layer_descales("kv", len(requests))
    call = build(requests, page=page, pack=True, cache_dtype=cache_dtype, **options)
    check(call.with_(cu_seqlens_k_new=torch.nn.functional.pad(call["cache_seqlens"].cumsum(0).int(), (1, 0))))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("page", [None, 1, 64])
def test_mla_decode(heads, page):
    check(mla(decodes(1, 0, 63, 65, 700, LONG // 3), page=page, heads=heads))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("splits", [0, 1])
def test_mla_with_several_queries(heads, splits):
    requests = [Request(2, 300), Request(0, 9), Request(21, 21), Request(3, 1), Request(4, LONG // 5)]
    check(mla(requests, heads=heads, softmax_scale=192**-0.5, num_splits=splits))


def test_mla_with_an_append_rotary_and_a_window():
    requests = [Request(2, 300, 2), Request(7, 0, 7), Request(1, 63, 1, 5)]
    check(mla(requests, heads=16, rotary=64, window_size=(100, 0)))


def test_mla_with_separate_caches_and_queries_from_one_tensor():
    call = mla(decodes(200, 77), heads=16, storage="separate")
    qv, q = torch.cat((call["qv"], call["q"]), -1).split([512, 64], -1)
    assert_same_bits(run(call.with_(q=q, qv=qv)), check(call))


@pytest.mark.skipif(GPU, reason="the Hopper kernels take qv only with a 16-bit cache")
def test_mla_over_an_e4m3_cache():
    check(mla(decodes(200, 77), heads=4, dtype=E4M3, **descales(*"qkv", batch=2, heads_kv=1)))
