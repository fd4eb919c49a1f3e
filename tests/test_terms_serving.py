"""Softcap, ALiBi, chunks, sinks and masks on a KV cache, tree masks among them."""

import pytest
import torch

import flash3
from flash3 import cache_ops
from flash3.arguments import Options
from flash3.cache_arguments import CacheOptions
from flash3.cache_problem import CacheOperands
from tests import terms
from tests.cases import DEVICE, int32, randn
from tests.serving import (
    E4M3,
    LONG,
    MIXED,
    Request,
    appending,
    assert_same_bits,
    build,
    check,
    decodes,
    descales,
    run,
)
from tests.terms import WINDOWS, chance, sinks, slopes
from tests.test_torch_compile import compiled

PAGES = pytest.mark.parametrize("page", [None, 16])
DRAFTS = pytest.mark.parametrize("rows", [4, 5], ids=["thin", "wide"])  # of four heads each
CAPACITY = -(-(LONG + 200) // 16) * 16
LEFT_PADDED = [Request(1, 300, 1, 37), Request(70, 200, 70, 130), Request(4, 5, 4, 5), Request(2, LONG, 2, 1)]


def speculating(rows):
    """Requests that each bring `rows` draft tokens."""
    lengths = [(0, 0), (1, 0), (61, 0), (127, 3), (333, 70), (LONG, 0)]
    return [Request(rows, cached, rows, leftpad) for cached, leftpad in lengths]


def of_scores(batch, chunk=100):
    return {"softcap": 2.0, "alibi_slopes": slopes(batch, 8), "sinks": sinks(8), "attention_chunk": chunk}


def tree(*shape):
    """Each token sees itself and its ancestors, in a random tree."""
    *batch, rows = shape
    mask = torch.eye(rows, dtype=torch.bool).repeat(*batch, 1, 1)
    for each in mask.view(-1, rows, rows):
        for token in range(1, rows):
            each[token] |= each[torch.randint(token, ())]
    return mask.to(DEVICE)


@PAGES
@WINDOWS
@pytest.mark.parametrize(
    "requests", [MIXED, appending(MIXED), LEFT_PADDED], ids=["mixed", "appending", "padded"]
)
def test_the_terms_of_scores(requests, page, window):
    check(build(requests, page=page, **of_scores(len(requests)), **window))


@pytest.mark.parametrize("chunk", [1, 64, 1000, 2**40])
def test_chunks_of_long_requests(chunk):
    options = of_scores(3, chunk) | {"alibi_slopes": slopes(8) / 100}
    check(build(decodes(LONG, 1, LONG - 299), causal=True, **options))


def test_chunks_advance_the_rotation_of_queries():
    check(build(speculating(5), rotary=64, **of_scores(6)))


@pytest.mark.parametrize("num_splits", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sink_counts_once_however_the_keys_are_split(num_splits, dtype):
    check(build(decodes(LONG, 0, 70), sinks=sinks(8, dtype) + 6, num_splits=num_splits))


def test_sinks_with_latent_attention():
    sizes = {"heads": 16, "heads_kv": 1, "dim": 64, "dim_v": 512, "latent": True}
    check(build(decodes(LONG, 0, 70), sinks=sinks(16), **sizes))


def test_a_cache_with_no_slots_leaves_the_sinks():
    logits, cache = sinks(8), randn(2, 0, 2, 128)
    out, lse = flash3.flash_attn_with_kvcache(
        randn(2, 3, 8, 128), cache, cache, sinks=logits, return_lse=True
    )
    assert not out.any()
    torch.testing.assert_close(lse, logits[:, None].expand(2, 8, 3))


@PAGES
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(6, 8, 5), (6, 1, 1), (1, 8, 1), (5,), ()], ids=str)
def test_a_mask_by_slot(page, shape, causal):
    mask = chance((*shape, CAPACITY), 0.6)
    check(build(speculating(5), page=page, capacity=CAPACITY, indexed=True, attn_mask=mask, causal=causal))


@DRAFTS
def test_a_mask_that_hides_whole_splits_and_requests(rows):
    mask = (
        torch.arange(CAPACITY, device=DEVICE) >= int32([0, 9, 60, 200, 300, LONG - 70])[:, None, None, None]
    )
    call = build(speculating(rows), capacity=CAPACITY, attn_mask=mask)
    check(call)
    check(call.with_(sinks=sinks(8), attn_mask=~mask))


@PAGES
@pytest.mark.parametrize("rows", [2, 7, 64, 150])
@pytest.mark.parametrize("batch", [(6, 1), (6, 8), ()], ids=str)
def test_a_tree(page, rows, batch):
    check(build(speculating(rows), page=page, attn_mask=tree(*batch, rows)))


