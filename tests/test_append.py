"""Writing new keys and values into a cache, with and without rotary embedding."""

import pytest
import torch

import flash3
from tests.cases import DEVICE
from tests.serving import (
    LONG,
    MIXED,
    Request,
    appending,
    assert_same_bits,
    build,
    check,
    decodes,
    rotary_tables,
    run,
)

STEPS = {
    "decode": decodes(0, 15, 16, 127, 300, new=1),
    "speculative": [Request(4, cached, 4) for cached in (0, 14, 126, 300)],
    "packed": appending(MIXED),
    "more keys than queries": [Request(2, cached, 37) for cached in (0, 100)],
    "fewer keys than queries": [Request(20, 50, 3), Request(20, 7, 0), Request(20, 0, 1)],
    "no queries": [Request(0, 5, 20), Request(0, 16, 20)],
}


@pytest.mark.parametrize("page", [None, 1, 5, 16, 256])
@pytest.mark.parametrize("step", STEPS)
def test_new_rows_land_in_their_slots_and_are_seen(step, page):
    check(build(STEPS[step], page=page, causal=True))


@pytest.mark.parametrize("storage", ["stacked", "head major", "side by side"])
def test_appending_to_a_strided_cache(storage):
    check(build(appending(MIXED), storage=storage, indexed=True, causal=True, rotary=128))


@pytest.mark.parametrize("page", [None, 16])
def test_the_last_slot_and_the_last_rotary_row_can_be_used(page):
    check(build([Request(3, 61, 3), Request(1, 63, 1)], page=page, capacity=64, causal=True, rotary=64))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotary", [16, 48, 128])
@pytest.mark.parametrize("step", ["decode", "speculative", "packed"])
def test_rotary(step, rotary, interleaved):
    check(build(STEPS[step], rotary=rotary, rotary_interleaved=interleaved, causal=True))


@pytest.mark.parametrize(
    "mask",
    [{}, {"window_size": (30, -1)}, {"window_size": (-1, 2)}, {"window_size": (10**6, 10**6)}],
    ids=str,
)
def test_queries_advance_only_under_a_mask(mask):
    check(build(STEPS["speculative"], page=None, rotary=64, dim=64, **mask))


def test_queries_past_the_rotary_tables_take_their_last_row():
    check(build([Request(20, 60, 2)], capacity=64, rotary=128, causal=True))


@pytest.mark.parametrize("page", [None, 16])
def test_left_padding_counts_towards_the_rotary_position(page):
    requests = [Request(2, 40, 2, 7), Request(2, 33, 2, 33), Request(2, 10, 2, 11), Request(2, -5, 2)]
    check(build(requests, page=page, indexed=True, rotary=32, causal=True))


def test_float32_and_strided_rotary_tables():
    call = build(STEPS["packed"], causal=True)
    cos, sin = rotary_tables(800, 64, torch.float32).values()
    for tables in (torch.cat((cos, sin), -1).chunk(2, -1), torch.stack((cos, sin), -1).unbind(-1)):
        check(call.with_(rotary_cos=tables[0], rotary_sin=tables[1]))


@pytest.mark.parametrize("offset", [0, 1])
def test_inputs_may_be_slices_of_one_projection_and_are_left_alone(offset):
    call = build(STEPS["packed"], rotary=128, causal=True)
    fused = torch.cat([call["q"][:, 0, :offset], call["q"].flatten(1)], -1)
    new = torch.cat([call["k"][:, 0, :offset], *(call[name].flatten(1) for name in "kv")], -1)
    k, v = new[:, offset:].unflatten(1, (2, 2, 128)).unbind(1)
    before = fused.clone(), new.clone()
    check(call.with_(q=fused[:, offset:].unflatten(1, (8, 128)), k=k, v=v))
    assert_same_bits((fused, new), before)
    assert call["cache_seqlens"].tolist() == [request.cached for request in call.requests]


def test_an_int_length_and_a_long_request():
    call = build([Request(2, LONG, 2)], causal=True, rotary=128)
    check(call.with_(cache_seqlens=LONG))


def test_decoding_token_by_token_matches_one_prefill():
    call = build([Request(20, 0, 20)] * 2, page=5, causal=True, rotary=64, dim=64)
    steps = [
        run(call.with_(cache_seqlens=t, **{name: call[name][:, t : t + 1] for name in "qkv"}))
        for t in range(20)
    ]
    stepwise = call.memory.clone()
    out, lse = check(call)
    torch.testing.assert_close(stepwise, call.memory, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(torch.cat([x for x, _ in steps], 1), out, rtol=0.02, atol=0.02)
    torch.testing.assert_close(torch.cat([x for _, x in steps], 2), lse, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_autograd_notices_an_append(name):
    call = build(decodes(5, new=1))
    cache = call[name].clone()
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * cache).sum()
    flash3.flash_attn_with_kvcache(**call.arguments | {name: cache})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode():
    with torch.inference_mode():
        check(build(decodes(5, 40, new=1), rotary=128))
