"""A request that passes the capacity or needs a missing page gets NaN, alone, and writes nowhere else."""

from dataclasses import replace

import pytest
import torch

from tests.serving import E4M3, LONG, Request, assert_same_bits, build, check, decodes, rotary_tables, run

INT32_MAX = 2**31 - 1


def with_length(call, index, cached):
    call["cache_seqlens"][index] = cached
    call.requests[index] = call.requests[index]._replace(cached=cached)
    return replace(call, faulty={index})


@pytest.mark.parametrize("page", [None, 1, 16])
@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("cached", [126, 128, 129, 2**30, INT32_MAX])
def test_an_append_past_the_capacity(page, index, cached):
    call = build([Request(3, 125, 3)] * 3, page=page, capacity=128, causal=True, dim=64)
    check(with_length(call, index, cached))


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("cached", [129, INT32_MAX])
@pytest.mark.parametrize("mask", [{}, {"window_size": (5, 0)}], ids=str)
def test_a_length_past_the_capacity(page, cached, mask):
    call = build([Request(1, 128), Request(200, 128), Request(2, 7)], page=page, capacity=128, **mask)
    check(with_length(call, 1, cached))


@pytest.mark.parametrize(("length", "new"), [(128, 1), (129, 0), (2**40, 1)])
def test_an_int_length_past_the_capacity(length, new):
    call = build(decodes(127, 127, new=new), page=None, capacity=128).with_(cache_seqlens=length)
    check(replace(call, requests=decodes(length, length, new=new), faulty={0, 1}))


def test_keys_past_the_rotary_tables():
    call = build([Request(4, 46, 4), Request(4, 48, 4), Request(1, 51, 0), Request(4, 90, 4)], causal=True)
    check(replace(call.with_(**rotary_tables(50, 64, torch.bfloat16)), faulty={1, 2, 3}))


@pytest.mark.parametrize("page", [1, 16, 256])
@pytest.mark.parametrize("slot", [0, 300, 599])
@pytest.mark.parametrize("missing", [-1, "one past the last", INT32_MAX])
def test_a_missing_page(page, slot, missing):
    call = build([Request(1, 40), Request(1, 600), Request(3, 300)], page=page, causal=True)
    call["page_table"][1, slot // page] = missing if isinstance(missing, int) else len(call["k_cache"])
    check(replace(call, faulty={1}))


@pytest.mark.parametrize("slot", [0, 699])
@pytest.mark.parametrize("mask", [{"causal": True}, {"window_size": (300, 0)}], ids=str)
def test_rows_that_do_not_see_the_missing_page_are_nan_too(slot, mask):
    call = build([Request(2, 40), Request(400, 700), Request(1, 300)], **mask)
    call["page_table"][1, slot // 16] = -1
    check(replace(call, faulty={1}))


def test_rows_that_see_no_key_are_nan_too():
    call = build([Request(300, 20), Request(300, 20)], causal=True)
    call["page_table"][0, 1] = -1
    check(replace(call, faulty={0}))


@pytest.mark.parametrize("slot", [0, LONG // 2, LONG - 1])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
def test_a_fault_in_one_part_of_a_split_request_does_not_outlast_the_call(slot, cache_dtype):
    call = build(decodes(LONG // 2, LONG, 5), cache_dtype=cache_dtype)
    expected, table = check(call), call["page_table"].clone()
    table[1, slot // 16] = 2**30
    check(replace(call.with_(page_table=table), faulty={1}))
    assert_same_bits(run(call), expected)


@pytest.mark.parametrize("missing", [-1, 2**30])
@pytest.mark.parametrize("others", [[], [Request(1, 5, 1)]], ids=["alone", "with another"])
@pytest.mark.parametrize("columns", [slice(1, 2), slice(None)], ids=["some", "all"])
def test_an_append_to_a_missing_page(missing, others, columns):
    call = build([Request(40, 10, 40), *others], causal=True, rotary=128)
    call["page_table"][0, columns] = missing
    check(replace(call, faulty={0}))


def test_a_missing_page_that_only_an_append_needs_is_no_fault():
    call = build([Request(1, 0, 40)], window_size=(3, 0))
    call["page_table"][0, 0] = -1
    check(call)


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("missing", [-1, 6, INT32_MAX])
def test_a_missing_entry_is_a_fault_only_if_it_has_keys(page, missing):
    requests = [Request(1, 40, 1), Request(2, 30, 2), Request(1, 0, 0), Request(1, 7, 1)]
    call = build(requests, page=page, indexed=True)
    call["cache_batch_idx"][1:3] = missing
    check(replace(call, faulty={1}))


def test_an_int64_index_does_not_wrap_into_range():
    call = build(decodes(40, 40))
    table = call["page_table"].long()
    table[0, 0] += 2**32
    check(replace(call.with_(page_table=table), faulty={0}))


def test_a_missing_page_under_mla():
    call = build(decodes(300, 70), heads=16, heads_kv=1, dim=64, dim_v=512, latent=True, storage="latent")
    call["page_table"][0, 9] = -1
    check(replace(call, faulty={0}))