@WINDOWS
def test_a_tree_of_any_pattern_over_fewer_keys_than_queries(window):
    requests = [Request(9, cached) for cached in (0, 4, 9, 130)]
    check(build(requests, attn_mask=chance((4, 1, 9, 9), 0.5).mT, **window))


def test_a_tree_that_is_a_chain_is_causal():
    call = build(speculating(7))
    chain = torch.ones(7, 7, dtype=torch.bool, device=DEVICE).tril()
    torch.testing.assert_close(
        check(call.with_(attn_mask=chain)), run(call.with_(causal=True)), atol=0.01, rtol=0.01
    )


@DRAFTS
def test_a_tree_over_an_e4m3_cache(rows):
    check(
        build(
            speculating(rows),
            cache_dtype=E4M3,
            attn_mask=tree(6, 1, rows),
            sinks=sinks(8),
            **descales("k", "v", batch=6),
        )
    )


@pytest.mark.parametrize("requests", [MIXED, speculating(4)], ids=["mixed", "thin"])
def test_the_terms_of_scores_with_e4m3_queries(requests):
    options = of_scores(len(requests)) | descales("q", "k", "v", batch=len(requests))
    check(build(requests, dtype=E4M3, causal=True, **options))


def test_trees_of_different_sizes_through_the_varlen_function():
    """A request's tree covers as many keys as it has queries in use."""
    call, used = build([Request(7, cached) for cached in (100, 7, 333)], attn_mask=tree(3, 1, 7)), [7, 2, 5]
    call.spans_q = [(first, rows) for (first, _), rows in zip(call.spans_q, used, strict=True)]

    def varlen(q, k_cache, v_cache, cache_seqlens, **options):
        lengths = {"seqused_q": int32(used), "seqused_k": cache_seqlens}
        return flash3.flash_attn_varlen_func(q, k_cache, v_cache, None, **lengths, **options)

    check(call, varlen)


@PAGES
@pytest.mark.parametrize("by_slot", [True, False], ids=["by slot", "tree"])
@pytest.mark.parametrize(("rows", "deterministic"), [(4, False), (5, False), (5, True)])
def test_everything_with_a_bias(page, by_slot, rows, deterministic):
    options = terms.on_a_cache(6, rows, CAPACITY if by_slot else rows)
    check(build(speculating(rows), page=page, capacity=CAPACITY, deterministic=deterministic, **options))


@DRAFTS
@pytest.mark.parametrize("num_splits", [0, 1, 3])
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.bfloat16).min])
def test_a_row_that_is_all_huge_bias_weighs_every_split_alike(rows, num_splits, lowest):
    q, k = randn(1, rows, 8, 128) * 0, randn(1, LONG, 2, 128)
    v = torch.linspace(-1, 3, LONG, device=DEVICE)[:, None, None].expand(k.shape).bfloat16()
    options = terms.on_a_cache(1, rows, LONG) | {"num_splits": num_splits}
    options["attn_mask"].fill_(lowest), options["alibi_slopes"].zero_(), options["sinks"].fill_(-torch.inf)
    out = flash3.flash_attn_with_kvcache(q, k, v, **options)
    torch.testing.assert_close(out, torch.ones_like(out), atol=0.01, rtol=0)


def test_a_faulty_request_is_nan_despite_its_sink():
    call = build(decodes(40, 64), capacity=64, sinks=sinks(8))
    call.faulty = {1}
    check(call.with_(cache_seqlens=int32([40, 65])))


def test_explain_takes_the_options():
    call = build(speculating(5), **terms.on_a_cache(6, 5, 5), attention_chunk=9)
    others = {name: x for name, x in call.arguments.items() if name not in ("k", "v", "cache_leftpad")}
    operands = [others.pop(name) for name in ("q", "k_cache", "v_cache")]
    assert "path" in flash3.explain(*operands, **others)


@pytest.mark.large
def test_torch_compile():
    call = build(speculating(5), **terms.on_a_cache(6, 5, 5))
    traced = call.unguarded()
    # Not through `run`: dynamo cannot trace under its dispatch mode.
    results = compiled(flash3.flash_attn_with_kvcache)(**traced.arguments, return_lse=True)
    assert_same_bits(results, check(call))


@pytest.mark.large
def test_opcheck():
    tensors = terms.on_a_cache(2, 3, 3)
    options = Options(None, True, (-1, -1), False, None, softcap=tensors.pop("softcap"))
    operands = CacheOperands(randn(2, 3, 8, 128), randn(2, 40, 2, 128), randn(2, 40, 2, 128), 9, **tensors)
    report = torch.library.opcheck(cache_ops.read_op, cache_ops.flatten(operands, CacheOptions(options, 0)))
    assert set(report.values()) == {"SUCCESS"}
