"""The launches of a backward pass run side by side, and still hand over every result."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flash3
from flash3.hopper import chain, plan, stand_ins, tiling
from flash3.hopper.path import attention_variant
from flash3.kernels.config import OPENING_WARPS
from tests.cases import check, compute, dense, packed, ragged, verify

CAUSAL = {"causal": True}
# Each is large enough for its launches to share the card throughout.
SHARING = {
    "two sweeps": (lambda: dense(24, 300, heads=8, dim=128), CAUSAL),
    "a paired sweep": (lambda: dense(12, 400, heads=4, heads_kv=2, dim=256), CAUSAL),
    "packed sweeps": (lambda: ragged(packed([330, 0, 41, 700] * 5, after=9), heads=8, dim=128), CAUSAL),
    "bookends": (lambda: dense(15, 1030, heads=10, dim=64), {}),
    "packed bookends": (
        lambda: ragged(packed([1500, 0, 9, 2600] * 2, before=3), heads=16, heads_kv=8, dim=64),
        {},
    ),
}


def planned(batch, rows_q, rows_k, heads, group, dim, causal=False, packed=False, sms=132, options=()):
    """The arguments of `chain.chain`."""
    sizes = {"batch": batch, "rows_q": rows_q, "rows_k": rows_k, "heads": heads * group, "heads_kv": heads}
    problem = replace(
        stand_ins.attention(torch.bfloat16, dim, dim, options),
        **sizes,
        packed_q=packed,
        packed_k=packed,
        window=(None, 0 if causal else None),
    )
    variant = attention_variant(problem)
    return problem, variant, tiling.backward_sweeps(variant, problem, sms), sms


@settings(max_examples=300)
@given(
    batch=st.integers(1, 70),
    rows_q=st.integers(1, 9000),
    rows_k=st.integers(1, 9000),
    heads=st.integers(1, 32),
    group=st.integers(1, 8),
    dim=st.sampled_from([64, 96, 128, 256]),
    causal=st.booleans(),
    packed=st.booleans(),
    sms=st.sampled_from([1, 7, 16, 78, 114, 132]),
)
def test_every_launch_gets_ctas_and_only_the_first_waits(**sizes):
    launches, parts = chain.chain(*planned(**sizes))
    assert [place.number for _, place in launches] == list(range(len(launches)))
    assert [place.joins for _, place in launches] == [0] + [1] * (len(launches) - 1)
    assert all(cut.ctas >= 1 for cut, _ in launches)
    assert 1 <= parts <= plan.FULL_WAVES * sizes["sms"]
    cut, place = launches[0]
    assert cut.ctas <= sizes["sms"]
    if place.rounds:
        assert 1 <= place.stayers <= cut.ctas
        assert 1 <= place.warps <= OPENING_WARPS


def test_tiles_of_keys_are_split_only_where_they_walk_far():
    problem = replace(
        stand_ins.attention(torch.bfloat16, 128, 128), rows_q=9000, rows_k=9000, heads=2, heads_kv=2
    )
    windowed, chunked = replace(problem, window=(127, 0)), replace(problem, chunk=256)
    assert [plan.cut_keys(x, 2, 132).packing[2] for x in (problem, windowed, chunked)] == [4, 1, 1]


def gradients_by_sweep(batch, rows, **others):
    _, _, sweeps, _ = planned(batch, rows, rows, heads=16, group=1, dim=128, **others)
    return [x.gradients for x in sweeps]


@pytest.mark.parametrize(
    ("options", "rows", "expected"),
    [
        ([], 512, ["q", "kv"]),
        ([], 4096, ["qkv"]),
        (["dropout"], 512, ["qkv"]),
        (["dropout", "chunk"], 4096, ["q", "kv"]),
        (["softcap"], 512, ["qkv"]),
        (["dropout", "bias-bf16"], 4096, ["q", "kv"]),
        (["dropout", "mask"], 4096, ["q", "kv"]),
    ],
    ids=str,
)
def test_which_passes_are_fused(options, rows, expected):
    assert gradients_by_sweep(16, rows, options=options) == expected


def test_a_packed_batch_counts_for_its_longer_sequences():
    assert gradients_by_sweep(32, 32 * 600, packed=True) == ["qkv"]
    assert gradients_by_sweep(32, 600) == ["q", "kv"]


@pytest.mark.parametrize("dim", [64, 96, 128])
def test_a_fused_sweep_leaves_the_larger_l1(dim):
    variant = attention_variant(stand_ins.attention(torch.bfloat16, dim, dim))
    (fused,) = tiling.backward_choices(variant, deterministic=False)[-1]
    assert fused.shared_bytes(variant) <= 195 * 1024  # the system takes one more


@pytest.mark.parametrize("scenario", SHARING)
def test_the_scenarios_leave_sms_to_another_launch(scenario):
    build, mask = SHARING[scenario]
    case = build()
    *_, rows, heads, dim = case.q.shape
    heads_kv = case.k.shape[-2]
    sizes = len(case.spans_q), rows, rows, heads_kv, heads // heads_kv, dim
    (first, place), *_ = chain.chain(*planned(*sizes, causal=bool(mask), packed=case.q.ndim == 3)).launches
    assert (place.stayers or first.ctas) < 100
    assert not place.stayers or math.prod(case.q.shape[:-1]) > place.rounds * 132 * OPENING_WARPS * 16


@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.parametrize("scenario", SHARING)
def test_launches_that_share_the_card(scenario):
    build, mask = SHARING[scenario]
    for _ in range(2):  # the second finds the first's deltas in its buffer
        check(build().with_dlse(), True, **mask)


@pytest.mark.hopper
@pytest.mark.parametrize("rows", [300, 1100])
def test_no_nan_passes_for_a_pending_delta(rows):
    q, k, v = dense(1, rows).qkv
    out, lse = flash3.forward(q, k, v)
    ones = (torch.full_like(x.view(torch.int16), -1).view(x.dtype) for x in (out, lse))
    dout, dlse = ones
    dq, *_ = flash3.backward(dout, q, k, v, out, lse, dlse=dlse)
    assert dq.isnan().all()


@pytest.mark.hopper
@pytest.mark.large
def test_threads_whose_launches_alternate_on_one_stream():
    cases = [dense(2, rows, heads=8, dim=128) for rows in (300, 1100, 700, 1300)]
    forwards = [flash3.forward(*case.qkv) for case in cases]

    def passes(case, forward):
        results = [flash3.backward(case.dout, *case.qkv, *forward)[:3] for _ in range(50)]
        return [torch.stack(x).float() for x in zip(*results, strict=True)]

    with ThreadPoolExecutor(len(cases)) as pool:
        repeats = list(pool.map(passes, cases, forwards))
    for case, gradients in zip(cases, repeats, strict=True):
        expected = compute(case, True)
        verify(case, expected)
        for name, x in zip(("dq", "dk", "dv"), gradients, strict=True):
            assert (x - expected[name]).abs().max() <= 2**-7 * expected[name].abs().max(), name
