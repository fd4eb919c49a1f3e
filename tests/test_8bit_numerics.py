"""Inputs on which 8-bit attention has gone wrong elsewhere, and the gradients."""

from dataclasses import replace

import pytest
import torch

import flash3
from flash3.problem import E4M3
from tests.cases import DEVICE, HOPPER, dense, packed, padded, ragged, randn, run
from tests.eight_bit import JUDGES, MODES, PRECISIONS, check, prepare, rms, verify


def forward(case, mode, **options):
    case, selection, _ = prepare(case, mode, descales={})
    return run(case, False, **selection, **options)


def assert_all_near(x, value, rtol):
    torch.testing.assert_close(x.float(), torch.full_like(x, value, dtype=torch.float32), rtol=rtol, atol=0)


@MODES
def test_a_sequence_without_keys(mode):
    results = check(ragged(packed([4, 4]), packed([0, 5])), mode, slack=1.5)
    assert not results["out"][:4].any()
    assert results["lse"][:, :4].isneginf().all()


@MODES
def test_one_enormous_score(mode):
    size = 133120.0
    case = dense(1, 1, heads=1).map(lambda x: x.fill_(1 if mode == "e4m3" else size))
    descales = {f"{name}_descale": torch.tensor(size, device=DEVICE) for name in "qkv"}
    case, selection, _ = prepare(case, mode, descales)
    results = run(case, False, **selection)
    assert_all_near(results["out"], size, rtol=0)
    assert_all_near(results["lse"], 8 * size**2, rtol=0.05)


@MODES
def test_scores_far_below_zero(mode):
    case = dense(1, 1, 64, dim=128)
    case.q.fill_(32)
    case.k.fill_(-32)
    mean = case.v.float().mean(1, keepdim=True)
    assert rms(forward(case, mode)["out"] - mean) < 0.04 * rms(mean)


@pytest.mark.large
@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize(
    ("dim", "dim_v", "mode"),
    [
        *((dim, dim, "e4m3") for dim in (8, 64, 72, 128, 256)),
        (192, 128, "e4m3"),
        (128, 128, "fp8"),
        (256, 256, "int8"),
    ],
)
def test_a_long_sum_keeps_its_small_terms(rows, dim, dim_v, mode):
    case = dense(1, rows, 131072 if HOPPER else 2048, heads=1, dim=dim, dim_v=dim_v)
    case.q.zero_()
    case.v.fill_(1.125)
    assert_all_near(forward(case, mode)["out"], 1.125, rtol=0.01)


@MODES
@pytest.mark.parametrize("sink", [0, -1])
def test_a_sink_does_not_flush_the_other_weights(mode, sink):
    case = dense(1, 4, 2048).map(torch.zeros_like)
    case.q[..., 0], case.k[..., 0] = 1, -8
    case.k[:, sink] = 0
    case.v.fill_(1)
    assert_all_near(forward(case, mode, softmax_scale=1)["out"], 1, rtol=0.01)


@JUDGES
@pytest.mark.parametrize("spread", [1, 2, 4, 8])
def test_the_largest_weights_are_not_clipped(judge, spread):
    case, scale = dense(1, 128, 2048, heads=1, dim=128), spread * 128**-0.5
    check(case, "e4m3", judge, descales={}, softmax_scale=scale)
    case.v.fill_(1)
    assert_all_near(forward(case, "e4m3", softmax_scale=scale)["out"], 1, rtol=0.04)


@PRECISIONS
@pytest.mark.parametrize("zero_keys", [False, True])
def test_constant_channels(mode, zero_keys):
    case = dense(1, 512, dim=128)
    case.v[..., 3], case.v[..., 4] = 0, 0.001
    case.k.mul_(not zero_keys)
    out = check(case, mode)["out"]
    assert not out[..., 3].any()
    assert_all_near(out[..., 4], 0.001, rtol=0.1)


@JUDGES
@MODES
def test_blocks_of_zeros(judge, mode, grad):
    case = dense(1, 200, 400)
    case.q[:, 64:130] = case.k[:, 128:256] = case.v[:, :128] = case.v[:, 384:] = 0
    check(case, mode, judge, grad and mode != "e4m3", causal=True)


