"""Sequences of different lengths, packed or padded."""

from dataclasses import replace

import pytest
import torch

import flash3
from tests.cases import DEVICE, assert_same_bits, check, full, int32, packed, padded, ragged, run, verify

USED_Q, USED_K = [70, 0, 200, 1, 129], [130, 50, 64, 300, 0]
QUERIES = {
    "packed": packed(USED_Q),
    "packed-used": packed([80, 5, 200, 64, 129], USED_Q),
    "padded": padded(USED_Q, 210),
    "full": full(5, 67),
}
KEYS = {
    "packed": packed(USED_K),
    "packed-used": packed([131, 50, 128, 300, 7], USED_K),
    "padded": padded(USED_K, 300),
    "full": full(5, 150),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("queries", QUERIES)
def test_every_pair_of_layouts(grad, queries, keys, causal):
    case = ragged(QUERIES[queries], KEYS[keys], heads=4, heads_kv=2, dim=128 if causal else 64)
    check(case, grad, causal=causal)


def test_packed_keys_default_to_the_queries_lengths(grad):
    case = ragged(packed([70, 130]))
    del case.lengths["cu_seqlens_k"]
    check(case, grad, causal=True)


def test_a_sequence_without_keys(grad):
    results = check(ragged(packed([4, 4]), packed([0, 5])), grad)
    assert not results["out"][:4].any()
    assert results["lse"][:, :4].isneginf().all()


def test_empty_sequences_beside_a_long_one(grad):
    results = check(ragged(packed([0, 0, 1023]), packed([0, 1, 2045]), dim=128), grad)
    assert not any(results[name][0].any() for name in results.keys() & {"dk", "dv"})


def test_keys_without_queries(grad):
    results = check(ragged(packed([0, 70, 0]), packed([130, 70, 100]), heads=4, heads_kv=1, dim=256), grad)
    for name in results.keys() & {"dk", "dv"}:
        assert not results[name][:130].any()
        assert not results[name][200:].any()


@pytest.mark.parametrize(("before", "after"), [(0, 56), (37, 0), (300, 700)])
def test_rows_outside_every_sequence(grad, before, after):
    check(ragged(packed([100, 100], before=before, after=after)), grad, causal=True)


@pytest.mark.parametrize("rows", [packed([]), packed([], after=9), packed([0, 0]), packed([0, 0], before=5)])
def test_no_tokens_in_use(grad, rows):
    assert check(ragged(rows), grad)["lse"].isneginf().all()


def test_sequences_that_fill_whole_tiles(grad):
    check(ragged(packed([128] * 8)), grad, causal=True)


def test_seqused_is_clamped_to_the_sequence(grad):
    case = ragged(packed([70, 30, 90], [70, 0, 90]), padded([100, 100, 0], 100))
    case.lengths |= {"seqused_q": int32([71, -3, 2**31 - 1]), "seqused_k": int32([5000, 100, -(2**31)])}
    check(case, grad, causal=True)


@pytest.mark.parametrize("hint", [0, 128, 10**9, "tensor"])
def test_max_seqlen_is_only_a_hint(grad, hint):
    case = ragged(packed([300, 10]))
    hint = int32(128) if hint == "tensor" else hint
    verify(case, run(case, grad, max_seqlen_q=hint, max_seqlen_k=hint))


def test_max_seqlen_is_never_read():
    case = ragged(packed([70, 130]))
    cu_seqlens, unreadable = case.lengths["cu_seqlens_q"], torch.empty((), dtype=torch.int32, device="meta")
    verify(
        case,
        {"out": flash3.flash_attn_varlen_func(*case.qkv, cu_seqlens, cu_seqlens, unreadable, unreadable)},
    )


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.cpu,
        torch.Tensor.long,
        lambda x: x.repeat_interleave(2)[::2],
        lambda x: x.repeat(2)[len(x) :],
    ],
    ids=["cpu", "int64", "strided", "unaligned"],
)
def test_length_tensors_are_converted(grad, change):
    case = ragged(packed([5, 4, 90], [5, 3, 70]))
    expected = check(case, grad, deterministic=True)
    changed = replace(case, lengths={name: change(x) for name, x in case.lengths.items()})
    assert_same_bits(run(changed, grad, deterministic=True), expected)


NONSENSE = [
    [0, 150, 70, 200],
    [200, 130, 60, 0],
    [0, 70, 900, 5000],
    [-500, -1, 70, 200],
    [-(2**31), 2**31 - 1] * 2,
]


@pytest.mark.parametrize("side", ["q", "k", "qk"])
@pytest.mark.parametrize("bounds", NONSENSE, ids=str)
def test_nonsense_lengths_stay_inside_the_tensors(grad, bounds, side):
    case = ragged(packed([70, 60, 70]), heads=4, heads_kv=2)
    bad = replace(case, lengths=case.lengths | {f"cu_seqlens_{name}": int32(bounds) for name in side})
    arena = torch.full((3, *case.q.shape), 7.0, dtype=case.q.dtype, device=DEVICE)
    flash3.forward(*bad.qkv, **bad.lengths, causal=True, out=arena[1])
    for deterministic in (False, True):
        run(bad, grad, causal=True, deterministic=deterministic)
    assert (arena[::2] == 7).all()
    check(case, grad, causal=True)
