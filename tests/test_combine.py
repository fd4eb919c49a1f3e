"""Merging the results of attention over separate sets of keys."""

import math

import pytest
import torch

import flash3
from tests import serving
from tests.cases import DEVICE, PoisonedMemory, compute, dense, int32, randn, verify
from tests.test_torch_compile import compiled

LAYOUTS = pytest.mark.parametrize("rows", [(2, 37), (75,)], ids=["dense", "packed"])


def parts(count, rows, heads=3, dim=64, dtype=torch.bfloat16):
    """About a third of the rows of each part are empty and hold NaN. The first row is empty in all."""
    outs = randn(count, *rows, heads, dim, dtype=dtype)
    lses = 3 * randn(count, *rows, heads, dtype=torch.promote_types(dtype, torch.float32))
    empty = torch.rand_like(lses) < 0.3
    empty[..., 0, :] = True
    return outs.masked_fill(empty[..., None], math.nan), lses.masked_fill(empty, -math.inf).mT.contiguous()


def exact(outs, lses):
    weights = lses.double().softmax(0).nan_to_num(0).mT[..., None]
    return (outs.double().nan_to_num(0) * weights).sum(0), lses.double().logsumexp(0)


def check(outs, lses, function=flash3.flash_attn_combine):
    out, lse = function(outs, lses)
    assert out.is_contiguous()
    assert lse.is_contiguous()
    wanted_out, wanted_lse = exact(outs, lses)
    torch.testing.assert_close(out, wanted_out.to(outs.dtype))
    torch.testing.assert_close(lse, wanted_lse.to(lses.dtype))
    return out, lse


@LAYOUTS
@pytest.mark.parametrize("count", [1, 2, 7, 130])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_parts_merge_and_empty_ones_take_no_part(rows, count, dtype):
    outs, lses = parts(count, rows, dtype=dtype)
    with PoisonedMemory():
        check(outs, lses)


@pytest.mark.parametrize(("rows", "dim"), [((5,), 1), ((5,), 72), ((2, 3), 512), ((0, 3), 64), ((1,), 64)])
def test_sizes(rows, dim):
    check(*parts(3, rows, dim=dim))


@LAYOUTS
def test_sequences_and_strided_parts(rows):
    outs, lses = parts(3, rows)
    expected = check(outs, lses)
    serving.assert_same_bits(flash3.flash_attn_combine(list(outs), tuple(lses)), expected)
    check(torch.stack((outs, outs), -1)[..., 0], lses.mT.contiguous().mT)
    check(outs.transpose(0, -2).contiguous().transpose(0, -2), lses)


def test_parts_that_are_all_empty():
    out, lse = flash3.flash_attn_combine(
        randn(2, 1, 1, 64) * 0, torch.full((2, 1, 1), -math.inf, device=DEVICE)
    )
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.parametrize("shift", [-1e5, 1e5])
def test_lses_far_from_zero(shift):
    outs, lses = parts(4, (9,))
    check(outs, lses + shift)


def test_the_nan_of_a_faulty_request_stays_in_its_row():
    outs, lses = parts(3, (9,))
    lses[1, :, 4] = math.nan
    out, lse = flash3.flash_attn_combine(outs, lses)
    for x in (out, lse.T):
        assert x[4].isnan().all()
        assert x.isnan().sum() == x[4].numel()


def test_attention_over_shards_merges_to_attention_over_all(grad):
    def sharded(q, k, v, lengths, **options):
        shards = zip(k.split([70, 0, 130], 1), v.split([70, 0, 130], 1), strict=True)
        results = [flash3.flash_attn_func(q, *shard, **options) for shard in shards]
        return flash3.flash_attn_combine(*zip(*results, strict=True))

    case = dense(2, 50, 200, heads=4, heads_kv=2).with_dlse()
    verify(case, compute(case, grad, attend=sharded), slack=2)


def test_a_prefix_and_a_suffix_of_a_cache():
    call = serving.build(
        [serving.Request(3, 300), serving.Request(1, 100), serving.Request(2, 0)], causal=True
    )
    cut = int32([133, 100, 0])
    prefix = serving.run(call.with_(cache_seqlens=cut, causal=False))
    suffix = serving.run(call.with_(cache_leftpad=cut))
    serving.verify(call, flash3.flash_attn_combine(*zip(prefix, suffix, strict=True)))


@pytest.mark.backward
@LAYOUTS
def test_gradients_are_right_and_never_nan(rows):
    outs, lses = (x.requires_grad_() for x in parts(3, rows, dim=2, dtype=torch.float64))
    out, lse = flash3.flash_attn_combine(outs, lses)
    blind = lse.isneginf()
    dout = torch.ones_like(out).masked_fill(blind.mT[..., None], math.nan)
    douts, dlses = torch.autograd.grad((out, lse), (outs, lses), (dout, torch.ones_like(lse)))
    assert douts.isfinite().all()
    assert dlses.isfinite().all()
    assert not douts[outs.isnan()].any()
    assert not dlses[lses.isneginf()].any()

    def finite(x, y):
        out, lse = flash3.flash_attn_combine(x, y.masked_fill(lses.isneginf(), -math.inf))
        return out, lse.masked_fill(blind, 0)

    inputs = [x.detach().nan_to_num(0, 0, 0).requires_grad_() for x in (outs, lses)]
    assert torch.autograd.gradcheck(finite, inputs, fast_mode=True)


@pytest.mark.large
def test_torch_compile():
    function = compiled(flash3.flash_attn_combine)
    check(*parts(3, (2, 37)), function)
    check(*parts(3, (37,)), lambda outs, lses: function(list(outs), list(lses)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda out, lse: (None, lse), TypeError, "out_partial must be a torch.Tensor"),
        (lambda out, lse: ([], []), ValueError, "out_partial must hold a part"),
        (lambda out, lse: (out[:0], lse[:0]), ValueError, "a part or more"),
        (lambda out, lse: (out[0], lse[0]), ValueError, "out_partial must be"),
        (lambda out, lse: (out.int(), lse), TypeError, "out_partial must be float16"),
        (lambda out, lse: ([out[0], out[1, :4]], lse), ValueError, r"out_partial\[1\] must have shape"),
        (lambda out, lse: (out, [lse[0], None]), TypeError, r"lse_partial\[1\] must be a torch.Tensor"),
        (lambda out, lse: (out, lse.mT), ValueError, r"lse_partial must have shape \(2, 3, 9\)"),
        (lambda out, lse: (out, lse.half()), TypeError, "lse_partial must be torch.float32"),
        (lambda out, lse: (out, lse.to("meta")), ValueError, "lse_partial must be on"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        flash3.flash_attn_combine(*change(*parts(2, (9,))))