@MODES
def test_all_zeros(mode):
    assert not check(dense(1, 70, 200).map(torch.zeros_like), mode)["out"].any()


@JUDGES
@PRECISIONS
@pytest.mark.parametrize("power", [60, -60])
def test_huge_and_tiny_values(judge, mode, power):
    case = dense(1, 70, 300)
    check(
        replace(case, q=case.q * 2.0**power, k=case.k * 2.0**-power, v=case.v * 2.0 ** (1.5 * power)),
        mode,
        judge,
    )


def test_values_near_the_top_of_float16():
    case = dense(1, 70, 300, dtype=torch.float16).map(lambda x: (x * 2**14).clamp(-65504, 65504))
    check(case, "int8", softmax_scale=2.0**-31)


@PRECISIONS
def test_each_block_of_values_keeps_its_own_precision(mode):
    case = dense(1, 384)
    case.v[:, :128] *= 2.0**30
    case.v[:, 128:256] *= 2.0**-30
    error = forward(case, mode, window_size=(0, 0))["out"].double() - case.v
    assert (error.norm(dim=-1) < 0.05 * case.v.double().norm(dim=-1)).all()


@JUDGES
@pytest.mark.parametrize("dlse", [False, True])
def test_centring_removes_an_offset_and_the_lse_keeps_it(judge, grad, dlse):
    case = ragged(packed([150, 9, 70], after=3), padded([700, 0, 40], 700), heads=4, heads_kv=2)
    case.k.add_(50 * randn(3, 1, 2, 1).sign())
    check(case.with_dlse() if dlse else case, "int8", judge, grad, causal=True)


@pytest.mark.backward
@JUDGES
@PRECISIONS
@pytest.mark.parametrize("mask", [{}, {"window_size": (150, 0)}, {"softmax_scale": -0.08}], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_gradients(judge, mode, mask, dim):
    check(dense(2, 200, 330, heads=6, heads_kv=2, dim=dim).with_dlse(), mode, judge, True, **mask)


@pytest.mark.backward
@JUDGES
@pytest.mark.parametrize(("dim", "dim_v"), [(72, 72), (192, 128)])
def test_gradients_under_a_rotation_of_odd_size(judge, dim, dim_v):
    check(ragged(packed([200, 70]), dim=dim, dim_v=dim_v), "int8", judge, True, causal=True)


@pytest.mark.backward
@pytest.mark.parametrize(("mode", "offset"), [("fp8", 0), ("int8", 50)])
def test_the_recomputed_weights_sum_to_one(mode, offset):
    case = dense(2, 64, 300)
    case.k.add_(offset)
    case.dout.copy_(torch.eye(64, device=DEVICE)[:, None])  # so that dv is P, transposed
    dv = run(case, True, precision=mode, softmax_scale=0.3)["dv"]
    assert_all_near(dv.float().sum(1), 1, rtol=0.03)


@pytest.mark.backward
@PRECISIONS
def test_ring_attention_over_shards_with_different_centres(mode):
    case = dense(1, 100, 400).with_dlse()
    case.k[:, 200:] += 0.5
    shards = list(zip(case.k.chunk(2, 1), case.v.chunk(2, 1), strict=True))
    parts = [flash3.forward(case.q, k, v, precision=mode) for k, v in shards]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    lse = lses.logsumexp(0)
    out = (outs * (lses - lse).exp().mT[..., None]).sum(0).to(case.q.dtype)
    grads = [
        flash3.backward(case.dout, case.q, k, v, out, lse, dlse=case.dlse, precision=mode) for k, v in shards
    ]
    dq, dk, dv = zip(*grads, strict=True)
    verify(
        case, {"out": out, "lse": lse, "dq": sum(dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}, mode
    )


def test_the_whole_range_of_e4m3():
    """With one key, out is v."""
    v = torch.arange(256, device=DEVICE).to(torch.uint8).view(1, 1, 4, 64)
    v = v.masked_fill(v & 127 == 127, 0).view(E4M3)
    assert torch.equal(flash3.flash_attn_func(v, v, v).float(), v.float())
